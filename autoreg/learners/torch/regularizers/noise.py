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
    rng = np.random.default_rng(size)  # under vmap, torch's own draws would belong to that one call
    return torch.from_numpy((rng.standard_normal if normal else rng.random)(size, np.float32))


@lru_cache(maxsize=48)
def _masks(size: int, rate: float, dtype: torch.dtype) -> Tensor:
    return (_draws(size, False) >= rate).to(dtype).div_(max(1 - rate, 1e-12))


@lru_cache(maxsize=48)
def _rates(rates: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(rates, device=device)


Rate = float | tuple[float, ...]
"""In a stack, one for each member."""


class Noise:
    def __init__(self, seed: int = 0) -> None:
        self.rng = np.random.default_rng(seed)
        self.training = False
        self.members: list[Noise] = []
        self.place = torch.tensor(0)
        """Under `vmap`, which member this is."""

    def restart(self, seeds: list[int]) -> list["Noise"]:
        """The noise for each run's epoch. From the pools, a member of a stack draws what it would draw alone."""
        self.members = [Noise(seed) for seed in seeds]
        self.rng = self.members[0].rng
        return self.members

    def mask(self, rate: Rate, shape: torch.Size, like: Tensor) -> Tensor:
        """Zero with probability `rate`, otherwise 1 / (1 - rate)."""
        size = _pool_size(shape, like)
        if not isinstance(rate, tuple):
            if size:
                return self._window(_masks(size, rate, like.dtype), shape)
            return torch.nn.functional.dropout(like.new_ones(shape), rate)
        if size:
            masks = [
                noise.mask(own, shape, like) if own else _masks(size, 0.0, like.dtype)[: shape.numel()].view(shape)
                for noise, own in zip(self.members, rate, strict=True)
            ]
            return torch.stack(masks)[self.place[None]][0]
        own = _rates(rate, like.device)[self.place[None]]
        return ((torch.rand(shape, device=like.device) >= own) / (1 - own)).to(like.dtype)

    def normal(self, like: Tensor) -> Tensor:
        size = _pool_size(like.shape, like)
        return self._window(_draws(size, True), like.shape).to(like.dtype) if size else torch.randn_like(like)

    def _window(self, pool: Tensor, shape: torch.Size) -> Tensor:
        start = int(self.rng.random() * (pool.shape[0] - shape.numel()))
        return pool[start : start + shape.numel()].view(shape)


def _pool_size(shape: torch.Size, like: Tensor) -> int:
    size = max(_SMALLEST_POOL, 2 << shape.numel().bit_length())
    return size if size <= _LARGEST_POOL and like.is_cpu else 0
