"""Read a `Dataset` or `DataLoader` once, for its labels. A small, fixed one becomes arrays; others stay streams."""

import time
from collections.abc import Iterator, Sized
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils import data as loading

from autoreg.core.errors import InputError
from autoreg.core.randomness import mix, seed_all
from autoreg.data.collating import RowFinder
from autoreg.data.inputs import LoaderSettings, as_array, count, each, has_several_targets, leaves, take
from autoreg.data.loader_workers import LoaderWorkers
from autoreg.data.near_copies import excerpt
from autoreg.data.streams import (
    Indexed,
    Iterated,
    Source,
    chunks,
    fetch,
    item_key,
    labels_of,
    private_sampler,
    split_batch,
)

MAX_CACHED_BYTES = 256 << 20
MAX_STREAMED_ROWS = 20_000_000
_BATCH, _MIN_ROWS, _EXCERPT_ROWS = 64, 256, 20_000
_READ_ONCE = "The IterableDataset can be read only once. Make its __iter__ start afresh each time."


@dataclass
class Scan:
    source: Source
    keys: np.ndarray
    labels: list[np.ndarray]
    """One array for each batch: per-token targets differ in length."""
    arrays: Any
    """The inputs, if keeping them in memory changes nothing."""
    note: str | None = None
    excerpt: np.ndarray | None = None
    """Some values of the first rows, if there are no `arrays`."""


@dataclass
class _ArrayItems(loading.Dataset[Any]):
    arrays: Any

    def __len__(self) -> int:
        return count(self.arrays)

    def __getitem__(self, index: Any) -> Any:
        return take(self.arrays, index)


def as_loader(part: Any) -> loading.DataLoader[Any]:
    if isinstance(part, loading.DataLoader):
        if part.batch_sampler is None:
            raise InputError("The DataLoader has batch_size=None, so its rows cannot be split. Let it do the batching.")
        return part
    if has_several_targets(part):
        part = _ArrayItems(each(as_array, tuple(part)))
    elif isinstance(part, tuple | list):
        part = loading.TensorDataset(*(torch.as_tensor(as_array(array), device="cpu") for array in part))
    return loading.DataLoader(part, batch_size=_BATCH)


def batches_in_order(part: Any) -> Iterator[tuple[Any, np.ndarray]]:
    """For predicting: each row once, however the loader would shuffle, weight or drop.

    With each batch come the places of its rows in the dataset's order, since the collate_fn may reorder them.
    """
    loader = as_loader(part)
    finder, start = RowFinder(loader.collate_fn), 0
    items: Any = loader.dataset
    if not isinstance(items, loading.IterableDataset):
        rows = np.arange(len(items)) if _is_weighted(loader.sampler) else _selected(loader)
        items = (fetch(loader.dataset, index) for index in rows.tolist())
    for chunk in chunks(items, loader.batch_size or _BATCH):
        batch = loader.collate_fn(list(chunk))
        yield batch, start + finder.order(chunk, batch)
        start += len(chunk)


def plain_tensors(part: Any) -> tuple[Any, Any] | None:
    """(x, y) without reading row by row, where the part is only a wrapper round tensors."""
    loader = as_loader(part)
    dataset, rows = loader.dataset, None
    if loader.collate_fn is not loading.default_collate or _own_sampler(loader) is not None:
        return None
    while type(dataset) is loading.Subset:
        indices = np.asarray(dataset.indices, dtype=np.int64)
        dataset, rows = dataset.dataset, indices if rows is None else indices[rows]
    if type(dataset) is not loading.TensorDataset or len(dataset.tensors) < 2:
        return None
    arrays = each(as_array, tuple(dataset.tensors))
    return split_batch(arrays if rows is None else take(arrays, rows))


def scan(name: str, part: Any, *, deadline: float, own_step: bool) -> Scan:
    """Read until the end or the deadline. A batch may have no target, or several: the model or the loss may know."""
    loader = as_loader(part)
    iterable = isinstance(loader.dataset, loading.IterableDataset)
    source = _iterated(loader) if iterable else _indexed(loader)
    plain = not (source.random or own_step or getattr(source, "sampler", None) is not None)
    cached: list[Any] | None = [] if plain and source.collate is loading.default_collate else None
    keys: list[int] = []
    labels, size, note = [], 0.0, None
    excerpts: list[np.ndarray | None] = []
    one_draw = isinstance(source, Indexed) and source.random and _labels_are_fixed(source)
    for items in chunks(_items(source, one_draw=one_draw), _BATCH):
        rows = range(len(keys), len(keys) + len(items))
        places = getattr(source, "index", range(rows.stop))[rows.start : rows.stop]
        batch = source.collated(items, places)
        (inputs, target), order = split_batch(batch), source.finder.order(items, batch)
        _check_no_nan(name, (inputs, target), np.asarray(places)[order])
        keys += [0] * len(items) if source.random and not one_draw else map(item_key, items)
        found = None if own_step and not torch.is_tensor(target) else labels_of(target, len(items))
        if found is None:
            cached = None
            labels.append(np.zeros(len(items)) if own_step or target is None else _stand_in_labels(items))
        elif len(found) == len(items):
            labels.append(found[np.argsort(order)])
        elif own_step:
            labels.append(np.zeros(len(items)))
        else:
            raise InputError(
                f"A batch of {len(items)} {name} items has targets of shape {found.shape}. The collate_fn must give "
                "one row for each item, with the rows first. Leave unwanted items out of the dataset."
            )
        if cached is not None:
            size += sum(leaf.nbytes if torch.is_tensor(leaf) else np.inf for leaf in leaves(inputs))
            fits = size * max(1, len(getattr(source, "index", ())) / len(keys)) < MAX_CACHED_BYTES
            cached = cached if fits and (not cached or _shapes(cached[0]) == _shapes(inputs)) else None
        if cached is not None:
            cached.append(inputs)
        elif rows.start == _BATCH * len(excerpts) < _EXCERPT_ROWS:
            excerpts.append(_excerpt_of(inputs, order))
        if len(keys) >= _MIN_ROWS and time.monotonic() > deadline and len(keys) != len(getattr(source, "index", ())):
            note = f"Only {len(keys):,} rows of the {name} dataset could be read in time. Raise timeout to use more."
            break
        if iterable and len(keys) > MAX_STREAMED_ROWS:
            raise InputError(f"The {name} dataset did not end after {MAX_STREAMED_ROWS:,} items. Make it finite.")
    if not keys:
        raise InputError(f"The {name} data is empty. Pass some rows." + " Its __iter__ must start afresh." * iterable)
    hashes = np.array(keys, dtype=np.uint64)
    if isinstance(source, Indexed):
        source.index = source.index[: len(keys)]
    if source.random:
        index = getattr(source, "index", np.arange(len(keys)))
        hashes = mix((_first_copies(index, hashes, np.concatenate(labels)) if one_draw else index) + (len(name) << 48))
    if isinstance(source, Iterated):
        source.keys, source.whole = hashes, note is None
        _check_rows_can_be_found(source, labels[0])
    arrays = each(lambda *parts: as_array(torch.cat(parts)), *cached) if cached else None
    return Scan(source, hashes, labels, arrays, note, _joined(excerpts))


def _labels_are_fixed(source: Indexed) -> bool:
    """Whether each item has one label, which its random transform leaves alone."""
    first, second = ([split_batch(fetch(source.dataset, int(i)))[1] for i in source.index[:16]] for _ in range(2))
    plain = all(isinstance(each, int | float | str) or getattr(each, "shape", None) in ((), (1,)) for each in first)
    return plain and first == second


def _first_copies(index: np.ndarray, keys: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each item, the lowest index of one with the same key, so that copies added later follow their original."""
    distinct, copies = np.unique(keys, return_inverse=True)
    if labels.dtype.kind != "f" and len(distinct) < 4 * len(np.unique(labels)):
        return index  # a generator of fresh rows for each class
    first = np.full(len(distinct), index.max())
    np.minimum.at(first, copies, index)
    return first[copies]


def _excerpt_of(inputs: Any, order: np.ndarray) -> np.ndarray | None:
    tensors = [leaf for leaf in leaves(inputs) if torch.is_tensor(leaf) and leaf.layout == torch.strided]
    values = excerpt(tuple(as_array(leaf) for leaf in tensors if leaf.shape[:1] == order.shape))
    return None if values is None else values[np.argsort(order)].astype(np.float32)


def _joined(excerpts: list[np.ndarray | None]) -> np.ndarray | None:
    """Cut to the narrowest, since batches may be padded to different lengths."""
    found = [each for each in excerpts if each is not None]
    if not found or len(found) < len(excerpts):
        return None
    width = min(each.shape[1] for each in found)
    return np.concatenate([each[:, :width] for each in found])


def _stand_in_labels(items: list[Any]) -> np.ndarray:
    """A number for each item that has several targets, so that a stored study notices when they change."""
    return np.array([item_key((split_batch(item)[1], None)) % 2**24 / 2**24 for item in items])


def _shapes(inputs: Any) -> list[Any]:
    return [leaf.shape[1:] for leaf in leaves(inputs)]


def _own_sampler(loader: loading.DataLoader[Any]) -> Any:
    if isinstance(loader.dataset, loading.IterableDataset):
        return None
    if loader.batch_size is None:
        return loader.batch_sampler
    sampler: Any = loader.sampler
    only_shuffles = type(sampler) is loading.RandomSampler and not sampler.replacement and sampler._num_samples is None
    return None if only_shuffles or type(sampler) is loading.SequentialSampler else sampler


def _check_no_nan(name: str, batch: Any, places: Any) -> None:
    for part in leaves(batch):
        if torch.is_tensor(part) and part.is_floating_point() and part.isnan().any():
            by_row = part.shape[:1] == (len(places),)
            found = f"Item {places[int(part.isnan().nonzero()[0, 0])]}" if by_row else "A batch"
            raise InputError(f"{found} of the {name} dataset holds NaN. Fill it in, or leave the item out.")


def _is_weighted(sampler: Any) -> bool:
    return isinstance(sampler, loading.WeightedRandomSampler)


def _selected(loader: loading.DataLoader[Any]) -> np.ndarray:
    """The indices that the loader can give. A sampler that always gives the same selects them; others draw from all."""
    dataset, sampler = loader.dataset, _own_sampler(loader)
    if not isinstance(dataset, Sized):
        raise InputError("The dataset has no __len__. Give it one, or make it an IterableDataset.")
    if _is_weighted(sampler):
        return np.flatnonzero(as_array(sampler.weights) > 0)
    if sampler is not None:
        passes = (list(private_sampler(sampler, dataset, seed)) for seed in range(2))
        first, second = (np.unique(drawn if loader.batch_size else np.concatenate(drawn)) for drawn in passes)
        if np.array_equal(first, second):
            return first
    return np.arange(len(dataset))


def _indexed(loader: loading.DataLoader[Any]) -> Indexed:
    dataset, sampler, batched = loader.dataset, _own_sampler(loader), loader.batch_size is None
    index, sampler = _selected(loader), None if isinstance(sampler, loading.SubsetRandomSampler) else sampler
    # In the order of a hash, so that reading only the first rows gives a fair sample, and the same one each time.
    index = index[np.argsort(mix(index))]
    tried = [int(i) for i in index[:_BATCH]]
    random = any(item_key(fetch(dataset, i)) != item_key(fetch(dataset, i)) for i in tried)
    workers = LoaderWorkers(loader) if loader.num_workers or loader.pin_memory else None
    return Indexed(
        dataset, loader.collate_fn, random, index=index, sampler=sampler, samples_batches=batched, workers=workers
    )


def _iterated(loader: loading.DataLoader[Any]) -> Iterated:
    assert isinstance(loader.dataset, loading.IterableDataset)
    passes = [list(islice(loader.dataset, _BATCH)) for _ in range(2)]
    if passes[0] and not passes[1]:
        raise InputError(_READ_ONCE)
    first, second = ([item_key(item) for item in items] for items in passes)
    same_labels = repr([split_batch(item)[1] for item in passes[0]]) == repr([split_batch(i)[1] for i in passes[1]])
    random = set(first) != set(second) and same_labels
    return Iterated(loader.dataset, loader.collate_fn, random, keys=np.zeros(0), whole=True)


def _items(source: Source, *, one_draw: bool) -> Iterator[Any]:
    """With `one_draw`, every item gets the same random numbers, so copies of one row come out equal."""

    def item(source: Indexed, row: int) -> Any:
        if one_draw:
            seed_all(0)
        return source.item(row, repeatable=not one_draw)

    if isinstance(source, Indexed):
        return (item(source, row) for row in range(len(source.index)))
    seed_all(0)
    return iter(source.dataset)


def _check_rows_can_be_found(source: Iterated, labels: np.ndarray) -> None:
    seed_all(1 if source.whole else 0)
    again = [item_key(item) for item in islice(source.dataset, len(labels))]
    if not again:
        raise InputError(_READ_ONCE)
    if not source.random and not np.isin(np.array(again, dtype=np.uint64), source.keys).all():
        raise InputError(
            "The IterableDataset changes both its order and its items each time it is read, so no row can be held "
            "out. Keep one of them fixed, or pass a Dataset with __getitem__."
        )


def join_labels(batches: list[np.ndarray], pad: int) -> np.ndarray:
    """One array from batches whose sequences were padded to different lengths."""
    if batches[0].ndim < 2:
        return np.concatenate(batches)
    length = max(batch.shape[1] for batch in batches)

    def padded(batch: np.ndarray) -> np.ndarray:
        widths = [(0, 0), (0, length - batch.shape[1])] + [(0, 0)] * (batch.ndim - 2)
        return batch if batch.shape[1] == length else np.pad(batch, widths, constant_values=pad)

    return np.concatenate([padded(batch) for batch in batches])


def loader_settings_of(loader: Any) -> LoaderSettings | None:
    if not isinstance(loader, loading.DataLoader):
        return None
    keeps_order = isinstance(loader.dataset, loading.IterableDataset) or (
        loader.batch_size is not None and type(loader.sampler) is loading.SequentialSampler
    )
    return LoaderSettings(shuffle=not keeps_order, drop_last=loader.drop_last)
