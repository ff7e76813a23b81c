"""The data of `tune(module, data)` as arguments of Lightning's `fit`. The user's own loaders are passed as they are."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    TensorDataset,
    random_split,
)

from autoreg.core.data_spec import Data
from autoreg.core.errors import InputError

BATCH_SIZE, HELD_OUT = 64, 0.2
_LOADER_SETTINGS = ("batch_size", "collate_fn", "generator", "num_workers", "pin_memory", "worker_init_fn")
_REMEDY = "Pass a LightningDataModule, or a pair of loaders: (train_loader, val_loader)."


def loaders_of(data: Any, *, module_validates: bool) -> tuple[Any, Any, list[str]]:
    """The loaders for training and validation, and a note of each thing that autoreg chose for them."""
    train, val = _parts(data)
    notes = []
    if val is None and not module_validates:
        train, val = _split(_as_dataset(train))
        notes.append(f"A random {HELD_OUT:.0%} of the rows were held out for validation.")
    train, val = _as_dataset(train), _as_dataset(val)
    if isinstance(train, Dataset):
        train = DataLoader(train, BATCH_SIZE, shuffle=not isinstance(train, IterableDataset))
        notes.append(f"The module was trained on batches of {BATCH_SIZE}. For your own size, pass loaders.")
    return train, DataLoader(val, BATCH_SIZE) if isinstance(val, Dataset) else val, notes


def _split(rows: Any) -> tuple[Any, Any]:
    """A loader's parts keep its settings. A sampler of the user's knows the rows by number, and would be lost."""
    if isinstance(rows, Dataset) and not isinstance(rows, IterableDataset):
        train, val = random_split(rows, [1 - HELD_OUT, HELD_OUT], torch.Generator().manual_seed(0))
        return train, val
    sampler = rows.sampler if type(rows) is DataLoader and rows.batch_size else None
    shuffles = type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(rows.dataset)
    if not shuffles and type(sampler) is not SequentialSampler:
        raise InputError(f"There are no validation rows, and this {type(rows).__name__} cannot be split. {_REMEDY}")
    train, val = _split(rows.dataset)
    train.indices.sort()  # a loader that does not shuffle keeps its order
    kept = {name: getattr(rows, name) for name in _LOADER_SETTINGS}
    return DataLoader(train, shuffle=shuffles, drop_last=rows.drop_last, **kept), DataLoader(val, **kept)


def _parts(data: Any) -> tuple[Any, Any]:
    if isinstance(data, Data):
        for name in vars(data).keys() - {"train", "val", "gap"}:
            if data.role(name) is not None:
                raise InputError(f"Data({name}=...) cannot act, since the module's own steps read the rows. {_REMEDY}")
        return data.train, data.val
    is_pair = isinstance(data, tuple | list) and len(data) == 2
    return (data[0], data[1]) if is_pair and not _is_arrays(data) else (data, None)


def _is_arrays(part: Any) -> bool:
    return isinstance(part, tuple | list) and bool(part) and all(hasattr(each, "__array__") for each in part)


def _as_dataset(part: Any) -> Any:
    """Tensors stay as they are. Other arrays get the types that torch's layers and losses take."""

    def tensor(array: Any) -> torch.Tensor:
        if isinstance(array, torch.Tensor):
            return array
        if (kind := (array := np.asarray(array)).dtype.kind) not in "biuf":
            raise InputError(f"A LightningModule takes numbers, but an array holds {array.dtype}. {_REMEDY}")
        return torch.tensor(array, dtype={"f": torch.get_default_dtype(), "i": torch.long}.get(kind))

    if not _is_arrays(part):
        return part
    if len(lengths := {len(each) for each in part}) > 1:
        raise InputError(f"The arrays have {sorted(lengths)} rows. Pass one row of each for every example.")
    return TensorDataset(*map(tensor, part))
