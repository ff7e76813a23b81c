"""The rate of one kind of dropout. `DropoutPlan` knows where that kind acts, and applies it inside the model."""

from collections.abc import Iterable
from dataclasses import dataclass

from autoreg.data.inputs import each
from autoreg.learners.parameters import Objection, Parameter
from autoreg.learners.torch.inspect.call_spec import is_float
from autoreg.learners.torch.regularizers.base import SHARE, Examples, Regularizer
from autoreg.learners.torch.regularizers.dropout import dropout_values
from autoreg.learners.torch.regularizers.noise import Noise


@dataclass(frozen=True, kw_only=True)
class DropoutRate(Regularizer):
    kind: str

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"dropout_{self.kind}"

    @property
    def acts(self) -> bool:
        return bool(self.value != self._own)

    def parameter(self) -> Parameter:
        return Parameter(self._own, dropout_values(self.kind), bounds=SHARE)

    def objections(self) -> list[Objection]:
        own_step, reason = self.network.own_step
        missing = {
            "input": reason if own_step else "the inputs are not floating-point",
            "residual": "the model has no skip connection",
        }.get(self.kind, f"the model has no hidden {self.kind} layer")
        argument = next((name for name in self.network.builder_arguments if "drop" in name), None)
        has_layers = any(site.kind == self.kind for site in self.network.plan.sites)
        return [(self._own is None, missing), (bool(argument) and has_layers, f"the builder's {argument} sets it")]

    def on_batch(self, rows: Examples, noise: Noise) -> Examples:
        if not self._on_batch:
            return rows
        dropped = each(lambda x: x * noise.mask(self.value, x.shape, x) if is_float(x) else x, rows.inputs)
        return rows._replace(inputs=dropped)

    def code(self) -> str:
        inputs = self.network.float_inputs() if self._on_batch else {}
        return "\n".join(f"{x} = F.dropout({x}, {self.value!r})" for x in inputs)

    def advice(self) -> str:
        return self.network.plan.advice(self.kind, self.value)

    @property
    def _own(self) -> float | None:
        return self.network.plan.own_rates().get(self.kind)

    @property
    def _on_batch(self) -> bool:
        return self.kind == "input" and self.network.plan.on_batch and bool(self.value)


def dropout_rates(regularizers: Iterable[Regularizer]) -> dict[str, float]:
    """By kind, the rates that take the place of the model's own."""
    return {each.kind: each.value for each in regularizers if isinstance(each, DropoutRate)}
