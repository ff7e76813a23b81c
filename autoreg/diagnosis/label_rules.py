"""Wrong labels, as against classes that overlap.

Where classes only overlap, mistakes fade as a model grows sure, and go to the class next door. Wrong labels leave a
floor under the mistakes, and go anywhere.
"""

import numpy as np
from scipy.special import expit, ndtri

from autoreg.core.finding import listed
from autoreg.data.problem import Problem
from autoreg.diagnosis.data_rules import MOST_ROWS_LISTED, Predictions, as_given
from autoreg.diagnosis.fit_rules import Fit
from autoreg.diagnosis.hypothesis import Hypothesis, Remedy

_FEWEST_ROWS, _BINS = 120, 40
_FLOORS = np.arange(0, 0.34, 0.03)


def label_ranks(y: np.ndarray, outputs: np.ndarray) -> list[np.ndarray]:
    """How many classes the model prefers to each row's label, for each third of the rows, the surest first."""
    order = np.argsort(-outputs.max(1), kind="stable")
    return np.array_split((outputs > outputs[np.arange(len(y)), y, None]).sum(1)[order], 3)


def label_noise(
    problem: Problem, predictions: Predictions, with_forest: Predictions | None = None, fit: Fit | None = None
) -> Hypothesis | None:
    """Between two classes, wrong labels can stop a network before it has learned much, so a forest has a say too."""
    y = problem.y[predictions.rows]
    if share := _floor_of_mistakes(y, predictions.outputs):
        return _wrong_labels(problem, predictions, share, "the model", fit)
    if with_forest and (share := _flipped_share(problem.y[with_forest.rows], with_forest.outputs[:, 1])):
        # No model can get under the floor that wrong labels leave, so one that does shows the forest to be at fault.
        surest = label_ranks(y, predictions.outputs)[0] > 0
        if surest.mean() > share - 3 * np.sqrt(share * (1 - share) / len(surest)) - 0.03:
            return _wrong_labels(problem, with_forest, share, "the model and a forest", fit)
    return None


def _floor_of_mistakes(y: np.ndarray, outputs: np.ndarray) -> float | None:
    """The share of mistakes in the surest third of the rows, if overlap cannot explain it."""
    if len(y) < _FEWEST_ROWS or np.median(outputs.max(1)) > 0.999:  # sure of everything, it has no surest rows
        return None
    ranks = label_ranks(y, outputs)
    floor, middle, last = (float((part > 0).mean()) for part in ranks)
    error = np.sqrt(floor * (1 - floor) / (len(y) // 3))
    if floor - 2 * error < 0.04 or (outputs.argmax(1) != y).mean() > 0.8 * (1 - np.bincount(y).max() / len(y)):
        return None
    # Between overlapping classes, the second third is about two fifths of the way from the first to a coin's toss.
    level = middle - floor + 2.5 * error < 0.4 * (max(0.5, last) - floor)
    others = outputs.shape[1] - 1
    scattered = others >= 3 and (ranks[0] > 1).mean() > 0.8 * floor * (others - 1) / others
    return floor if level or scattered else None


def _flipped_share(y: np.ndarray, scores: np.ndarray) -> float | None:
    """The likeliest share of flipped labels, if it explains two classes clearly better than overlap does.

    Under overlap, the chance of a 1 is a logistic curve in a normal score. Flips hold both its ends off 0 and 1.
    """
    if len(y) < _FEWEST_ROWS:
        return None
    bins = np.array_split(y[np.argsort(scores, kind="stable")], _BINS)
    ones, sizes = np.array([(each.sum(), len(each)) for each in bins]).T
    normal_scores = ndtri((np.arange(_BINS) + 0.5) / _BINS)
    floor, slope, centre, score = np.ix_(_FLOORS, np.geomspace(0.2, 8, 22), np.linspace(-1.5, 1.5, 31), normal_scores)
    chance = (floor + (1 - 2 * floor) * expit(slope * (score - centre))).clip(1e-9, 1 - 1e-9)
    log_likelihoods = (ones * np.log(chance) + (sizes - ones) * np.log1p(-chance)).sum(-1).max((1, 2))
    share = float(_FLOORS[log_likelihoods.argmax()])
    # Real tables have a few wrong labels, and inputs that say little look like very many.
    is_clear = log_likelihoods.max() - log_likelihoods[_FLOORS < 0.04].max() > 2
    return share if is_clear and 0.08 < share < 0.29 else None


def _wrong_labels(problem: Problem, predictions: Predictions, share: float, judge: str, fit: Fit | None) -> Hypothesis:
    assert problem.target.classes is not None
    y, outputs, rows = problem.y[predictions.rows], predictions.outputs, as_given(problem, predictions.rows)
    doubt = outputs.max(1) - outputs[np.arange(len(y)), y]
    suspects = np.argsort(-doubt, kind="stable")[: min(round(share * len(y)), MOST_ROWS_LISTED)]
    first, names = suspects[0], problem.target.classes.tolist()
    evidence = (
        f"About {share:.0%} of the labels look wrong: so many disagree with {judge} even on the clearest rows. "
        f"The likeliest are rows {listed(rows[suspects].tolist(), 8)}. Row {rows[first]} is labelled "
        f"{names[y[first]]!r} but looks like {names[outputs[first].argmax()]!r}."
    )
    remedies = [
        Remedy("Check the labels of the rows in finding.rows, from the first."),
        Remedy("Until then, stop early and use label smoothing."),
    ]
    cause = "needs_more_data" if fit and fit.has_few_rows else None  # such a model is often sure and wrong
    return Hypothesis(evidence, remedies, "warning", rows=rows[suspects].tolist(), symptom_of=cause)
