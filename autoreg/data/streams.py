"""Rows that stay in the user's `Dataset` and are read in batches, with its collate_fn, sampler and transforms."""

import copy
import hashlib
import random
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import BatchSampler, Dataset, default_collate, get_worker_info

from autoreg.core.errors import InputError
from autoreg.core.randomness import derive, private_randomness, seed_all
from autoreg.data.collating import RowFinder
from autoreg.data.inputs import Rows, as_array, each, take
from autoreg.data.loader_workers import LoaderWorkers

LABEL_KEYS = ("labels", "label", "target", "targets", "y")
_SHUFFLE_BUFFER = 1024


def split_batch(batch: Any) -> tuple[Any, Any]:
    """The inputs and the target (None if there is none) of a batch or of one item."""
    if isinstance(batch, Mapping):
        key = next((key for key in LABEL_KEYS if key in batch), None)
        return {name: value for name, value in batch.items() if name != key}, batch[key] if key else None
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        return batch, None
    inputs = batch[0] if len(batch) == 2 else tuple(batch[:-1])
    # default_collate turns a tuple of inputs into a list. A collate_fn may also give a list of ragged rows.
    rows = getattr(batch[-1], "shape", ())[:1] if torch.is_tensor(batch[-1]) else None
    is_parts = isinstance(inputs, list) and all(
        torch.is_tensor(part) and (rows is None or part.shape[:1] == rows or rows != (len(inputs),)) for part in inputs
    )
    return tuple(inputs) if is_parts else inputs, batch[-1]


def labels_of(target: Any, n_rows: int) -> np.ndarray | None:
    """A batch's target as one array. None if it has no target, or several."""
    if target is None or isinstance(target, Mapping):
        return None
    if isinstance(target, tuple | list):
        are_parts = all(getattr(part, "shape", ())[:1] == (n_rows,) for part in target)
        if are_parts or len(target) != n_rows or isinstance(target[0], Mapping):
            return None
    return as_array(target, "y")


class Epoch(NamedTuple):
    """How to read rows for training."""

    rng: np.random.Generator
    shuffle: bool = True
    true_rows: bool = True
    """Whether the rows' numbers must follow a collate_fn that reorders them, which takes time to find out."""


def item_key(item: Any) -> int:
    """A hash of an item's inputs."""
    digest = hashlib.sha1(usedforsecurity=False)

    def add(part: Any) -> None:
        if torch.is_tensor(part):
            values = part.detach().cpu().to_dense()
            digest.update((values.float() if values.dtype == torch.bfloat16 else values).numpy().tobytes())
        elif hasattr(part, "__array_interface__"):
            array = np.asarray(part)
            digest.update(repr(array.tolist()).encode() if array.dtype.kind == "O" else array.tobytes())
        elif isinstance(part, list) and part and not isinstance(part[0], int | float | str):
            each(add, tuple(part))
        elif type(part).__repr__ is object.__repr__ and hasattr(part, "__dict__"):  # which would show its address
            each(add, vars(part))
        else:
            digest.update(repr(part).encode())

    each(add, split_batch(item)[0])
    return int.from_bytes(digest.digest()[:8])


def chunks(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


@dataclass
class Source(ABC):
    """One part of the data. Its rows are numbered from 0."""

    dataset: Any
    collate: Callable[[list[Any]], Any] = default_collate
    random: bool = False
    """Whether an item changes from one reading to the next."""

    @abstractmethod
    def read(self, rows: Rows, size: int, epoch: Epoch | None) -> Iterator[tuple[Any, Rows]]:
        """Batches and their rows. Without an `epoch` of training: each row once, and the same every time."""

    def batch_sizes(self, rows: Rows, size: int) -> list[int]:
        """Of an epoch of training, found without reading any item."""
        return [len(chunk) for chunk in chunks(rows.tolist(), size)]

    @cached_property
    def finder(self) -> RowFinder:
        return RowFinder(self.collate)

    def rows_in(self, batch: Any, items: list[Any], rows: list[int], epoch: Epoch | None) -> Rows:
        """The items' rows, in the order that the batch has them."""
        if epoch is None:
            return np.array(rows)[self.finder.order(items, batch, key=tuple(rows))]
        return np.array(rows)[self.finder.order(items, batch) if epoch.true_rows else slice(None)]

    def collated(self, items: list[Any], rows: Iterable[int]) -> Any:
        try:
            return self.collate(list(items))  # it may sort its list in place
        except (RuntimeError, TypeError, ValueError) as error:
            if self.collate is not default_collate:
                raise
            raise InputError(
                f"Items {', '.join(map(str, islice(rows, 8)))}, ... of the dataset do not form a batch: {error}. "
                "If they are ragged, pass a DataLoader whose collate_fn pads them."
            ) from error


@dataclass(kw_only=True)
class Indexed(Source):
    index: np.ndarray
    """The dataset's index of each row."""
    sampler: Any = None
    """The user's sampler or batch sampler, if it does more than shuffle."""
    samples_batches: bool = False
    workers: LoaderWorkers | None = None

    def read(self, rows: Rows, size: int, epoch: Epoch | None) -> Iterator[tuple[Any, Rows]]:
        plan = list(chunks(rows.tolist(), size)) if epoch is None else self._training_batches(rows, size, epoch)
        if self.workers is None or not self.workers.is_free or len(plan) < 2:
            return (self.batch(each_batch, epoch) for each_batch in plan)
        # A batch's random transforms must not depend on what its worker has read before.
        seed = int(epoch.rng.integers(2**31)) if epoch else 0
        return self.workers.read([(each_batch, epoch, derive(seed, place)) for place, each_batch in enumerate(plan)])

    def batch(self, rows: list[int], epoch: Epoch | None) -> tuple[Any, Rows]:
        if epoch is None and self.collate is not default_collate:
            seed_all(rows[0])  # a collate_fn may augment
        items = [self.item(row, repeatable=epoch is None) for row in rows]
        batch = self.collated(items, self.index[rows])
        return batch, self.rows_in(batch, items, rows, epoch)

    def batch_sizes(self, rows: Rows, size: int) -> list[int]:
        with private_randomness(0):
            return [len(batch) for batch in self._training_batches(rows, size, Epoch(np.random.default_rng(0)))]

    def _training_batches(self, rows: Rows, size: int, epoch: Epoch) -> list[list[int]]:
        if self.sampler is None:
            return list(chunks((epoch.rng.permutation(rows) if epoch.shuffle else rows).tolist(), size))
        sampler = private_sampler(self.sampler, self.dataset, int(epoch.rng.integers(2**31)))
        row_of = dict(zip(self.index[rows].tolist(), rows.tolist(), strict=True))
        if self.samples_batches:
            return [kept for batch in sampler if (kept := [row_of[int(i)] for i in batch if int(i) in row_of])]
        return list(chunks((row_of[int(i)] for i in sampler if int(i) in row_of), size))

    def item(self, row: int, *, repeatable: bool) -> Any:
        if repeatable and self.random:
            seed_all(int(self.index[row]))
        return fetch(self.dataset, int(self.index[row]))


def fetch(dataset: Any, index: int) -> Any:
    try:
        return dataset[index]
    except Exception as error:
        raise InputError(
            f"Item {index} of the dataset cannot be read: {type(error).__name__}: {error}. Mend it or leave it out."
        ) from error


@dataclass
class _Batches(Dataset[Any]):
    source: Indexed

    def __getitem__(self, key: tuple[list[int], Epoch | None, int]) -> tuple[Any, Rows]:
        rows, epoch, seed = key
        if get_worker_info() is not None:
            seed_all(seed)
        return self.source.batch(rows, epoch)


def private_sampler(sampler: Any, dataset: Any, seed: int) -> Any:
    """A copy to draw from, so that the user's own generator does not advance."""
    sampler = copy.deepcopy(sampler, {id(dataset): dataset})
    for each_one in (sampler, sampler.sampler) if isinstance(sampler, BatchSampler) else (sampler,):
        # Every copy starts from the same state, so each is reseeded, or all epochs would have one order.
        for name, value in getattr(each_one, "__dict__", {}).items():
            if isinstance(value, torch.Generator):
                value.manual_seed(seed)
            elif isinstance(value, random.Random | np.random.RandomState):
                value.seed(seed)
            elif isinstance(value, np.random.Generator):
                setattr(each_one, name, np.random.default_rng(seed))
        if hasattr(each_one, "set_epoch"):
            each_one.set_epoch(seed)
    return sampler


@dataclass(kw_only=True)
class Iterated(Source):
    """An `IterableDataset`. It may shuffle itself, so rows are known by their content, or by place if that varies."""

    keys: np.ndarray
    whole: bool
    """Whether `keys` reach to the end of the stream."""

    def read(self, rows: Rows, size: int, epoch: Epoch | None) -> Iterator[tuple[Any, Rows]]:
        if epoch is None or not (self.whole or self.random):  # a stream that shuffles must give the same first rows
            seed_all(0)
        found, rng = self._find(rows), epoch.rng if epoch and epoch.shuffle else None
        for pool in chunks(found, size if rng is None else max(1, _SHUFFLE_BUFFER // size) * size):
            for chunk in chunks(pool if rng is None else (pool[i] for i in rng.permutation(len(pool))), size):
                numbers, items = [row for row, _ in chunk], [item for _, item in chunk]
                batch = self.collated(items, numbers)
                yield batch, self.rows_in(batch, items, numbers, epoch)

    def _find(self, rows: Rows) -> Iterator[tuple[int, Any]]:
        wanted = defaultdict(list)
        for row in rows[::-1].tolist():
            wanted[row if self.random else int(self.keys[row])].append(row)
        for place, item in enumerate(islice(self.dataset, len(self.keys))):
            if waiting := wanted.get(name := place if self.random else item_key(item)):
                yield waiting.pop(), item
                if not waiting:
                    del wanted[name]
            if not wanted:
                return


@dataclass(kw_only=True)
class _Some(Source):
    """Some rows of another source, numbered anew."""

    whole: Source
    rows: Rows

    def read(self, rows: Rows, size: int, epoch: Epoch | None) -> Iterator[tuple[Any, Rows]]:
        for batch, found in self.whole.read(self.rows[rows], size, epoch):
            yield batch, np.searchsorted(self.rows, found)


@dataclass
class _Arrays:
    x: Any
    y: np.ndarray

    def __call__(self, rows: list[int]) -> tuple[Any, Any]:
        def tensor(array: np.ndarray) -> Any:
            return torch.as_tensor(array, dtype=torch.float32 if array.dtype == np.float64 else None, device="cpu")

        return each(tensor, take(self.x, np.array(rows))), tensor(self.y[rows])


@dataclass(frozen=True)
class Stream:
    """The sources of all parts, with their rows numbered one after another."""

    sources: tuple[Source, ...]
    sizes: tuple[int, ...]

    @classmethod
    def of_arrays(cls, x: Any, y: np.ndarray) -> "Stream":
        """Arrays as (x, y) batches, for the user's own code."""
        source = Indexed(range(len(y)), _Arrays(x, y), index=np.arange(len(y)))
        source.finder = RowFinder(default_collate)  # the rows keep their order
        return cls((source,), (len(y),))

    def only(self, kept: list[Rows]) -> "Stream":
        """With only these rows of each source, in rising order."""
        sources = (
            replace(source, index=source.index[rows])
            if isinstance(source, Indexed)
            else _Some(source.dataset, source.collate, source.random, whole=source, rows=rows)
            for source, rows in zip(self.sources, kept, strict=True)
        )
        return replace(self, sources=tuple(sources), sizes=tuple(map(len, kept)))

    @contextmanager
    def loader_workers(self) -> Iterator[None]:
        """Within this, batches are read as the user's loaders ask: by worker processes, and into pinned memory."""
        with ExitStack() as stack:
            for source in self.sources:
                if isinstance(source, Indexed) and source.workers:
                    stack.enter_context(source.workers.serving(_Batches(source)))
            yield

    @property
    def may_pad(self) -> bool:
        """Whether batches may differ in shape."""
        return any(source.collate is not default_collate for source in self.sources)

    @property
    def fixed_batches(self) -> bool:
        return getattr(self.sources[0], "samples_batches", False)

    def read(self, rows: Rows, size: int, epoch: Epoch | None = None) -> Iterator[tuple[Any, Rows]]:
        for source, start, own in self._shares(rows):
            yield from ((batch, start + found) for batch, found in source.read(own, size, epoch))

    def batch_sizes(self, rows: Rows, size: int) -> list[int]:
        return [each_size for source, _, own in self._shares(rows) for each_size in source.batch_sizes(own, size)]

    def _shares(self, rows: Rows) -> Iterator[tuple[Source, int, Rows]]:
        """Each source that holds some of the rows, the number of its first row, and its own numbers for them."""
        ends = np.cumsum(self.sizes)
        # The training part comes last, so that an epoch over several parts ends on the largest.
        for source, start, end in list(zip(self.sources, ends - self.sizes, ends, strict=True))[::-1]:
            if len(own := rows[(rows >= start) & (rows < end)] - start):
                yield source, start, own
