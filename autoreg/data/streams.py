"""Rows that stay in the user's `Dataset` and are read in batches, with its collate_fn, sampler and transforms."""

import copy
import hashlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, default_collate

from autoreg.data.inputs import Rows, each, take
from autoreg.errors import InputError
from autoreg.randomness import seed_all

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
    is_parts = isinstance(inputs, list) and all(map(torch.is_tensor, inputs))
    return tuple(inputs) if is_parts else inputs, batch[-1]


def item_key(item: Any) -> int:
    """A hash of an item's inputs."""
    digest = hashlib.sha1(usedforsecurity=False)

    def add(part: Any) -> None:
        values = part.detach().cpu().float() if torch.is_tensor(part) and part.dtype == torch.bfloat16 else part
        is_array = torch.is_tensor(values) or hasattr(values, "__array_interface__")
        digest.update(np.asarray(values).tobytes() if is_array else repr(values).encode())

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
    def read(self, rows: Rows, size: int, rng: np.random.Generator | None) -> Iterator[tuple[Any, Rows]]:
        """Batches and their rows: for training with `rng`; without it each row once, and the same every time."""

    def collated(self, items: list[Any], rows: Iterable[int]) -> Any:
        try:
            return self.collate(items)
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
    loader_workers: int = 0

    def read(self, rows: Rows, size: int, rng: np.random.Generator | None) -> Iterator[tuple[Any, Rows]]:
        plan = list(chunks(rows.tolist(), size)) if rng is None else self._training_batches(rows, size, rng)
        batches = _Batches(self, plan, repeatable=rng is None)
        if self.loader_workers:
            return iter(DataLoader(batches, batch_size=None, collate_fn=tuple, num_workers=self.loader_workers))
        return (batches[number] for number in range(len(plan)))

    def _training_batches(self, rows: Rows, size: int, rng: np.random.Generator) -> list[list[int]]:
        if self.sampler is None:
            return list(chunks(rng.permutation(rows).tolist(), size))
        sampler = private_sampler(self.sampler, self.dataset, int(rng.integers(2**31)))
        row_of = dict(zip(self.index[rows].tolist(), rows.tolist(), strict=True))
        if self.samples_batches:
            return [kept for batch in sampler if (kept := [row_of[int(i)] for i in batch if int(i) in row_of])]
        return list(chunks((row_of[int(i)] for i in sampler if int(i) in row_of), size))

    def item(self, row: int, *, repeatable: bool) -> Any:
        if repeatable and self.random:
            seed_all(int(self.index[row]))
        return self.dataset[int(self.index[row])]


@dataclass
class _Batches(Dataset[Any]):
    source: Indexed
    plan: list[list[int]]
    repeatable: bool

    def __len__(self) -> int:
        return len(self.plan)

    def __getitem__(self, number: int) -> tuple[Any, Rows]:
        rows = self.plan[number]
        items = [self.source.item(row, repeatable=self.repeatable) for row in rows]
        return self.source.collated(items, self.source.index[rows]), np.array(rows)


def private_sampler(sampler: Any, dataset: Any, seed: int) -> Any:
    """A copy to draw from, so that the user's own generator does not advance."""
    sampler = copy.deepcopy(sampler, {id(dataset): dataset})
    inner = sampler.sampler if isinstance(sampler, BatchSampler) else sampler
    if isinstance(generator := getattr(inner, "generator", None), torch.Generator):
        generator.manual_seed(seed)
    return sampler


@dataclass(kw_only=True)
class Iterated(Source):
    """An `IterableDataset`. It may shuffle itself, so rows are known by their content, or by place if that varies."""

    keys: np.ndarray
    whole: bool
    """Whether `keys` reach to the end of the stream."""

    def read(self, rows: Rows, size: int, rng: np.random.Generator | None) -> Iterator[tuple[Any, Rows]]:
        if rng is None or not self.whole:
            seed_all(0)
        found = self._find(rows)
        for pool in chunks(found, size if rng is None else max(1, _SHUFFLE_BUFFER // size) * size):
            for chunk in chunks(pool if rng is None else (pool[i] for i in rng.permutation(len(pool))), size):
                numbers = [row for row, _ in chunk]
                yield self.collated([item for _, item in chunk], numbers), np.array(numbers)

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


@dataclass
class _Arrays:
    x: Any
    y: np.ndarray

    def __call__(self, rows: list[int]) -> tuple[Any, Any]:
        def tensor(array: np.ndarray) -> Any:
            return torch.as_tensor(array, dtype=torch.float32 if array.dtype == np.float64 else None)

        return each(tensor, take(self.x, np.array(rows))), tensor(self.y[rows])


@dataclass(frozen=True)
class Stream:
    """The sources of all parts, with their rows numbered one after another."""

    sources: tuple[Source, ...]
    sizes: tuple[int, ...]

    @classmethod
    def of_arrays(cls, x: Any, y: np.ndarray) -> "Stream":
        """Arrays as (x, y) batches, for the user's own `step`."""
        return cls((Indexed(range(len(y)), _Arrays(x, y), index=np.arange(len(y))),), (len(y),))

    @property
    def from_arrays(self) -> bool:
        return isinstance(self.sources[0].collate, _Arrays)

    @property
    def fixed_batches(self) -> bool:
        return getattr(self.sources[0], "samples_batches", False)

    def read(self, rows: Rows, size: int, rng: np.random.Generator | None = None) -> Iterator[tuple[Any, Rows]]:
        ends = np.cumsum(self.sizes)
        # The training part comes last, so that an epoch over several parts ends on the largest.
        for source, start, end in list(zip(self.sources, ends - self.sizes, ends, strict=True))[::-1]:
            if len(own := rows[(rows >= start) & (rows < end)] - start):
                yield from ((batch, start + found) for batch, found in source.read(own, size, rng))
