"""What the threshold does on the test rows, beside the best decision that ignores the inputs."""

import math
from dataclasses import dataclass

import numpy as np

from autoreg.core.estimate import UNKNOWN, Estimate
from autoreg.core.intervals import Scored, blocks_of
from autoreg.core.metrics import Metric
from autoreg.core.target import Target
from autoreg.core.thresholds import Requirements
from autoreg.training.context import Context

_EVERY_ROW, _NO_ROW = 0.0, math.inf
"""As thresholds."""
_BEYOND_CHANCE = 2.58
"""In standard errors, for the correlation of the flags with the truth."""


@dataclass(frozen=True)
class Decision:
    positive: str
    """The class that is flagged."""
    threshold: float | None
    """None where the likeliest class is predicted."""
    precision: Estimate
    recall: Estimate
    flagged: float
    """The share of the rows."""
    constant_flags_all: bool
    """Whether the better constant decision is to flag every row, and not none."""
    positives: float
    """Their share of the rows, which is the precision of flagging every row."""
    shortfall: str | None
    """Why no goal counts as met: it misses a floor, or does no better than the constant decision."""


def best_constant(context: Context) -> Scored | None:
    """The test score of the best decision that ignores the inputs. None under a metric such as recall alone."""
    metric, rows = context.metric, context.problem.split.test
    if metric.ignored_mistake and not (metric.required and metric.aim.name == metric.name):
        return None
    return context.scored(rows, context.guess(rows), threshold=_constant(context) if metric.has_threshold else None)


def measure_decision(context: Context, outputs: np.ndarray, threshold: float | None) -> Decision | None:
    """For `outputs` on the test rows. None unless the call is about deciding for one class."""
    metric, problem, rows = context.metric, context.problem, context.problem.split.test
    target, aim = metric.target, metric.aim
    if not metric.has_threshold or target.positive is None or target.classes is None:
        return None
    truth, weight = problem.y[rows] == target.positive, problem.weights(rows)
    flags = target.decide(target.predictions_in(outputs) if metric.nested else outputs, threshold) == target.positive
    precision, recall = _share(context, truth, among=flags), _share(context, flags, among=truth)
    constant = _constant(context)

    def loss(outputs: np.ndarray, threshold: float | None) -> float:
        return aim.sign * context.evaluator.score(aim, rows, outputs, threshold)

    shortfall = None
    is_one_sided = metric.ignored_mistake and not metric.required
    beats_constant = is_one_sided or loss(outputs, threshold) < loss(context.guess(rows), constant)
    if misses := (metric.required or Requirements()).misses(precision.value, recall.value):
        shortfall = f"on the test rows it misses {' and '.join(misses)}"
    elif not (beats_constant and _beyond_chance(truth, flags)):
        shortfall = f"it does not clearly beat flagging {'every' if constant == _EVERY_ROW else 'no'} row"
    return Decision(
        positive=str(target.classes[target.positive]),
        threshold=threshold,
        precision=precision,
        recall=recall,
        flagged=float(np.average(flags, weights=weight)),
        constant_flags_all=constant == _EVERY_ROW,
        positives=float(np.average(truth, weights=weight)),
        shortfall=shortfall,
    )


def _constant(context: Context) -> float:
    """The threshold of the better constant decision: one that meets the floors if either does."""
    metric, rows = context.metric, context.problem.split.test
    aim, required = metric.aim, metric.required or Requirements()
    positives = float(
        np.average(context.problem.y[rows] == metric.target.positive, weights=context.problem.weights(rows))
    )
    if required.min_precision or required.min_recall:
        return _NO_ROW if required.misses(positives, 1.0) else _EVERY_ROW
    every, none = (context.evaluator.score(aim, rows, context.guess(rows), each) for each in (_EVERY_ROW, _NO_ROW))
    return _EVERY_ROW if aim.sign * every < aim.sign * none else _NO_ROW


def _share(context: Context, holds: np.ndarray, *, among: np.ndarray) -> Estimate:
    """How often something `holds`, `among` some of the test rows. As an accuracy, it gets a share's interval."""
    problem, split = context.problem, context.problem.split
    rows = split.test[among]
    if not len(rows):
        return UNKNOWN
    accuracy = Metric("accuracy", True, Target("classes", np.arange(2)), on_labels=True)
    blocks = blocks_of(split.units[rows], in_order=split.in_order)
    return Scored.of(
        accuracy, holds[among], np.tile([0.0, 1.0], (len(rows), 1)), blocks, problem.weights(rows)
    ).estimate()


def _beyond_chance(truth: np.ndarray, flags: np.ndarray) -> bool:
    spread = truth.std() * flags.std()
    return bool(
        (np.mean(truth & flags) - truth.mean() * flags.mean()) * math.sqrt(len(truth)) > _BEYOND_CHANCE * spread > 0
    )
