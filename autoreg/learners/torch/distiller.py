"""How a network answers for rows that are not in the data, and how it learns from such answers."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from autoreg.data.folds import Fold
from autoreg.learners.calibration import with_temperature
from autoreg.learners.parameters import Params
from autoreg.learners.runs import DistillationSet, Run, RunSpec
from autoreg.learners.torch.regularizers.dropout import KINDS
from autoreg.learners.torch.train.export import rescale

if TYPE_CHECKING:
    from autoreg.learners.torch.learner import TorchLearner

KEPT_IF_FIXED = {"lr", "weight_decay", "l1", "batch_size", "clip_norm"}
_GENTLE_RATE = 0.3
"""Of the student's own learning rate."""
_BRISK_RATE = 1.5
"""Of the central rate for a model of its size."""
_BRISK_DECAY, _BRISK_L1 = 0.03, 1e-5
_BRISK_BATCH, _STEPS_IN_A_PASS = 512, 40
_AMPLE_ROWS = 40_000
"""A shorter distillation has no time to recover from a high rate."""


@dataclass(frozen=True)
class TorchDistiller:
    learner: "TorchLearner"

    def outputs(self, run: Run, inputs: np.ndarray) -> np.ndarray:
        task = self.learner.task.on(inputs, np.zeros(0), None)
        outputs = self.learner.engines.at_best(run).outputs(task, np.arange(len(inputs)))
        return with_temperature(outputs, run.best_inverse_temperature)

    def student(self, run: Run, distillation_set: DistillationSet, fold: Fold, passes: int) -> Run:
        engine = self.learner.engines.at_best(run)
        rescale(engine.model, engine.trace, [0.0], [run.best_inverse_temperature])
        engine.weights.pull()
        anneal = (0.3 * passes * self.learner.is_dense, passes)
        state = engine.weights.new_state()
        spec = RunSpec(params=run.spec.params, fold=fold, repeat=run.spec.repeat, anneal=anneal, carries_on=True)
        return Run(replace(spec, distillation_set=distillation_set), state)


def distillation_values(own: Params, rows: int, central_lr: float, *, brisk: bool) -> dict[str, Any]:
    """The teachers' answers hold no noise to regularise against. A dense network has much to gain, and may move far."""
    gentle = {"lr": _GENTLE_RATE * max(own["lr"], central_lr / 2), "weight_decay": 0, "batch_size": own["batch_size"]}
    gentle |= {f"dropout_{kind}": 0.0 for kind in KINDS}
    if not brisk:
        return gentle
    batch_size = max(own["batch_size"], min(_BRISK_BATCH, rows // _STEPS_IN_A_PASS))
    lr = _BRISK_RATE * central_lr * min(1, max(0.4, rows / _AMPLE_ROWS))
    return gentle | {"lr": lr, "batch_size": batch_size, "weight_decay": _BRISK_DECAY, "l1": _BRISK_L1}
