"""What a yes-or-no decision must meet, and the few thresholds among which the best one lies."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from autoreg.core.errors import InputError

_OUTCOMES = {"tn": "true_negative", "fp": "false_positive", "fn": "false_negative", "tp": "true_positive"}
_MARGIN = 1.0
"""In standard errors. A threshold that only just meets a floor would miss it on new rows every other time."""


@dataclass(frozen=True)
class Requirements:
    """The options `min_precision`, `min_recall` and `costs`."""

    min_precision: float | None = None
    min_recall: float | None = None
    costs: Mapping[str, float] | None = None
    """For each of the four outcomes, by its full name."""

    @classmethod
    def of(cls, min_precision: Any, min_recall: Any, costs: Any) -> "Requirements | None":
        for name, floor in (("min_precision", min_precision), ("min_recall", min_recall)):
            if floor is not None and not (_is_number(floor) and 0 < floor <= 1):
                raise InputError(f"{name} must be a share above 0 and at most 1, such as 0.8 for 80%, got {floor!r}.")
        if min_precision is None and min_recall is None and costs is None:
            return None
        return cls(min_precision, min_recall, None if costs is None else _checked_costs(costs))

    @property
    def aim(self) -> Any:
        """The scorer, or its name, that the threshold should do best by."""
        if self.costs:
            from sklearn.metrics import make_scorer

            return make_scorer(cost_per_row, greater_is_better=False, costs=self.costs)
        return "precision" if not self.min_precision else "f1" if self.min_recall else "recall"

    def misses(self, precision: float, recall: float) -> list[str]:
        """The floors that these figures fall short of. An undefined precision meets none."""
        floors = (("precision", precision, self.min_precision), ("recall", recall, self.min_recall))
        return [f"min_{name}={floor:g}" for name, value, floor in floors if floor and not value >= floor]


def cost_per_row(
    truth: np.ndarray, said: np.ndarray, *, costs: Mapping[str, float], pos_label: int = 1, sample_weight: Any = None
) -> float:
    outcomes = 2 * (truth == pos_label) + (said == pos_label)
    return float(np.average(np.array([costs[name] for name in _OUTCOMES.values()])[outcomes], weights=sample_weight))


@dataclass(frozen=True)
class Cuts:
    """Every way to flag some rows but not all, from the fewest to the most."""

    thresholds: np.ndarray
    """Each is halfway between two rows' probabilities, so that rounding moves no row across it."""
    flagged: np.ndarray
    hits: np.ndarray
    positives: float
    """These three count rows by their weights."""

    @classmethod
    def of(cls, truth: np.ndarray, chances: np.ndarray, weight: np.ndarray | None) -> "Cuts":
        weight = np.ones(len(truth)) if weight is None else weight
        counted = np.flatnonzero(weight > 0)
        order = counted[np.argsort(-chances[counted], kind="stable")]
        chances, weight, truth = chances[order].astype(np.float64), weight[order], truth[order]
        weight = weight * weight.sum() / (weight @ weight)  # in all, as many rows as they are worth (Kish, 1965)
        last = np.flatnonzero(np.diff(chances))
        halfway = np.maximum((chances[last] + chances[last + 1]) / 2, np.nextafter(chances[last + 1], 1))
        return cls(halfway, np.cumsum(weight)[last], np.cumsum(weight * truth)[last], float(weight @ truth))

    def meeting(self, required: Requirements) -> np.ndarray:
        """The positions of those that meet the floors, with a margin if any has one. Failing that, of the nearest."""

        def shortfall(margin: float) -> np.ndarray:
            precision = _lower_bound(self.hits, self.flagged, margin)
            recall = _lower_bound(self.hits, self.positives, margin)
            return np.maximum((required.min_precision or 0) - precision, (required.min_recall or 0) - recall)

        for margin in (_MARGIN, 0):
            if len(found := np.flatnonzero(shortfall(margin) <= 1e-12)):
                return found
        return np.argmin(shortfall(2 * _MARGIN), keepdims=True)

    def best(self, allowed: np.ndarray, loss: Callable[[float], float]) -> float:
        """The threshold of least `loss`, among the positions `allowed`.

        Costs, accuracy, F1 and their like are best at a corner of the ROC curve's convex hull (Provost and Fawcett,
        2001), and have one optimum along it. So a few calls of any scorer find what trying every cut would.
        """
        from scipy.optimize import isotonic_regression

        if len(allowed) > 2:
            widths = np.maximum(np.diff(self.flagged[allowed]), 1e-12)
            slopes = np.diff(self.hits[allowed]) / widths
            allowed = allowed[isotonic_regression(slopes, weights=widths, increasing=False).blocks]
        corners, step = self.thresholds[allowed].tolist(), math.isqrt(len(allowed))
        rough = min(range(0, len(corners), step), key=lambda position: loss(corners[position]))
        return float(min(corners[max(0, rough - step + 1) : rough + step], key=loss))


def _lower_bound(hits: np.ndarray, rows: np.ndarray | float, z: float) -> np.ndarray:
    """Wilson's, for the share `hits / rows`."""
    spread = np.sqrt(np.maximum(hits * (rows - hits) / rows, 0) + z**2 / 4)
    return (hits + z**2 / 2 - z * spread) / (rows + z**2)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _checked_costs(given: Any) -> dict[str, float]:
    named = {_OUTCOMES.get(name, name): cost for name, cost in given.items()} if isinstance(given, Mapping) else {}
    if not named or not named.keys() <= set(_OUTCOMES.values()) or not all(map(_is_number, named.values())):
        raise InputError(
            f'costs must be like {{"false_positive": 1, "false_negative": 5}}, got {given!r}. '
            "It may also name true_positive and true_negative, with a gain as a negative cost."
        )
    costs = {name: float(named.get(name, 0)) for name in _OUTCOMES.values()}
    for wrong, right in (("false_positive", "true_negative"), ("false_negative", "true_positive")):
        if costs[wrong] <= costs[right]:
            raise InputError(
                f"In costs, a {wrong} costs no more than a {right}, so one answer for every row would be best. "
                f"Give {wrong} a higher cost."
            )
    return costs
