"""Mixup: train on blends of two rows and of their targets (Zhang et al., 2018)."""

import torch
from torch import Tensor

from autoreg.data.inputs import each
from autoreg.learners.parameters import Objection, Parameter
from autoreg.learners.torch.regularizers.base import POSITIVE, Examples, Regularizer
from autoreg.learners.torch.regularizers.noise import Noise


class Mixup(Regularizer):
    name, soft_targets = "mixup", True

    def parameter(self) -> Parameter:
        return Parameter(0.0, (0.0, 0.05, 0.1, 0.2, 0.4, 1.0), searched=self.network.from_scratch, bounds=POSITIVE)

    def objections(self) -> list[Objection]:
        probe = self.network.probe
        return [
            self.network.own_step,
            self.network.own_loss,
            (not probe.all_float, "not all inputs are floating-point"),
            (not probe.loss.takes_soft_targets, "per-token targets cannot be mixed"),
        ]

    def on_batch(self, rows: Examples, noise: Noise) -> Examples:
        share = torch.from_numpy(noise.rng.beta(self.value, self.value, len(rows.y)))

        def mix(x: Tensor) -> Tensor:  # rows are shuffled, so the one before is a random partner
            return x.lerp(x.roll(1, 0), share.to(x).view(-1, *[1] * (x.ndim - 1)))

        return Examples(each(mix, rows.inputs), mix(rows.y), None if rows.weight is None else mix(rows.weight))

    def setup_code(self) -> str:
        return "def mix(x, share):\n    return x.lerp(x.roll(1, 0), share.to(x).view(-1, *[1] * (x.ndim - 1)))"

    def code(self) -> str:
        mixed = [
            f"{x} = mix({x}, share)" for x in (*self.network.float_inputs(), "y", *["weight"] * self.network.weighted)
        ]
        return "\n".join([f"share = torch.distributions.Beta({self.value!r}, {self.value!r}).sample([len(y)])", *mixed])

    def advice(self) -> str:
        return f"mix pairs of rows and targets by Beta({self.value:g}, {self.value:g})"
