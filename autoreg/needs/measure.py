"""Measure a learning curve: train on nested subsets of the rows, all at once."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import ndtri

from autoreg.core.errors import InputError
from autoreg.core.exclusive import exclusive
from autoreg.core.options import Options
from autoreg.core.randomness import derive
from autoreg.data.folds import Fold
from autoreg.data.inputs import Rows
from autoreg.data.splits import MAX_HELD_OUT
from autoreg.finalize.tuned import Tuned
from autoreg.learners.parameters import Params
from autoreg.learners.runs import Run
from autoreg.needs.answer import DataNeeds
from autoreg.needs.extrapolation import LEVEL
from autoreg.needs.subsets import nested_subsets, subset_shares
from autoreg.report.progress import open_progress
from autoreg.search import full_runs
from autoreg.search.full_runs import distinct_sample, has_model, is_finished, why_no_model
from autoreg.training.context import Context, set_up
from autoreg.training.requests import TrainRequest

REPEATS = 3
_LONG_EPOCH = 4096
"""An epoch of so many rows has steps enough for the user's patience to mean what they meant."""
_USUAL_EPOCHS = 25
_CLEAR_FALL = 0.04
_ENOUGH_TO_SCORE = 600
_SCORING_SHARE = 0.005
"""Of the timeout, for one prediction of the scored rows."""
_TRAINING_NOISE = 1.3
"""Resampling the scored rows misses the sampling error of the training rows, which the runs mostly share as well."""
_OPTIONS_OF_A_RESULT = ("timeout", "n_jobs", "seed", "progress")


@dataclass(frozen=True)
class _Point:
    """One finished run."""

    size: int
    score: float
    score_at_max_epochs: float
    train_score: float
    could_fit_more: bool
    rows: Rows
    outputs: np.ndarray
    """For `rows`, which it did not train on."""
    threshold: float | None


@exclusive()
def data_needs(model: Any, data: Any, *, goal: float | None = None, **options: Any) -> DataNeeds:
    """How many rows does this model need to reach `goal`? With no goal, what would more rows bring?

    It trains the model as `training` says on subsets of five sizes, three times each, and extrapolates.

    Args:
        model, data: As for `tune`.
        goal: The score that you want, in the units of `metric`.
        options: Of `tune`'s: `metric`, `training`, `timeout`, `weights`, `n_jobs`, `device`, `seed`, `progress`,
            and `space` to fix values.
    """
    context = set_up(model, data, replace(full_runs.options_without_search(options, "data_needs"), goal=goal))
    return _measure(context, full_runs.fixed_settings(context), plain=True, epochs=context.learner.traits.max_epochs)


@exclusive()
def needs_of_result(
    result: Tuned, known: DataNeeds | None, goal: float | None, options: Mapping[str, Any]
) -> DataNeeds:
    """The same for a result's settings. A curve that is already `known` answers any goal without training."""
    if other := options.keys() - _OPTIONS_OF_A_RESULT:
        raise InputError(
            f"result.data_needs takes {', '.join(_OPTIONS_OF_A_RESULT)}, but not {min(other)}. "
            "For anything else, call autoreg.data_needs(model, data, space=result.best_params, ...)."
        )
    given, goal = Options.of(options), result.record.goal if goal is None else goal
    if known is not None and (result.context is None or options.keys() <= {"progress"}):
        return known.for_goal(goal)
    if result.context is None:
        raise InputError(
            "A loaded result has no rows to train on, and this one holds no learning curve. Call result.data_needs() "
            "before saving, or autoreg.data_needs(model, data, goal=..., space=result.best_params)."
        )
    changed = replace(result.context.options, goal=goal, **{name: getattr(given, name) for name in options})
    context = replace(result.context, options=changed, started=time.monotonic())
    context.metric.check_goal(goal)
    # The reported patience is the shortest that lost nothing on one curve, which is too tight for other subsets.
    kept = {*changed.space, *context.learner.tunables.parameters}
    settings = {name: value for name, value in result.best_params.items() if name != "patience" or name in kept}
    plain = result.study.get_trials(deepcopy=False)[result.record.winner].user_attrs.get("baseline", False)
    epochs = max(context.learner.traits.max_epochs, len(result.record.tuned.train_loss))
    return _measure(context, settings, plain=bool(plain), epochs=epochs)


def _measure(context: Context, settings: Params, *, plain: bool, epochs: int) -> DataNeeds:
    points: list[_Point] = []
    has_epochs = context.learner.traits.has_epochs
    with context.workers(), open_progress("data_needs", shown=context.options.progress) as bar:
        requests = _requests(context, settings, plain, epochs, has_epochs)

        def collect(request: TrainRequest) -> None:
            if is_finished(request) and has_model(request.run):
                point = _score(context, request.run, epochs)
                points.extend([point] if math.isfinite(point.score + point.train_score) else [])
            bar.update(sum(not each.is_open for each in requests) / len(requests), f"{len(points)} runs")

        full_runs.train_and_collect(context, requests, collect)
    failed = [request.run for request in requests if request.run.stop and not has_model(request.run)]
    if len(failed) == len(requests):
        raise InputError(f"No subset gave a model: {why_no_model(failed[0])}. Check the model and its training.")
    points.sort(key=lambda point: (point.size, point.score))  # workers finish in any order
    return _answer(context, points, _notes(context, requests, len(points), has_epochs), has_epochs)


def _requests(context: Context, settings: Params, plain: bool, epochs: int, has_epochs: bool) -> list[TrainRequest]:
    problem, learner = context.problem, context.learner
    training_seconds = learner.traits.seconds_per_epoch * min(epochs, _USUAL_EPOCHS if has_epochs else 1)
    affordable = float(np.clip(context.seconds_left / max(3 * training_seconds, 1e-9), 1e-6, 1))
    shares, deadline = subset_shares(problem, affordable), full_runs.share_of_time(context, 0.9)
    queue = []
    for repeat in range(REPEATS):
        fold, rng = _fold(context, repeat), np.random.default_rng(derive(context.options.seed, repeat))
        subsets = nested_subsets(problem, fold.train, shares, rng)
        for size, rows in {len(rows): rows for rows in subsets}.items():
            passes, limit = _steps_to_converge(context, size, epochs) if has_epochs else (1, epochs)
            # Or a small subset would spend most of each epoch on validation.
            subset = Fold(np.tile(rows, passes), distinct_sample(fold.val, max(_ENOUGH_TO_SCORE, size)))
            run = full_runs.new_run(context, settings, subset, repeat=repeat, plain=plain, calibrate=not plain)
            run = run.afresh(lenient=not plain and "patience" not in settings)  # as in the search
            # Against the clock, one whole curve of the sizes within reach comes first. Otherwise the longest runs do.
            beyond_reach = size if size > 1.5 * affordable * len(fold.train) else 0
            priority = (beyond_reach, repeat, size) if context.options.timeout else (0, -size, repeat)
            queue.append((priority, TrainRequest(run, limit, deadline=deadline)))
    return [request for _, request in sorted(queue, key=lambda entry: entry[0])]


def _fold(context: Context, repeat: int) -> Fold:
    """Each repeat has other validation rows, so that more rows are scored. The first fold comes last, since it chose a
    result's settings. Folds in time differ in their period, so only the latest serves."""
    split = context.problem.split
    return split.folds[0 if split.in_order else (repeat + 1) % len(split.folds)]


def _steps_to_converge(context: Context, size: int, epochs: int) -> tuple[int, int]:
    """Passes over a subset in each epoch, and the limit on epochs, so that it may take as many steps as all rows do."""
    full = len(context.problem.split.train)
    if context.options.training.scheduler is not None:  # its epochs must keep their length
        return max(1, round(full / size)), epochs
    passes = max(1, round(math.sqrt(min(full, _LONG_EPOCH) / size)))
    return passes, max(epochs, round(epochs * full / (size * passes)))


def _score(context: Context, run: Run, epochs: int) -> _Point:
    problem, metric, learner, score = context.problem, context.metric, context.learner, context.evaluator.score
    val = _fold(context, run.spec.repeat).val
    affordable = _SCORING_SHARE * (context.options.timeout or math.inf) / max(learner.traits.seconds_per_row, 1e-6)
    rows = distinct_sample(np.r_[val, problem.split.test], max(_ENOUGH_TO_SCORE, affordable))
    outputs, seen = learner.outputs(run, rows), distinct_sample(run.spec.fold.train, len(rows))
    unseen, threshold = _score_as_tune_does(context, rows, outputs, np.isin(rows, val))
    size = len(np.unique(run.spec.fold.train))
    # The validation curve tells how much worse the run was after as many passes as the user's training makes.
    behind = min(run.val_objective[: math.ceil(epochs * size / len(run.spec.fold.train))]) - run.objective
    if context.evaluator.objective.name != metric.name:  # the user's own loss, which has other units
        behind *= abs(unseen / (run.objective or 1))
    return _Point(
        size,
        unseen,
        unseen + metric.sign * behind if 0 < behind < math.inf else unseen,
        score(metric, seen, learner.outputs(run, seen), threshold),
        run.stop == "plateau" and _still_falling(run.train_loss[run.best_epoch - 1 :]),
        rows,
        outputs,
        threshold,
    )


def _score_as_tune_does(
    context: Context, rows: Rows, outputs: np.ndarray, is_val: np.ndarray
) -> tuple[float, float | None]:
    """The score, and the validation rows' threshold. No row is scored at a threshold that it helped to choose."""
    problem, metric, score = context.problem, context.metric, context.evaluator.score
    if not metric.has_threshold or is_val.all() or not is_val.any():
        return score(metric, rows, outputs), None
    parts = is_val, ~is_val
    cuts = [metric.best_threshold(problem.y[rows[part]], outputs[part], problem.weights(rows[part])) for part in parts]
    scores = [score(metric, rows[part], outputs[part], cut) for part, cut in zip(parts, cuts[::-1], strict=True)]
    return float(np.average(scores, weights=[part.sum() for part in parts])), cuts[0]


def _still_falling(losses: list[float]) -> bool:
    first, second = (float(half.mean()) for half in np.array_split(np.array(losses), 2))
    return first - second > _CLEAR_FALL * abs(first)


def _answer(context: Context, points: list[_Point], notes: list[str], has_epochs: bool) -> DataNeeds:
    problem, metric, split = context.problem, context.metric, context.problem.split
    chance, standard_error = math.nan, 0.0
    if points:
        rows = np.concatenate([point.rows for point in points[-REPEATS:]])
        # A row that several runs share stays in one block, so it counts once.
        outputs = np.concatenate([point.outputs for point in points[-REPEATS:]])
        band = context.scored(rows, outputs, threshold=points[-1].threshold).estimate(LEVEL)
        standard_error = _TRAINING_NOISE * (band.high - band.low) / (2 * float(ndtri((1 + LEVEL) / 2)))
        if problem.target.kind != "custom":
            chance = context.evaluator.score(metric, rows, context.guess(rows))
    own_parts = [part for part in ("val", "test") if problem.sizes.get(part)]
    if own_parts:
        notes.append(f"Rows are counted without {' and '.join(f'{part}=' for part in own_parts)}.")
    low, high = (bound if math.isfinite(bound) else None for bound in metric.bounds)
    return DataNeeds(
        metric=metric.label,
        greater_is_better=metric.greater_is_better,
        lowest=low,
        highest=high,
        goal=None if context.options.goal is None else float(context.options.goal),
        supplied=int(problem.sizes["train"]),
        trained=len(split.train),
        most_held_out=MAX_HELD_OUT * (0 if "val" in own_parts else 2 - len(own_parts)),
        sizes=[point.size for point in points],
        scores=[point.score for point in points],
        scores_at_max_epochs=[point.score_at_max_epochs for point in points] if has_epochs else None,
        train_scores=[point.train_score for point in points],
        could_fit_more=2 * sum(point.could_fit_more for point in points[-REPEATS:]) > REPEATS,
        chance=chance if math.isfinite(chance) else None,
        standard_error=standard_error if math.isfinite(standard_error) else 0.0,
        notes=notes,
        seconds=time.monotonic() - context.started,
    )


def _notes(context: Context, requests: list[TrainRequest], used: int, has_epochs: bool) -> list[str]:
    notes, finished = [], [request.run for request in requests if is_finished(request)]
    if len(finished) < len(requests):
        notes.append(
            f"The timeout let {len(finished)} of {len(requests)} runs finish, and only those count. "
            "A longer one gives a surer answer."
        )
    if used < len(finished):
        cause = next((why_no_model(run) for run in finished if not has_model(run)), "the metric was undefined")
        notes.append(f"{len(finished) - used} runs gave no score and are left out ({cause:.200}).")
    longest = max(finished, key=lambda run: len(np.unique(run.spec.fold.train)), default=None)
    if has_epochs and longest and not longest.stop and longest.best_epoch > 0.9 * longest.epochs:
        notes.append("Training was still improving at max_epochs, so more epochs may help as much as more rows.")
    return notes
