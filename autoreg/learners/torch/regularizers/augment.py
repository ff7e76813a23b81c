"""Random crops and flips of images."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from autoreg.learners.parameters import Objection, Parameter
from autoreg.learners.torch.regularizers.base import Examples, Regularizer
from autoreg.learners.torch.regularizers.noise import Noise

_FLIPS = {False: "", "crop": "", True: " and RandomHorizontalFlip", "flips": ", and flip about every axis"}
_CODE = """\
def augment(image):
    padded, (top, left) = F.pad(image, [{pad}] * 4, "reflect"), torch.randint(2 * {pad} + 1, [2])
    image = padded[:, top : top + image.shape[1], left : left + image.shape[2]]
{flips}    return image"""


class Augment(Regularizer):
    """Nothing; a random crop; a crop and a left-right flip; or a crop and flips about every axis."""

    name = "augment"

    def parameter(self) -> Parameter:
        return Parameter(False, tuple(_FLIPS), closed=True)

    def objections(self) -> list[Objection]:
        probe = self.network.probe
        shape: tuple[int, ...] = getattr(probe.example.inputs, "shape", ())
        is_image = len(shape) == 4 and shape[1] == probe.trace.image_channels and min(shape[2:]) >= 8
        return [
            self.network.own_step,
            (not is_image, "the inputs are not images of shape (rows, channels, height, width)"),
            (len(probe.loss.target.shape) > 1, "the target would have to move with the image"),
        ]

    def on_batch(self, rows: Examples, noise: Noise) -> Examples:
        return rows._replace(inputs=flip_and_crop(rows.inputs, self.value, noise))

    def setup_code(self) -> str:
        height, width = self.network.probe.example.inputs.shape[2:]
        count = {"crop": 0, True: 1, "flips": 3 if height == width else 2}[self.value]
        flips = ("flip(2)", "flip(1)", "transpose(1, 2)")[:count]
        lines = (f"    image = image.{flip} if torch.rand(1) < 0.5 else image\n" for flip in flips)
        return _CODE.format(pad=_padding(height, width), flips="".join(lines))

    def code(self) -> str:
        return "x = torch.stack([augment(image) for image in x])"

    def advice(self) -> str:
        return f"RandomCrop with reflected padding{_FLIPS[self.value]}"


def _padding(height: int, width: int) -> int:
    return max(1, min(height, width) // 16)


def flip_and_crop(images: Tensor, kind: Any, noise: Noise) -> Tensor:
    rows, _, height, width = images.shape
    pad = _padding(height, width)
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
