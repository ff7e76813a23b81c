"""Rows as tensors on the device: from arrays that stay resident there, or from a stream."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from autoreg.core.device import memory
from autoreg.data.inputs import Rows, leaves, take
from autoreg.data.streams import Epoch, Stream, labels_of, split_batch
from autoreg.learners.torch.inspect.call_spec import CallSpec

_BLOCK_BYTES = 1 << 21


class Block(NamedTuple):
    """One or more batches."""

    inputs: Any
    """With the user's own `step`, the whole batch."""
    rows: Rows
    labels: np.ndarray | None
    """From a stream, whose transforms may change them."""
    sizes: list[int]
    target: Any = None
    """From a stream: as the batch has it, on the device."""


class Feed:
    def __init__(
        self, inputs: Any, call_spec: CallSpec, device: torch.device, *, own_step: bool, resident: bool = True
    ) -> None:
        """With `resident`, arrays are kept on an accelerator if they take under a quarter of its free memory."""
        self.inputs, self.call_spec, self.device, self.own_step = inputs, call_spec, device, own_step
        self.streams = isinstance(inputs, Stream)
        self.row_bytes = 0 if self.streams else sum(array[:1].nbytes for array in leaves(inputs))
        may_stay = resident and device.type != "cpu" and not self.streams and not call_spec.on_host
        if may_stay and 4 * sum(array.nbytes for array in leaves(inputs)) < memory(device)[0]:
            self.inputs = replace(call_spec, integers="kept").tensors(inputs, device)

    def blocks(
        self,
        rows: Rows,
        size: int,
        rng: np.random.Generator | None = None,
        *,
        least: int = 1,
        shuffle: bool = True,
        true_rows: bool = True,
    ) -> Iterator[Block]:
        """For training with `rng` (see `Epoch`). A last batch of under `least` rows joins the one before."""
        if self.streams:
            for batch, found in self.inputs.read(rows, size, rng and Epoch(rng, shuffle, true_rows)):
                inputs, target = self.call_spec.split(batch, self.device, own_step=self.own_step)
                labels = (
                    None if self.own_step or self.call_spec.n_inputs else labels_of(split_batch(batch)[1], len(found))
                )
                yield Block(inputs, found, labels, [len(found)], target)
            return
        rows = rng.permutation(rows) if rng and shuffle else rows
        per_block = size * (1 if rng is None else max(1, _BLOCK_BYTES // (size * self.row_bytes)))
        for block in np.split(rows, np.cumsum(batch_sizes(len(rows), per_block, least))[:-1]):
            inputs = self.call_spec.tensors(take(self.inputs, block), self.device)
            yield Block(inputs, block, None, batch_sizes(len(block), size, least))

    def batch_sizes(self, rows: Rows, size: int, *, least: int = 1) -> list[int]:
        """Of an epoch of training, found without reading any row."""
        return self.inputs.batch_sizes(rows, size) if self.streams else batch_sizes(len(rows), size, least)

    def sample(self, rows: Rows) -> Block:
        """One batch. Its rows may come in another order."""
        return next(self.blocks(rows, len(rows)))


def batch_sizes(rows: int, size: int, least: int) -> list[int]:
    full, rest = divmod(rows, size)
    if rest and full and rest < least:
        return [size] * (full - 1) + [size + rest]
    return [size] * full + [rest] * (rest > 0)


def in_order(
    pieces: list[tuple[Rows, np.ndarray]], rows: Rows, join: Callable[[list[np.ndarray]], np.ndarray]
) -> np.ndarray:
    """One array for `rows`, from batches that a stream gave in its own order."""
    found, joined = np.concatenate([found for found, _ in pieces]), join([values for _, values in pieces])
    if np.array_equal(found, rows):
        return joined
    order = np.argsort(found)
    return joined[order[np.searchsorted(found[order], rows)]]
