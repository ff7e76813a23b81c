"""The worker processes that a user's `DataLoader` asks for. They start once, and serve every read of a call."""

import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader

from autoreg.core import device

_SETTINGS = ("num_workers", "pin_memory", "prefetch_factor", "timeout", "worker_init_fn", "multiprocessing_context")


class LoaderWorkers:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self.settings = {name: getattr(loader, name) for name in _SETTINGS}
        self._loader: DataLoader[Any] | None = None
        self._keys: list[Any] = []
        self._is_reading = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loader": None, "_keys": [], "_is_reading": False}

    @property
    def is_free(self) -> bool:
        return self._loader is not None and not self._is_reading

    @contextmanager
    def serving(self, batches: Any) -> Iterator[None]:
        """Within this, `read` gives `batches[key]`. The processes start at the first read, and end with this."""
        settings: dict[str, Any] = dict(self.settings)
        settings["pin_memory"] = settings["pin_memory"] and device.can_pin_memory()
        if multiprocessing.current_process().daemon:  # as Dask's workers are: they may have no children
            settings = {"num_workers": 0, "pin_memory": settings["pin_memory"]}
        if self._loader is not None or not (settings["num_workers"] or settings["pin_memory"]):
            yield
            return
        self._loader = DataLoader(
            batches,
            batch_size=None,
            sampler=self._keys,
            collate_fn=tuple,
            persistent_workers=settings["num_workers"] > 0,
            generator=torch.Generator(),  # or starting the workers would draw from the run's own
            **settings,
        )
        try:
            yield
        finally:
            self._loader = None

    def read(self, keys: list[Any]) -> Iterator[Any]:
        assert self._loader is not None
        self._keys[:], self._is_reading = keys, True
        try:
            with device.working_on(device.CPU):
                batches = iter(self._loader)
            yield from batches
        finally:
            self._is_reading = False
