"""What diagnosis may ask about an estimator: whether scale matters to it, and how to regularise it more or less."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from autoreg.core.options import Options
from autoreg.data.inputs import Rows, is_frame, take
from autoreg.learners.inspector import Inspector, ModelInfo, Repair, Variant
from autoreg.learners.sklearn.spaces import is_made_of_trees
from autoreg.learners.sklearn.structure import innermost, take_apart

if TYPE_CHECKING:
    from autoreg.learners.sklearn.learner import SklearnLearner

_Change = Callable[[Any], Any]
_CONTROLS: dict[str, tuple[_Change, _Change]] = {
    "C": (lambda own: min(own / 10, 1.0), lambda own: max(own * 30, 1.0)),
    "alpha": (lambda own: max(own * 30, 1.0), lambda own: min(own / 30, 0.01)),
    "gamma": (lambda own: own / 30, lambda own: own * 30),
    "n_neighbors": (lambda own: max(3 * own, 15), lambda own: min(max(1, own // 3), 15)),
    "max_depth": (lambda own: min(max(1, own // 2), 5), lambda own: max(2 * own, 6)),
    "min_samples_leaf": (lambda own: max(3 * own, 10), lambda own: min(max(1, own // 4), 10)),
    "min_child_samples": (lambda own: max(3 * own, 10), lambda own: min(max(1, own // 4), 10)),
}
"""For each parameter, a value that regularises more than the user's, and one that regularises less."""
_UNLIMITED_DEPTH = 12


class SklearnInspector(Inspector):
    def __init__(self, learner: "SklearnLearner", options: Options) -> None:
        self.learner, self.training = learner, options.training
        self.prefix, self.core = innermost(learner.estimator)

    def model_info(self) -> ModelInfo:
        stronger, weaker, has_trees = {}, {}, is_made_of_trees(self.core)
        for name, (more, less) in _CONTROLS.items():
            if (path := self.prefix + name) not in self.learner.own or (has_trees and name in ("alpha", "gamma")):
                continue  # for trees, these names mean something else
            own = self.learner.own[path]
            if name == "max_depth" and own in (None, -1):
                stronger[path] = more(_UNLIMITED_DEPTH)
            elif isinstance(own, int | float) and own > 0 and not (has_trees and isinstance(own, float)):
                stronger[path], weaker[path] = more(own), less(own)
        return ModelInfo(stronger=stronger, weaker=weaker)

    def inputs(self, rows: Rows) -> np.ndarray | None:
        inputs = take(self.learner.examples.inputs, rows)
        if is_frame(inputs) and all(dtype.kind in "biuf" for dtype in inputs.dtypes):
            return inputs.to_numpy(float, na_value=np.nan)
        return inputs if isinstance(inputs, np.ndarray) and inputs.dtype.kind in "biuf" else None

    @property
    def minds_scale(self) -> bool:
        """A pipeline's own steps may scale the inputs, or need them as they are."""
        return take_apart(self.learner.estimator)[0] is None and not is_made_of_trees(self.core)

    def variant(self, repair: Repair) -> Variant | None:
        if repair != "standardise_inputs":
            return None
        return Variant(make_pipeline(StandardScaler(), clone(self.learner.estimator)), self.training, "auto")
