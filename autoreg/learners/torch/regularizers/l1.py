"""An L1 penalty on the weights that read the inputs, which lets a network ignore columns (Tibshirani, 1996)."""

from torch import nn

from autoreg.learners.parameters import Parameter, round_values
from autoreg.learners.torch.inspect.trace import Trace
from autoreg.learners.torch.regularizers.base import POSITIVE, Gradients, Regularizer
from autoreg.learners.torch.regularizers.dropout import few


class L1(Regularizer):
    name = "l1"

    def parameter(self) -> Parameter:
        values = (0.0, 1e-5, 2e-5, 5e-5, *round_values(1e-4, 5e-3))
        return Parameter(0.0, values, log=True, searched=self.network.from_scratch, bounds=POSITIVE)

    def on_gradients(self, gradients: Gradients, value: float) -> None:
        for weight, gradient in gradients.first_layers:
            gradient.add_(weight.sgn().mul_(value))

    def code(self) -> str:
        return (
            f"for p in first_layers:\n    if p.grad is not None:\n        p.grad += {self.value!r} * p.detach().sgn()"
        )

    def advice(self) -> str:
        probe = self.network.probe
        return f"loss += {self.value:g} * weight.abs().sum() of {few(input_readers(probe.model, probe.trace))}"


def input_readers(model: nn.Module, trace: Trace) -> list[str]:
    """The first layers that learn: those that read the inputs, or a frozen encoding of them."""
    layers = {path: model.get_submodule(path) for path in trace.layers}
    learns = {path: any(p.requires_grad and p.ndim > 1 for p in each.parameters()) for path, each in layers.items()}
    depth = min((upstream.depth for path, upstream in trace.layers.items() if learns[path]), default=0)
    return [path for path, upstream in trace.layers.items() if learns[path] and upstream.depth == depth]
