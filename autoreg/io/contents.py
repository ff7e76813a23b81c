"""A result as plain data. autoreg's own classes go field by field, and models to `networks` or `estimators`."""

import dataclasses
import os
import sys
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from autoreg.core.errors import InputError, naming_sklearn_version
from autoreg.io.code import KeptCode, Sources
from autoreg.io.folder import Saved, Writer, read_folder, write_folder
from autoreg.io.tags import CLASSES, MODEL_TAGS, TAGS
from autoreg.io.values import Described, Node, Packer, Unpacker, name_of

if TYPE_CHECKING:
    from autoreg.io.estimators import EstimatorPacker, EstimatorUnpacker
    from autoreg.io.networks import NetworkPacker, NetworkUnpacker


def write_value(value: Any, path: str | os.PathLike[str]) -> Path:
    """Atomically. An earlier result in the folder is replaced, and other files are left alone."""
    packer = ResultPacker()
    return write_folder(path, packer.pack(value), packer.writers())


def read_value(path: str | os.PathLike[str], unpacker: Callable[[Saved], Unpacker]) -> Any:
    with read_folder(path) as saved:
        return unpacker(saved).unpack(saved.packed)


class ResultPacker(Packer):
    def __init__(self) -> None:
        super().__init__({})
        self.code = KeptCode()

    def writers(self) -> dict[str, Writer]:
        """For the files that what was packed refers to."""
        arrays: dict[str, Any] = self.arrays  # the type checker would match them with savez's other keywords
        writers: dict[str, Writer] = {"npz": lambda file: np.savez(file, **arrays)}
        if "networks" in vars(self):
            writers["pt"] = self.networks.write
        if "estimators" in vars(self):
            writers["skops"] = self.estimators.writer()
        return writers | ({"pkl": self.code.write} if self.code.pickles else {})

    @cached_property
    def networks(self) -> "NetworkPacker":
        from autoreg.io.networks import NetworkPacker

        return NetworkPacker(self.arrays, self.code)

    @cached_property
    def estimators(self) -> "EstimatorPacker":
        from autoreg.io.estimators import EstimatorPacker

        return EstimatorPacker(self.code)

    def other(self, value: Any) -> Any:
        if tag := TAGS.get(name_of(type(value))):
            return self.once(value, partial(self._tagged, tag))
        if dataclasses.is_dataclass(value) and type(value).__module__.startswith("autoreg."):
            raise TypeError(f"{name_of(type(value))} cannot be saved until it has a tag in {__package__}.tags.")
        if isinstance(value, sys.modules["optuna"].Study):
            from autoreg.io.study import study_as_data

            return {"$": "study", "data": self.pack(study_as_data(value))}
        if isinstance(value, dict | list):
            return self.pack(dict(value) if isinstance(value, dict) else list(value))
        return {"$": "described", "text": str(value) if isinstance(value, str) else repr(value)}

    def _tagged(self, tag: str, value: Any) -> Node:
        node: Node = {"$": "autoreg", "tag": tag}
        fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
        if tag == "FittedNetwork":
            members, step = fields.pop("members"), fields.pop("step")
            node["networks"] = self.networks.pack(list(members))
            node["step"] = None if step is None else {"code": self.code.keep(step)}
        if tag == "Trained" and hasattr(value.model, "named_modules"):
            node["network"] = self.networks.pack([fields.pop("model")])
        # Estimators are kept whole where they predict. Elsewhere they are settings, and become text.
        pack = self._with_estimators if tag in ("Predictor", "FittedEstimator", "Trained") else self.pack
        return node | {"fields": {name: pack(field) for name, field in fields.items()}}

    def _with_estimators(self, value: Any) -> Any:
        if hasattr(value, "fit") and hasattr(value, "get_params"):
            return self.once(value, lambda each: {"$": "estimator", "number": self.estimators.add(each)})
        if type(value) in (list, tuple) and any(hasattr(each, "fit") for each in value):
            return [self._with_estimators(each) for each in value]
        return self.pack(value)


class ResultUnpacker(Unpacker):
    def __init__(self, saved: Saved, model: Any, step: Any, *, trust: bool) -> None:
        super().__init__(np.load(saved.files["npz"], allow_pickle=False))
        self.sources, self.step = Sources(saved, model, trust=trust), step

    @cached_property
    def networks(self) -> "NetworkUnpacker":
        from autoreg.io.networks import NetworkUnpacker

        return NetworkUnpacker(self.arrays, self.sources)

    @cached_property
    def estimators(self) -> "EstimatorUnpacker":
        from autoreg.io.estimators import EstimatorUnpacker

        return EstimatorUnpacker(self.sources)

    @cached_property
    def sklearn_version(self) -> str | None:
        """That which fitted the result's estimators. It is read from the packed record, which may be unpacked last."""
        saved = self.sources.saved
        return saved.packed["fields"]["record"]["fields"]["versions"].get("sklearn") if "skops" in saved.files else None

    def other(self, node: Node) -> Any:
        if node["$"] == "described":
            return Described(node["text"])
        if node["$"] == "estimator":
            with naming_sklearn_version(self.sklearn_version):
                return self.estimators.objects[node["number"]]
        if node["$"] == "study":
            from autoreg.io.study import study_from_data

            return study_from_data(self.unpack(node["data"]))
        if (tag := str(node.get("tag", node["$"]))) not in CLASSES:
            raise InputError(f"The result holds a {tag}, which this autoreg does not know. Upgrade autoreg.")
        fields = self.unpack(node["fields"])
        if tag == "Predictor":
            fields["sklearn_version"] = self.sklearn_version
        if "networks" in node:
            fields["members"] = self.networks.members(node["networks"], fields["structures"])
            fields["step"] = node["step"] and self._step(node["step"]["code"])
        if "network" in node:
            (fields["model"],) = self.networks.members(node["network"], [{}])
        return _filled(resolve_name(CLASSES[tag]), fields)

    def _step(self, code: int | None) -> Any:
        if self.step is None and self.sources.trust and code is not None:
            return self.sources.kept(code, "its step")
        return self.step or partial(_no_step, str(self.sources.saved.folder))


class ReportUnpacker(ResultUnpacker):
    """Leaves out the models, and so imports neither torch nor scikit-learn, and needs none of the user's code."""

    def __init__(self, saved: Saved) -> None:
        super().__init__(saved, None, None, trust=False)

    def other(self, node: Node) -> Any:
        if node.get("tag") in MODEL_TAGS:
            self.unpack(node["fields"])  # they may hold things that the rest of the result refers to
            return None
        return None if node["$"] == "estimator" else super().other(node)


def _filled(kind: Any, fields: dict[str, Any]) -> Any:
    """Fields that the class has gained since the save take their defaults, and those that it has lost are dropped."""
    value = object.__new__(kind)
    for field in dataclasses.fields(kind):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if (content := fields.get(field.name, default)) is dataclasses.MISSING:
            raise InputError(f"The saved result has no {field.name}. Load it with the autoreg that saved it.")
        object.__setattr__(value, field.name, content)
    return value


def _no_step(folder: str, *_: Any) -> NoReturn:
    raise InputError(
        f"This model predicts through your Training(step=...). Load it with autoreg.load({folder!r}, step=your_step), "
        "or with trust=True if you trust whoever made the folder."
    )
