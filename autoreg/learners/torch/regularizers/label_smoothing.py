"""Label smoothing: a share of each target is spread evenly over the classes (Szegedy et al., 2016)."""

from typing import Any

from torch import Tensor

from autoreg.learners.parameters import Objection, Parameter
from autoreg.learners.torch.regularizers.base import SHARE, Regularizer


class LabelSmoothing(Regularizer):
    name, soft_targets = "label_smoothing", True

    def parameter(self) -> Parameter:
        return Parameter(0.0, (0.0, 0.005, 0.02, 0.05, 0.1), bounds=SHARE)

    def objections(self) -> list[Objection]:
        is_class = self.network.probe.loss.target.is_classification
        return [(not is_class, "the target is not a class"), self.network.own_loss]

    def on_targets(self, y: Tensor) -> Tensor:
        return y if self.loss_options else y * (1 - self.value) + self.value * (1 / self._n_classes)

    @property
    def loss_options(self) -> dict[str, Any]:
        """Probabilities for every token would take too much memory, so there the loss does the smoothing."""
        return {"label_smoothing": self.value} if self.network.probe.loss.target.kind == "tokens" else {}

    def code(self) -> str:
        return "" if self.loss_options else f"y = y * (1 - {self.value!r}) + {self.value!r} / {self._n_classes}"

    def advice(self) -> str:
        return f"cross_entropy(..., label_smoothing={self.value:g})"

    @property
    def _n_classes(self) -> int:
        loss = self.network.probe.loss
        return max(2, loss.n_logits) if loss.target.kind == "classes" else 2
