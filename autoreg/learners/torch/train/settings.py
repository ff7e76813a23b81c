"""How one run trains."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from autoreg.learners.torch.regularizers.base import Regularizer
from autoreg.learners.torch.regularizers.dropout_rate import dropout_rates

AVERAGE_POWER, SCHEDULED_AVERAGE_POWER = 8, 29
"""At 8, step t enters the running average with weight 9 / (t + 8), so it spans about the last ninth of training. A
schedule's falling rate has already removed the noise by its end, and there a long average would only lag behind."""


@dataclass(frozen=True, kw_only=True)
class StepSettings:
    lr: float = 0.0
    weight_decay: float = 0.0
    batch_size: int
    accumulation_steps: int = 1
    average_power: int = AVERAGE_POWER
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
