"""The classes and functions that a saved model needs: found by name, or run from the folder if it is trusted."""

import pickle
import site
import sys
from functools import cached_property, reduce
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

import cloudpickle

from autoreg.core.errors import InputError
from autoreg.io.folder import Saved


class KeptCode:
    """Pickles of what plain data cannot describe. Only `load(trust=True)` opens them."""

    def __init__(self) -> None:
        self.pickles: list[bytes] = []
        self._numbers: dict[int, tuple[int | None, Any]] = {}

    def keep(self, value: Any) -> int | None:
        """The number of its pickle, or None if it has none."""
        if id(value) not in self._numbers:
            try:
                self.pickles.append(cloudpickle.dumps(value))
                self._numbers[id(value)] = len(self.pickles) - 1, value
            except Exception:  # such a model still loads with model=
                self._numbers[id(value)] = None, value
        return self._numbers[id(value)][0]

    def write(self, file: IO[bytes]) -> None:
        pickle.dump(self.pickles, file)


class Sources:
    def __init__(self, saved: Saved, model: Any, *, trust: bool) -> None:
        self.saved, self.model, self.trust = saved, model, trust

    def installed(self, name: str) -> Any:
        """What "module:name" names, or None. The caller checks what it is before using it."""
        module, _, path = name.partition(":")
        try:
            if module not in sys.modules and not self.trust and not self._may_import(module):
                return None
            return reduce(getattr, path.split("."), import_module(module))
        except (ImportError, AttributeError, ValueError):
            return None

    def kept(self, number: int | None, what: str, *, lendable: bool = True) -> Any:
        """The last resort: the code that was saved, or else an error that says how to supply it."""
        if self.trust and number is not None:
            try:
                return pickle.loads(self._pickles[number])
            except (ImportError, AttributeError) as error:
                raise InputError(f"The saved model needs {what}: {error}. Make that importable.") from error
        remedies = ["pass, as model= or --model, the model or builder that you gave to tune"] * lendable
        remedies += ["pass trust=True or --trust if you trust whoever made this folder"] * (number is not None)
        lacks = "model= does not have" if self.model is not None else "cannot be loaded safely by name"
        raise InputError(
            f"The model in {self.saved.folder} needs {what}, which {lacks}. "
            f"To load it, {', or '.join(remedies) or 'remove that from the model and tune again'}."
        )

    def _may_import(self, module: str) -> bool:
        """Never a program, and nothing that could have come along with the folder or merely lies where Python runs."""
        if module.endswith("__main__") or (spec := find_spec(module.partition(".")[0])) is None:
            return False
        roots = {Path(each).resolve().parent for each in spec.submodule_search_locations or [spec.origin or "/"]}
        libraries = {Path(each).resolve() for each in (*site.getsitepackages(), site.getusersitepackages())}
        folder = self.saved.folder.resolve()
        return not any(
            root == Path.cwd() or root.is_relative_to(folder) or folder.is_relative_to(root)
            for root in roots - libraries
        )

    @cached_property
    def _pickles(self) -> list[bytes]:
        pickles: list[bytes] = pickle.load(self.saved.files["pkl"])
        return pickles
