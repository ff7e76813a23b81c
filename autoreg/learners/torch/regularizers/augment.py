"""Regularisers that act on the rows. Each takes a shuffled block of many batches, which is cheaper than one by one."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autoreg.data.inputs import each
from autoreg.learners.torch.inspect.call_spec import is_float
from autoreg.learners.torch.regularizers.noise import Noise

AUGMENTS = (False, "crop", True, "flips")
"""Nothing; a random crop; a crop and a left-right flip; a crop and flips about every axis."""


@dataclass(frozen=True)
class Augmentation:
    augment: Any = False
    mixup: float = 0.0
    dropout: float = 0.0
    noise: float = 0.0
    spread: Any = None
    """The standard deviation of each input, which is the unit of `noise`."""

    def __call__(
        self, inputs: Any, y: Tensor, weight: Tensor | None, noise: Noise
    ) -> tuple[Any, Tensor, Tensor | None]:
        if self.augment:
            inputs = flip_and_crop(inputs, self.augment, noise)
        if self.mixup:  # Zhang et al., 2018. Rows are shuffled, so the one before is a random partner.
            share = torch.as_tensor(noise.rng.beta(self.mixup, self.mixup, len(y)))

            def mix(x: Tensor) -> Tensor:
                return x.lerp(x.roll(1, 0), share.to(x).view(-1, *[1] * (x.ndim - 1)))

            inputs, y, weight = each(mix, inputs), mix(y), None if weight is None else mix(weight)
        if self.dropout:
            inputs = each(lambda x: x * noise.mask(self.dropout, x.shape, x) if is_float(x) else x, inputs)
        if self.noise:

            def blur(x: Tensor, spread: Tensor | None) -> Tensor:
                return x if spread is None else x.addcmul(noise.normal(x), spread.to(x), value=self.noise)

            inputs = each(blur, inputs, self.spread)
        return inputs, y, weight


def flip_and_crop(images: Tensor, kind: Any, noise: Noise) -> Tensor:
    rows, _, height, width = images.shape
    pad = max(1, min(height, width) // 16)
    windows = torch.nn.functional.pad(images, (pad,) * 4, "reflect").unfold(2, height, 1).unfold(3, width, 1)
    top, left = torch.as_tensor(noise.rng.integers(2 * pad + 1, size=(2, rows)))
    images = windows[torch.arange(rows), :, top, left]
    # Rows are shuffled, so changing every second one is as random as a coin for each.
    if kind != "crop":
        images[::2] = images[::2].flip(3)
    if kind == "flips":
        for start in (0, 1):
            images[start::4] = images[start::4].flip(2)
        for start in range(4 if height == width else 0):
            images[start::8] = images[start::8].transpose(2, 3).clone()
    return images


def likely_augment(images: Tensor, y: np.ndarray) -> Any:
    """The flips under which each class's mean image stays the same, within noise: none for digits, all from orbit."""
    groups = [images[y == label] for label in np.unique(y)] if y.dtype.kind == "i" and y.ndim == 1 else [images]

    def is_symmetric(axis: int) -> bool:
        differences = [(group - group.flip(axis)).flatten(1) for group in groups if len(group) > 3]
        signal = sum(len(each) * float(each.mean(0).square().sum()) for each in differences)
        return signal < 2 * sum(float(each.var(0).sum()) for each in differences)

    return "crop" if not is_symmetric(3) else "flips" if is_symmetric(2) else True
