"""Pack a `Trainer`, data and all, for other processes."""

import mmap
import os
import pickle
import sys
import sysconfig
import tempfile
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

_ALIGNMENT = 64


def pack(value: Any, buffers: list[pickle.PickleBuffer] | None = None) -> bytes:
    """The user's own code goes by value: a warm worker may have imported an older version, or be unable to."""
    registered = cloudpickle.list_registry_pickle_by_value()
    own = [module for module in _users_modules(len(sys.modules)) if module.__name__ not in registered]
    own = [module for module in own if sys.modules.get(module.__name__) is module]
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(value, protocol=5, buffer_callback=None if buffers is None else buffers.append)
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)


@lru_cache(maxsize=1)
def _users_modules(_how_many_imported: int) -> list[ModuleType]:
    installed = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[2]))
    return [
        module
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType and name != "__main__" and vars(module).get("__name__") == name
        and (file := vars(module).get("__file__") or "").endswith(".py")
        and Path(file).is_absolute() and not file.startswith(installed) and "-packages" not in file
    ]  # fmt: skip


class SharedPayload:
    """A private file that workers map, so that all share one copy of the arrays. Its first byte says "stop"."""

    def __init__(self, value: Any) -> None:
        buffers: list[pickle.PickleBuffer] = []
        pieces = [memoryview(pack(value, buffers)), *(buffer.raw() for buffer in buffers)]
        handle, self.path = tempfile.mkstemp(prefix="autoreg-")
        self.file, self.spans = os.fdopen(handle, "wb"), []
        try:
            self.file.write(b"\0")
            for piece in pieces:
                start = self.file.seek(-self.file.tell() % _ALIGNMENT, 1)
                self.spans.append((start, start + self.file.write(piece)))
            self.file.flush()
        except BaseException:
            self.close()
            raise

    def hide(self) -> None:
        """Remove the name, so that no copy of the data outlives a killed process."""
        if sys.platform != "win32":  # where a mapped file cannot be removed
            Path(self.path).unlink(missing_ok=True)

    def close(self) -> None:
        self.hide()
        with self.file:
            self.file.seek(0)
            self.file.write(b"\1")


def unpack_shared(path: str, spans: list[tuple[int, int]]) -> tuple[Any, mmap.mmap]:
    """The value, and the memory whose first byte says "stop"."""
    with Path(path).open("rb") as file:
        private = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        signal = mmap.mmap(file.fileno(), 1, access=mmap.ACCESS_READ)
    first, *buffers = (private[start:stop] for start, stop in spans)
    return pickle.loads(first, buffers=buffers), signal
