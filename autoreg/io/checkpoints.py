"""A run's progress as one zip file. As with a saved result, reading it runs no code, and damage is detected."""

import json
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from io import BytesIO
from pathlib import Path
from pkgutil import resolve_name
from typing import IO, Any
from zipfile import ZipFile

import numpy as np
from optuna.storages import InMemoryStorage

from autoreg import __version__
from autoreg.data.inputs import is_frame, take
from autoreg.io.code import Sources
from autoreg.io.contents import ResultPacker
from autoreg.io.folder import Saved, Writer, replace_file
from autoreg.io.values import Node, Unpacker, name_of
from autoreg.learners.identity import digest_of
from autoreg.storage.locations import checkpoint_folder
from autoreg.storage.studies import RECORD, OpenedStudy
from autoreg.training.checkpoints import Checkpoints, Saver
from autoreg.training.context import Context

_ROWS_COMPARED = 32
_NETWORK_SECONDS, _ESTIMATOR_SECONDS, _BYTES_PER_SECOND = 0.005, 0.4, 5e8
"""A guess at the first save. skops is slow to import, and takes milliseconds for each tree."""
_STATES = {
    "autoreg.learners.torch.train.weights:State",
    "autoreg.learners.sklearn.session:State",
    "autoreg.learners.sklearn.session:Member",
    "autoreg.learners.sklearn.timing:Pace",
}
"""These need no tags, since only the version of autoreg that wrote a checkpoint reads it."""


@contextmanager
def checkpointed(context: Context, opened: OpenedStudy) -> Iterator[None]:
    """Within this, the context's runs are saved as they train, if the study would outlive the process."""
    context.checkpoints = None if isinstance(opened.storage, InMemoryStorage) else _checkpoints(context, opened)
    try:
        yield
    finally:
        context.checkpoints = None


def _checkpoints(context: Context, opened: OpenedStudy) -> Checkpoints:
    record, learner, inputs = opened.system_attr(RECORD), context.learner, context.problem.inputs
    # A study goes on when a table's columns change places, but weights cannot.
    first_rows = take(inputs, slice(_ROWS_COMPARED)) if isinstance(inputs, np.ndarray) or is_frame(inputs) else None
    basis = learner.extensions.state_basis and learner.extensions.state_basis()
    identity = digest_of([__version__, record["identity"], context.options.seed, first_rows, basis])
    estimator, state_bytes, now = getattr(learner, "estimator", None), learner.traits.state_bytes, time.time()
    saver = Saver(
        folder=checkpoint_folder(opened.storage, record["name"]),
        write=write_checkpoint,
        state_bytes=state_bytes,
        seconds=(_NETWORK_SECONDS if estimator is None else _ESTIMATOR_SECONDS) + state_bytes / _BYTES_PER_SECOND,
        began=now,
        deadline=now + context.seconds_left + opened.waited,
    )
    return Checkpoints(saver, partial(read_checkpoint, model=estimator), identity)


def write_checkpoint(path: Path, progress: dict[str, Any]) -> None:
    """Atomically."""
    packer = _Packer()
    packed = json.dumps(packer.pack(progress))

    def write(file: IO[bytes]) -> None:
        with ZipFile(file, "w") as archive:
            archive.writestr("json", packed)
            for name, writer in packer.writers().items():
                with archive.open(name, "w", force_zip64=True) as member:
                    writer(member)

    replace_file(path, write)


def read_checkpoint(path: Path, model: Any = None) -> dict[str, Any]:
    """`model` lends the user's own classes and functions to the estimators."""
    with ZipFile(path) as archive:  # which checks each member's CRC
        files: dict[str, IO[bytes]] = {name: BytesIO(archive.read(name)) for name in archive.namelist()}
    saved = Saved(path.parent, json.load(files["json"]), files)
    progress: dict[str, Any] = _Unpacker(Sources(saved, model, trust=False)).unpack(saved.packed)
    return progress


class _Packer(ResultPacker):
    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Any] = []

    def writers(self) -> dict[str, Writer]:
        writers = {name: writer for name, writer in super().writers().items() if name != "pkl"}
        return writers | ({"pt": partial(sys.modules["torch"].save, self.tensors)} if self.tensors else {})

    def pack(self, value: Any) -> Any:
        if type(value) is dict and "last_epoch" in value:  # a scheduler is made afresh, and has its functions already
            value = {name: each for name, each in value.items() if not callable(each)}
        return super().pack(value)

    def other(self, value: Any) -> Any:
        if name_of(type(value)) in _STATES:
            return self.once(value, lambda _: {"$": name_of(type(value)), "fields": self.pack(vars(value))})
        if "torch" in sys.modules and sys.modules["torch"].is_tensor(value):
            self.tensors.append(value.detach())
            return {"$": "tensor", "number": len(self.tensors) - 1}
        if hasattr(value, "get_params"):
            return self.once(value, lambda _: {"$": "estimator", "number": self.estimators.add(value)})
        if isinstance(value, Counter):
            return {"$": "counter", "counts": self.pack(dict(value))}
        if isinstance(value, dict | list):
            return super().other(value)
        raise TypeError(f"The state of the training holds a {type(value).__name__}, which is not plain data.")


class _Unpacker(Unpacker):
    def __init__(self, sources: Sources) -> None:
        super().__init__(np.load(sources.saved.files["npz"], allow_pickle=False))
        self.sources = sources

    @cached_property
    def tensors(self) -> Any:
        import torch

        return torch.load(self.sources.saved.files["pt"], map_location="cpu", weights_only=True)

    @cached_property
    def estimators(self) -> list[Any]:
        from autoreg.io.estimators import EstimatorUnpacker

        return EstimatorUnpacker(self.sources).objects

    def other(self, node: Node) -> Any:
        match node["$"]:
            case "tensor":
                return self.tensors[node["number"]]
            case "estimator":
                return self.estimators[node["number"]]
            case "counter":
                return Counter(self.unpack(node["counts"]))
            case kind if kind in _STATES:
                return resolve_name(kind)(**self.unpack(node["fields"]))
        raise ValueError(f"It holds a {node['$']}, which no checkpoint does.")
