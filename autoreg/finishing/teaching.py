"""Teach a model what a blend of several says (Buciluă, Caruana and Niculescu-Mizil, 2006; Hinton et al., 2015).

On the training rows the teachers all agree with the labels, so the blend is asked about new rows near them.
"""

import math
import time
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from autoreg.cohort import Order
from autoreg.data.inputs import Rows, thinned
from autoreg.data.splits import Fold
from autoreg.data.targets import Target
from autoreg.finishing.refit import is_sound
from autoreg.finishing.trees import Trees
from autoreg.learners.protocol import Distiller, Lesson, Run
from autoreg.search.halving import Search

_FEWEST_PASSES, _USUAL_PASSES, _AMPLE_PASSES, _MOST_PASSES = 3, 6, 12, 40
"""Over the new rows. With time for more than ample passes, there are more rows instead."""
_USUAL_ROWS, _MOST_BYTES = 48_000, 128 << 20
_PER_ROW, _MOST_PER_ROW = 24, 100
_MIXED_REACH, _SWAPPED_REACH = 0.3, 0.2
_SWAPPED_SHARE = 0.75
_CHECKED_ROWS = 600


@dataclass(frozen=True)
class Blend:
    distiller: Distiller
    networks: list[Run]
    trees: Trees | None

    def outputs(self, inputs: np.ndarray) -> np.ndarray:
        outputs = reduce(np.add, (self.distiller.outputs(run, inputs) for run in self.networks)) / len(self.networks)
        return outputs + self.trees.share * (self.trees.outputs(inputs) - outputs) if self.trees else outputs


def teach(search: Search, teachers: list[Run], count: int, trees: Trees | None) -> list[Run]:
    """The first `count` teachers, each after the lesson if that brought it nearer to the blend."""
    bench, students = search.bench, teachers[:count]
    distiller, problem, hands = bench.learner.distiller, bench.problem, bench.crew.hands
    if distiller is None or (len(teachers) == count and trees is None):
        return students
    blend, rows, start = Blend(distiller, teachers, trees), problem.split.refit, time.monotonic()
    if not (size := _lesson_size(search, blend, turns := math.ceil(count / hands))):
        return students
    rng = np.random.default_rng(bench.options.seed)
    near, origins = rows_nearby(problem.inputs, rows, size, rng, bool(trees))
    try:
        outputs = blend.outputs(near)
    except (RuntimeError, ValueError, IndexError, AssertionError):  # the model rejects rows that are not real ones
        return students
    sound = np.flatnonzero(np.isfinite(outputs.reshape(size, -1)).all(1))
    lesson = Lesson(near, outputs, problem.weights(origins), len(teachers), trees.share if trees else 0.0)
    checking = (1 + 2 * count / len(teachers)) * (time.monotonic() - start) * 2 * min(_CHECKED_ROWS, len(rows)) / size
    passes, orders = _MOST_PASSES if search.budget.timed and problem.is_matrix else _USUAL_PASSES, []
    for turn in range(turns):
        now = time.monotonic()
        deadline = now + (search.deadline - checking - now) / (turns - turn)
        new = [
            Order(distiller.student(run, lesson, Fold(sound, sound[:0]), passes), passes, deadline=deadline)
            for run in students[turn * hands :][:hands]
        ]
        bench.train([*new, *(search.last_baseline_orders() if turn == turns - 1 else [])])
        orders += new
    for order in orders:
        order.run.lesson = replace(lesson, inputs=near[:0].copy(), outputs=outputs[:0].copy(), weight=None)
    real = problem.inputs[thinned(rows, _CHECKED_ROWS)]
    real = np.r_[real, rows_nearby(problem.inputs, rows, len(real), rng, bool(trees))[0]]
    wanted = blend.outputs(real)

    def distance(run: Run) -> float:
        return _distance(distiller.outputs(run, real), wanted, problem.target)

    # A model too simple to follow the blend everywhere may trade the real rows for the new ones.
    return [
        min(run, order.run, key=distance) if is_sound(order) else run
        for order, run in zip(orders, students, strict=True)
    ]


def _distance(outputs: np.ndarray, wanted: np.ndarray, target: Target) -> float:
    """The loss that training minimises, were `wanted` the truth."""
    if not target.is_classification:
        return float(np.mean((outputs - wanted) ** 2 / (wanted.var(0) + 1e-30)))
    if target.kind == "multilabel":
        outputs, wanted = np.r_[outputs, 1 - outputs], np.r_[wanted, 1 - wanted]
    return -float(np.mean(wanted * np.log(np.maximum(outputs, 1e-30))))


def _lesson_size(search: Search, blend: Blend, turns: int) -> int:
    """How many new rows to make: none if too few to cover the real ones."""
    problem, seconds = search.bench.problem, search.deadline - time.monotonic()
    rows = len(problem.split.refit)
    # Seconds to train on one row. Predicting one takes about a third of that.
    costs = [run.seconds / (run.epochs * rows) for run in blend.networks]
    asking = sum(costs) / 3 + (blend.trees.seconds_per_row if blend.trees else 0)

    def affordable(passes: int) -> float:
        return seconds / (passes * turns * costs[0] + asking)

    size = min(max(_USUAL_ROWS, 2 * rows), _PER_ROW * rows, affordable(_FEWEST_PASSES))
    if search.budget.timed:
        size = max(size, min(affordable(_AMPLE_PASSES), _MOST_PER_ROW * rows))
    size = min(size, _MOST_BYTES // problem.inputs[:1].nbytes)
    return int(size) if size >= rows else 0


def rows_nearby(
    inputs: np.ndarray, rows: Rows, size: int, rng: np.random.Generator, for_trees: bool
) -> tuple[np.ndarray, Rows]:
    """Real rows changed a little towards others, and which rows they were.

    A row either moves part of the way to another, or takes some of its values. Tokens cannot be mixed, and trees know
    nothing of the space between two categories.
    """
    origins = np.resize(rng.permutation(rows), size)
    near, others = inputs[origins], inputs[rng.choice(rows, size)]
    reach = rng.random((size, *[1] * (near.ndim - 1)), np.float32)
    swapped = size if near.dtype.kind != "f" else int(_SWAPPED_SHARE * size * for_trees)
    chance = reach[:swapped] * (_SWAPPED_REACH if for_trees else _MIXED_REACH)
    np.copyto(near[:swapped], others[:swapped], where=rng.random(near[:swapped].shape, np.float32) < chance)
    if swapped < size:
        near[swapped:] += _MIXED_REACH * reach[swapped:] * (others[swapped:] - near[swapped:])
    return near, origins
