"""Find the user's model from its name on the command line or in a job file."""

import inspect
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module, invalidate_caches
from pathlib import Path
from typing import Any

from autoreg.core.errors import InputError, did_you_mean


def search_in(folder: Path) -> None:
    """Let modules in this folder be imported, as `python -m` does for the working folder."""
    if (place := str(folder.resolve())) not in sys.path:
        sys.path.insert(0, place)
    invalidate_caches()


def import_files(folder: Path, names: Iterable[str], *, never_from: Path) -> None:
    """Import those of the named Python files that lie within `folder` and can still be imported."""
    for file in map(Path, names):
        place = (folder / file).resolve()
        if file.suffix == ".py" and place.is_relative_to(folder.resolve()) and not place.is_relative_to(never_from):
            with suppress(ImportError):
                import_module(".".join(file.with_suffix("").parts).removesuffix(".__init__"))


def find_object(name: str) -> Any:
    """What "pkg.mod:name" or "path/to/file.py:name" names."""
    module, _, attributes = name.rpartition(":")
    if not module or not attributes:
        raise InputError(f"{name!r} names nothing to import. Write pkg.mod:name or file.py:name, or mlp for a model.")
    search_in(Path.cwd())
    if module.endswith(".py"):
        if not (file := Path(module).expanduser()).is_file():
            raise InputError(f"There is no file {file}. Check the path in {name!r}.")
        search_in(file.parent)
        module = file.stem
    try:
        found = import_module(module)
    except Exception as error:
        raise InputError(
            f"{module} cannot be imported ({type(error).__name__}: {error}). It must be installed or lie in "
            f"{Path.cwd()}, and run without error."
        ) from error
    for attribute in attributes.split("."):
        if not hasattr(found, attribute):
            public = [each for each in dir(found) if not each.startswith("_")]
            place = getattr(found, "__file__", module)
            raise InputError(f"{place} has no {attribute!r}. {did_you_mean(attribute, public)}")
        found = getattr(found, attribute)
    return found


def find_model(name: str) -> Any:
    """A class or function that makes an estimator is called here. One that makes a network stays a builder."""
    if name.lower() == "mlp":
        return name
    model = find_object(name)
    if inspect.isfunction(model) or (isinstance(model, type) and hasattr(model, "get_params")):
        try:
            inspect.signature(model).bind()
        except TypeError:
            return model
        if hasattr(made := model(), "get_params"):
            return made
    return model
