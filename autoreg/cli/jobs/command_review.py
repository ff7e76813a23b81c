"""Measure a night's settings for a command against the current ones.

Such a job promotes settings and never a model. Scores from two nights rest on different data, so the current settings
are trained again tonight.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np

from autoreg.cli.jobs.promotion import Night
from autoreg.cli.jobs.review import Conclusion, Review
from autoreg.core.data_spec import Data
from autoreg.core.errors import InputError
from autoreg.core.estimate import figure
from autoreg.data.problem import prepare
from autoreg.data.targets import Hint
from autoreg.data.vetting.rules import Cause
from autoreg.data.vetting.snapshot import Snapshot
from autoreg.io.folder import holds_result
from autoreg.learners.own.settings import Settings
from autoreg.result import OwnResult

_LEAST_GAIN = 0.01
"""As a share of the current settings' score. The winner is the best of several runs, which flatters it."""
_MOST_MOVE = 1.5
"""The factor by which the error of the user's own training may move from one accepted night to the next."""


def read_export(data: Data) -> Snapshot:
    return Snapshot.of(prepare(data, _NoModel(), deadline=math.inf))


class _NoModel:
    """A `Reader` that takes a table as it is."""

    own_step, ignore_index = False, -100

    def fit_preprocessor(self, *_: Any) -> None:
        return None

    def inspect(self, inputs: Any, labels: np.ndarray, *_: Any, **__: Any) -> tuple[Any, np.ndarray, Hint]:
        return inputs, labels, Hint()


def review_settings(review: Review, result: OwnResult, *, code: str, data: str, seconds: float) -> Conclusion:
    """`code` and `data` are digests, and the current settings may train for `seconds`."""
    # The user's own settings are the same on every night, so a change in their score comes from the data.
    own: dict[str, Any] = {"code": code, "metric": result.scores.metric, "score": result.baseline.value}
    causes, before = review.causes(model_signal=0.0), review.accepted_note.get("own", {})
    if before | {"score": own["score"]} == own and before["score"] is not None:
        causes += _moved(own["metric"], before["score"], own["score"], result.scores.greater_is_better)
    flaws = review.accepted_note.get("flaws", ())
    verdict, note = review.conclude(causes, Night(has_incumbent=False), flaws, data)
    if not verdict.suspect and holds_result(review.history.current):  # only now is one more training worth its cost
        verdict, note = review.conclude(causes, _contest(result, review.history.current, seconds), flaws, data)
    return verdict, note | {"own": own}


def _moved(metric: str, before: float, now: float, greater_is_better: bool) -> list[Cause]:
    # For a score such as accuracy, what counts is the distance from perfect, where a few rows must not count for much.
    perfect = 1 if max(before, now) <= 1 else 100
    is_share = greater_is_better and min(before, now) >= 0 and max(before, now) <= perfect
    errors = [1.02 * perfect - each if is_share else abs(each) for each in (before, now)]
    if math.isnan(now) or max(errors) <= _MOST_MOVE * min(errors):
        return []
    text = (
        f"the unchanged command scores {metric} {figure(now)}, where it had {figure(before)} on the last accepted data"
    )
    return [Cause("worse score" if (now < before) == greater_is_better else "better score", text)]


def _contest(result: OwnResult, current: Path, seconds: float) -> Night:
    assert result.runner is not None
    scores, sign = result.scores, -1 if result.scores.greater_is_better else 1
    if scores.doubt:
        return Night(comparison=scores.doubt)
    try:
        settings = Settings.read(current)
        if settings == Settings.from_json(result.settings_json):
            return Night(comparison="its settings are the current ones")
        outcome = result.runner.run(settings, lambda point: False, seconds)
    except InputError as error:
        return Night(unfit=f"the current settings no longer apply: {error}".removesuffix("."))
    if outcome.stopped:
        return Night(comparison="the current settings did not finish training within the timeout")
    if outcome.error or (place := outcome.scored_log(scores.metric, sign)) is None:
        return Night(unfit=f"the current settings fail on today's data: {outcome.cause or 'they give no score'}")
    theirs = outcome.curve(scores.metric)[place]
    gain = sign * (theirs - result.score.value)
    text = f"its {scores.metric} is {figure(result.score.value)}, and the current settings give {figure(theirs)} today"
    return Night(wins=gain > _LEAST_GAIN * abs(theirs), leads=gain > 0, comparison=text)
