"""Random numbers for dropout and input noise.

On a CPU, drawing them is a third of a small model's step. So they are drawn once, and each use takes a window at a
random offset: every window is an independent sample of the right law, and the rows it lands on are shuffled.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

_SMALLEST_POOL, _LARGEST_POOL = 1 << 17, 1 << 23


@lru_cache(maxsize=8)
def _draws(size: int, normal: bool) -> Tensor:
    return (torch.randn if normal else torch.rand)(
        size, generator=torch.Generator().manual_seed(size), dtype=torch.float32
    )


@lru_cache(maxsize=48)
def _masks(size: int, rate: float, dtype: torch.dtype) -> Tensor:
    return (_draws(size, False) >= rate).to(dtype).div_(max(1 - rate, 1e-12))


class Noise:
    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)
        self.training = False

    def mask(self, rate: float, shape: torch.Size, like: Tensor) -> Tensor:
        """Zero with probability `rate`, otherwise 1 / (1 - rate)."""
        if size := _pool_size(shape, like):
            return self._window(_masks(size, rate, like.dtype), shape)
        return torch.nn.functional.dropout(like.new_ones(shape), rate)

    def normal(self, like: Tensor) -> Tensor:
        size = _pool_size(like.shape, like)
        return self._window(_draws(size, True), like.shape).to(like.dtype) if size else torch.randn_like(like)

    def _window(self, pool: Tensor, shape: torch.Size) -> Tensor:
        start = int(self.rng.random() * (pool.shape[0] - shape.numel()))
        return pool[start : start + shape.numel()].view(shape)


def _pool_size(shape: torch.Size, like: Tensor) -> int:
    size = max(_SMALLEST_POOL, 2 << shape.numel().bit_length())
    return size if size <= _LARGEST_POOL and like.is_cpu else 0
