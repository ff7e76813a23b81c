"""All that a call of `tune` found. `Result` adds the methods that report, plot and save it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import optuna

from autoreg.core.estimate import Estimate
from autoreg.core.finding import Finding
from autoreg.finalize.incumbent import Comparison, Provenance
from autoreg.finalize.predictor import Predictor
from autoreg.finalize.record import Record
from autoreg.finalize.scoring import Scores, Tested
from autoreg.training.context import Context


@dataclass(eq=False, repr=False)
class Tuned:
    predictor: Predictor
    before_refit: Predictor
    """The model that was scored."""
    scores: Scores
    record: Record
    tested: Tested
    findings: list[Finding]
    """Most important first."""
    study: optuna.Study
    seconds: float
    provenance: Provenance
    comparison: Comparison | None
    """With the incumbent, if there was one."""
    context: Context | None = None
    """The model and data as they were prepared. A loaded or unpickled result has none."""
    importances: dict[Any, Estimate] | None = None
    """The answer of `column_importances`. `report` and `save` measure it too, where that is quick."""

    @property
    def model(self) -> Any:
        """Trained, in eval mode, and plain PyTorch or scikit-learn."""
        return self.predictor.fitted.model

    @property
    def preprocessor(self) -> Any:
        """The stock scikit-learn transformer that turns a table into the model's inputs, or None."""
        return self.predictor.preprocessor

    @property
    def classes(self) -> np.ndarray | None:
        """Your labels, in the order of `predict_proba`'s columns."""
        return self.predictor.target.predicted.classes

    @property
    def threshold(self) -> float | None:
        """The probability from which `predict` gives the positive class, if one was tuned."""
        return self.predictor.threshold

    @property
    def score(self) -> Estimate:
        """On test rows that played no part in tuning, before the refit."""
        return self.scores.score

    @property
    def baseline(self) -> Estimate:
        """The same for your model as you train it."""
        return self.scores.baseline

    @property
    def gain(self) -> Estimate:
        """Paired by row. Positive is better."""
        return self.scores.gain

    @property
    def best_params(self) -> dict[str, Any]:
        return dict(self.record.best_params)

    @property
    def improved(self) -> bool | None:
        """Whether it is clearly better than the `incumbent`; `comparison.reason` says why. None without one."""
        return None if self.comparison is None else self.comparison.improved

    def predict(self, x: Any) -> np.ndarray:
        """Your labels, or values in the target's units, for raw inputs."""
        return self.predictor.predict(x)

    def predict_proba(self, x: Any) -> np.ndarray:
        return self.predictor.predict_proba(x)
