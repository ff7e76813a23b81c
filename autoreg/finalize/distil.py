"""Teach a model what a blend of several says (Buciluă, Caruana and Niculescu-Mizil, 2006; Hinton et al., 2015).

On the training rows the teachers all agree with the labels, so the blend is asked about new rows near them.
"""

import math
import time
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from autoreg.core.target import Target
from autoreg.data.folds import Fold
from autoreg.data.inputs import Rows, thinned
from autoreg.finalize.refit import is_sound, note_failures
from autoreg.finalize.trees import Trees
from autoreg.learners.protocol import Distiller
from autoreg.learners.runs import DistillationSet, Run
from autoreg.search.loop import Search
from autoreg.training.requests import TrainRequest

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


def distil(search: Search, teachers: list[Run], count: int, trees: Trees | None) -> list[Run]:
    """The first `count` teachers, each after the distillation if that brought it nearer to the blend."""
    distiller, students = search.learner.extensions.distiller, teachers[:count]
    if distiller is None or (len(teachers) == count and trees is None):
        return students
    try:
        return _distilled(search, Blend(distiller, teachers, trees), students)
    except Exception as error:  # such as a lack of memory, or a model that takes only real rows
        note_failures(search, "Distillation", [error])
        return students


def _distilled(search: Search, blend: Blend, students: list[Run]) -> list[Run]:
    context, problem, start = search.context, search.context.problem, time.monotonic()
    rows, turns = problem.split.refit, math.ceil(len(students) / context.executor.n_workers)
    # A search that `n_trials` ended early must not be followed by a distillation that runs the whole timeout.
    so_far = start - context.started + search.resumption.seconds_before
    deadline = min(search.deadline, start + so_far) if search.budget.timed else math.inf
    size = search.resumption.settle("rows to distil", _set_size(search, blend, deadline - start, turns))
    if not size:
        return students
    rng, for_trees = np.random.default_rng(context.options.seed), blend.trees is not None
    near, origins = rows_nearby(problem.inputs, rows, size, rng, for_trees)
    kept = frozenset(context.options.space.keys() - search.study.space.axes.keys())
    share = blend.trees.share if blend.trees else 0.0
    distillation_set = DistillationSet(
        near, blend.outputs(near), problem.weights(origins), len(blend.networks), share, kept
    )

    # A model too simple to follow the blend everywhere may trade the real rows for the new ones, so both are checked.
    checked = problem.inputs[thinned(rows, _CHECKED_ROWS)]
    checked = np.r_[checked, rows_nearby(problem.inputs, rows, len(checked), rng, for_trees)[0]]
    checking = (time.monotonic() - start) * len(checked) / size * (1 + 2 * len(students) / len(blend.networks))
    distilled = _train_students(search, blend.distiller, students, distillation_set, deadline - checking)
    wanted = blend.outputs(checked)

    def distance(run: Run) -> float:
        return _distance(blend.distiller.outputs(run, checked), wanted, problem.target)

    return [min(run, after, key=distance) if after else run for run, after in zip(students, distilled, strict=True)]


def _train_students(
    search: Search, distiller: Distiller, students: list[Run], distillation_set: DistillationSet, end: float
) -> list[Run | None]:
    """Students train in turns, one on each core. The rate falls by the clock, so each turn has a deadline."""
    context, n_workers = search.context, search.context.executor.n_workers
    sound = np.flatnonzero(np.isfinite(distillation_set.outputs.reshape(len(distillation_set.outputs), -1)).all(1))
    passes = _MOST_PASSES if search.budget.timed and context.problem.is_matrix else _USUAL_PASSES
    turns, requests = [students[start : start + n_workers] for start in range(0, len(students), n_workers)], []
    while turns:
        deadline = (now := time.monotonic()) + (end - now) / len(turns)
        runs = [distiller.student(run, distillation_set, Fold(sound, sound[:0]), passes) for run in turns.pop(0)]
        requests += (new := [TrainRequest(run, passes, deadline=deadline) for run in runs])
        context.train([*new, *([] if turns else search.last_baseline_requests())])
    note_failures(search, "Distillation", [request.run.error for request in requests])
    for request in requests:  # the result tells of the distillation, but need not hold its rows
        emptied = replace(distillation_set, inputs=np.zeros(0), outputs=np.zeros(0), weight=None)
        request.run.spec = replace(request.run.spec, distillation_set=emptied)
    return [request.run if is_sound(request) else None for request in requests]


def _distance(outputs: np.ndarray, wanted: np.ndarray, target: Target) -> float:
    """The loss that training minimises, were `wanted` the truth."""
    if not target.is_classification:
        return float(np.mean((outputs - wanted) ** 2 / (wanted.var(0) + 1e-30)))
    if target.kind == "multilabel":
        outputs, wanted = np.r_[outputs, 1 - outputs], np.r_[wanted, 1 - wanted]
    return -float(np.mean(wanted * np.log(np.maximum(outputs, 1e-30))))


def _set_size(search: Search, blend: Blend, seconds: float, turns: int) -> int:
    """How many new rows to make: none if too few to cover the real ones."""
    problem = search.context.problem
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
