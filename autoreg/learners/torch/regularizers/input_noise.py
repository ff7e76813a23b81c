"""Gaussian noise on the inputs, in units of their standard deviation (Bishop, 1995)."""

from torch import Tensor

from autoreg.data.inputs import each
from autoreg.learners.parameters import Objection, Parameter
from autoreg.learners.torch.regularizers.base import POSITIVE, Examples, Regularizer
from autoreg.learners.torch.regularizers.noise import Noise


class InputNoise(Regularizer):
    name = "input_noise"

    def parameter(self) -> Parameter:
        return Parameter(0.0, (0.0, 0.02, 0.05, 0.1, 0.2, 0.3), searched=self.network.from_scratch, bounds=POSITIVE)

    def objections(self) -> list[Objection]:
        return [self.network.own_step, (not self.network.probe.float_inputs, "the inputs are not floating-point")]

    def on_batch(self, rows: Examples, noise: Noise) -> Examples:
        def blur(x: Tensor, spread: Tensor | None) -> Tensor:
            return x if spread is None else x.addcmul(noise.normal(x), spread.to(x), value=self.value)

        return rows._replace(inputs=each(blur, rows.inputs, self.network.probe.spread))

    def code(self) -> str:
        return "\n".join(
            f"{x} = {x} + {self.value!r} * {x}.std({'0, correction=0' * (example.ndim == 2)}) * torch.randn_like({x})"
            for x, example in self.network.float_inputs().items()
        )

    def advice(self) -> str:
        return f"x += {self.value:g} * x.std(0) * randn_like(x)"
