"""What a regulariser is: a range, a condition, an effect, and the code that has that effect in a plain loop."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from autoreg.core.options import Training
from autoreg.learners.parameters import Objection, Parameter
from autoreg.learners.torch.inspect.call_spec import is_float, unlabelled
from autoreg.learners.torch.inspect.probe import Probe
from autoreg.learners.torch.regularizers.dropout import DropoutPlan
from autoreg.learners.torch.regularizers.noise import Noise

SHARE, POSITIVE = (0.0, 0.99), (0.0, math.inf)


@dataclass(frozen=True)
class Network:
    """What a regulariser may know about the model and its training."""

    probe: Probe
    training: Training
    plan: DropoutPlan
    builder_arguments: tuple[str, ...] = ()
    """Those that `space` names."""
    weighted: bool = False
    """Whether the rows have weights."""

    @property
    def from_scratch(self) -> bool:
        return not (self.probe.suggests_training and self.probe.pretrained)

    @property
    def own_step(self) -> Objection:
        return self.training.step is not None, "your step makes the inputs"

    @property
    def own_loss(self) -> Objection:
        return self.probe.loss.own is not None, "your own loss takes no soft targets"

    def float_inputs(self) -> dict[str, Tensor]:
        """An example of each floating-point input, by its name in the recipe: `x`, `x[0]` or `x['image']`."""

        def named(name: str, part: Any) -> dict[str, Tensor]:
            if not isinstance(part, Mapping | tuple):
                return {name: part} if is_float(part) else {}
            items = part.items() if isinstance(part, Mapping) else enumerate(part)
            return {path: leaf for key, each in items for path, leaf in named(f"{name}[{key!r}]", each).items()}

        return named("x", unlabelled(self.probe.example.inputs))


class Examples(NamedTuple):
    """Shuffled rows. They are many batches at once, which is cheaper than one by one."""

    inputs: Any
    y: Tensor
    weight: Tensor | None


class Gradients(NamedTuple):
    tensors: list[Tensor]
    """One for each parameter, or else one vector of them all, which in a stack has a row for each run."""
    first_layers: Sequence[tuple[Tensor, Tensor]]
    """The weights that read the inputs, each with its gradient."""
    flat: bool


@dataclass(frozen=True)
class Regularizer(ABC):
    """One regulariser at one strength. A subclass overrides whichever of the four effects it has."""

    network: Network
    value: Any = 0.0

    name: ClassVar[str]
    """In `space` and `best_params`."""
    soft_targets: ClassVar[bool] = False
    """Whether it needs classes as probabilities."""
    neutral: ClassVar[float] = 0.0
    """The value that `on_gradients` gets for a member of a stack that does not use it."""

    @abstractmethod
    def parameter(self) -> Parameter:
        """Its range."""

    def objections(self) -> list[Objection]:
        """Its condition: it is left out if one of these holds, and the result gives the reason."""
        return []

    @abstractmethod
    def code(self) -> str:
        """Its effect in `recipe()`, at the same point of the loop. It may use x, y, model, output, loss and torch."""

    def setup_code(self) -> str:
        """What `code` needs done once, before the loop."""
        return ""

    def advice(self) -> str:
        """How to make this change, in one line of the printed result."""
        return self.code()

    def on_targets(self, y: Tensor) -> Tensor:
        return y

    def on_batch(self, rows: Examples, noise: Noise) -> Examples:
        """The tensors may be the user's own, so they must not be changed in place."""
        return rows

    def penalty(self, model: nn.Module, output: Tensor) -> Tensor:
        """A term to add to the loss."""
        return torch.zeros(())

    def on_gradients(self, gradients: Gradients, value: Any) -> None:  # noqa: B027
        """Change them in place. Use this `value`, which in a stack is a column with a row for each run."""

    @property
    def acts(self) -> bool:
        return bool(self.value)

    @property
    def stacks(self) -> bool:
        """Whether a run that uses it may train in a stack. If not, the run trains alone."""
        return not self.has("penalty")

    @property
    def loss_options(self) -> dict[str, Any]:
        """Keywords for `Loss`."""
        return {}

    def has(self, effect: str) -> bool:
        return getattr(type(self), effect) is not getattr(Regularizer, effect)
