"""Teach one model what a blend of several says (Buciluă, Caruana and Niculescu-Mizil, 2006; Hinton et al., 2015).

On the training rows the members all agree with the labels, so the blend is asked about new rows near them.
"""

from dataclasses import dataclass

import numpy as np

from autoreg.data.inputs import Rows

FEWEST_PASSES, MOST_PASSES = 3, 6
"""Over the new rows."""
RATE = 0.3
"""Of the student's own learning rate."""
_MOST_ROWS, _MOST_BYTES, _PER_ROW = 48_000, 128 << 20, 24
_REACH = 0.3


@dataclass(frozen=True)
class Lesson:
    inputs: np.ndarray
    outputs: np.ndarray
    weight: np.ndarray | None


def lesson_size(inputs: np.ndarray, rows: Rows, affordable: float) -> int:
    """How many new rows to make: none if too few to cover the real ones."""
    size = min(max(_MOST_ROWS, 2 * len(rows)), _PER_ROW * len(rows), _MOST_BYTES // inputs[:1].nbytes, affordable)
    return int(size) if size >= len(rows) else 0


def rows_nearby(inputs: np.ndarray, rows: Rows, size: int, rng: np.random.Generator) -> tuple[np.ndarray, Rows]:
    """Real rows moved part of the way to others, and which rows they were. Tokens cannot be mixed, so some swap."""
    origins = np.resize(rng.permutation(rows), size)
    near, others = inputs[origins], inputs[rng.choice(rows, size)]
    reach = rng.uniform(0, _REACH, (size, *[1] * (near.ndim - 1))).astype(np.float32)
    if near.dtype.kind == "f":
        return near + reach * (others - near), origins
    return np.where(rng.random(near.shape, np.float32) < reach, others, near), origins
