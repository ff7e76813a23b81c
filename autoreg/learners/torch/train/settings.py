"""How one run trains."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from autoreg.learners.torch.regularizers.base import Regularizer
from autoreg.learners.torch.regularizers.dropout_rate import dropout_rates


@dataclass(frozen=True, kw_only=True)
class StepSettings:
    lr: float = 0.0
    weight_decay: float = 0.0
    batch_size: int
    accumulation_steps: int = 1
    regularizers: tuple[Regularizer, ...] = ()
    """In the order in which they act."""
    precision: Callable[[], AbstractContextManager[Any]] = nullcontext
    scales_loss: bool = False
    """Whether the precision is float16, in which small gradients would vanish."""

    @property
    def dropout(self) -> dict[str, float]:
        return dropout_rates(self.regularizers)

    def with_effect(self, effect: str) -> list[Regularizer]:
        return [each for each in self.regularizers if each.has(effect)]
