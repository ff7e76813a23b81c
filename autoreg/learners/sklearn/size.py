"""How large a fitted estimator is."""

from typing import Any

import cloudpickle
import numpy as np

from autoreg.learners.protocol import Size
from autoreg.learners.runs import Run
from autoreg.learners.sklearn.structure import kind_of, take_apart

_LINEAR = ("LinearModel", "LinearClassifierMixin", "BaseSGD")


def size_for(estimator: Any, *, swapped: bool) -> Size:
    """A linear model stores its zeros too, so its bytes never change. `swapped` trials may be of other kinds."""
    is_linear = not swapped and kind_of(take_apart(estimator)[1], _LINEAR)
    return Size("nonzero coefficients", _nonzero_coefficients) if is_linear else Size("pickled bytes", _pickled_bytes)


def _nonzero_coefficients(run: Run) -> int:
    return int(np.count_nonzero(run.state.best.last.coef_))


def _pickled_bytes(run: Run) -> int:
    return len(cloudpickle.dumps((run.state.best.head, run.state.best.last)))
