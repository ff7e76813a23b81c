"""Run the user's training code once. A runner can do no more than that: it cannot pause, resume or inspect."""

import math
import random
import re
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Number
from typing import Any, Protocol

import numpy as np

from autoreg.core import device
from autoreg.core.errors import InputError, did_you_mean
from autoreg.core.randomness import private_randomness
from autoreg.learners.identity import digest_of
from autoreg.learners.own.calls import activate
from autoreg.learners.own.session import Point, Report, Session
from autoreg.learners.own.settings import Discovery, Settings


@dataclass
class Outcome:
    """How one run ended: by itself, stopped, or with an error."""

    points: list[Point] = field(default_factory=list)
    """One for each call of `log`."""
    discovery: Discovery = field(default_factory=Discovery)
    """Found by a run with no settings. Any other run gives back that of its settings."""
    model: Any = None
    """What a run that ended by itself returned."""
    stopped: bool = False
    """By `report`, by the time limit, or by the user's own `TrialPruned`."""
    error: str | None = None
    """The traceback."""
    seconds: float = 0.0
    kept: list[int] | None = None
    """The points, counted back from -1, at which the prepared model had the weights that the code left it with. None
    if no model was prepared."""
    n_parameters: int | None = None
    """Of the prepared models."""

    @property
    def cause(self) -> str | None:
        """The line of the error that says what went wrong."""
        if self.error is None:
            return None
        named = re.findall(r"^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception|Exit)\b.*)", self.error, re.MULTILINE)
        return named[0] if named else self.error.strip().splitlines()[-1]

    def curve(self, name: str) -> list[float]:
        return [point[name] for point in self.points if name in point]

    def scored_log(self, name: str, sign: float) -> int | None:
        """The place in `curve(name)` that the run is judged by, if its value is finite. `sign` makes lower better.

        That is the last, unless the code has put earlier weights back. Where no weights can be seen, it is the best.
        """
        numbers = [number for number, point in enumerate(self.points, -len(self.points)) if name in point]
        curve, places = self.curve(name), list(range(len(numbers)))
        if self.kept is not None and not self.stopped:
            places = [place for place in places if numbers[place] in self.kept] or places[-1:]
        finite = (place for place in places if math.isfinite(curve[place]))
        return min(finite, key=lambda place: sign * curve[place], default=None)


@dataclass(frozen=True)
class Trained:
    """Holds the winner's model in a result, so that one which is loaded only to be printed can leave it out."""

    model: Any


class Runner(Protocol):
    name: str
    """The user's code, in a few words."""
    notes: list[str]
    """What autoreg chose, where the user did not."""

    def run(self, settings: Settings | None, report: Report, seconds: float = math.inf) -> Outcome:
        """Train once, for at most `seconds`. With no `settings` it is the user's own run, which finds the space.

        A failure of the user's code is an outcome. A mistake in its calls raises `InputError`, and Ctrl-C and any
        exception in `report` pass through.
        """

    def digest(self) -> str:
        """Of the user's code: scores are comparable only while it stays the same."""


def check_baseline(outcome: Outcome, metric: str = "val_loss") -> None:
    """Refuse code whose own run gives nothing to optimise. A run that was stopped before it could log passes."""
    curve, names = outcome.curve(metric), {name: None for point in outcome.points for name in point}
    if outcome.error:
        raise InputError(f"Your training fails as it stands, with nothing changed:\n\n{outcome.error}")
    if not curve and outcome.stopped:
        return
    if not names:
        raise InputError(
            f"Your training ended without logging. Call autoreg.log({metric}=...) after each epoch, or every so many "
            "steps. With several processes, rank 0 must call it."
        )
    if not curve:
        raise InputError(
            f"Your training never logged {metric!r}. Log it, or name another with metric=. "
            + did_you_mean(metric, names)
        )
    if not any(map(math.isfinite, curve)):
        raise InputError(
            f"{metric} was {curve[0]} from the first log, with nothing changed. Check the data for missing values, "
            "check that the validation set is not empty, and try a lower learning rate."
        )


class FunctionRunner:
    """Calls a function in this process. It pickles with cloudpickle if the function does.

    Every run starts from the random state that the caller had when the runner was made, and puts the present one back.
    """

    def __init__(self, train: Callable[[], Any], name: str | None = None) -> None:
        self.train, self.name = train, name or str(getattr(train, "__name__", "train"))
        self.notes: list[str] = []
        torch = sys.modules.get("torch")
        self._generators = random.getstate(), np.random.get_state(), torch.get_rng_state() if torch else None
        self._device_generators = device.random_states()

    def digest(self) -> str:
        return digest_of(self.train)

    def run(self, settings: Settings | None, report: Report, seconds: float = math.inf) -> Outcome:
        outcome, failures = Outcome(), []

        def record(point: Point) -> bool | None:
            outcome.points.append(point)
            try:
                return report(point)
            except Exception as error:  # it is the caller's, and must not pass for the user's or be caught by them
                failures.append(error)
                return True

        with private_randomness(0):
            device.free_memory()  # trainers and schedulers hold the last trial's model in cycles
            self._restore_generators()
            session, start = Session(settings, record, seconds), time.perf_counter()
            with activate(session):
                self._call(outcome, is_first=settings is None)
                outcome.kept, outcome.discovery = session.kept(), session.discovery()
                outcome.n_parameters = session.n_parameters()
        if failures:
            raise failures[0]
        if session.refusal:
            raise InputError(session.refusal)
        if session.stopped:  # the user's code may have caught the exception, or wrapped it in another
            outcome.stopped, outcome.model, outcome.error = True, None, None
        outcome.seconds = time.perf_counter() - start
        return outcome

    def _call(self, outcome: Outcome, *, is_first: bool) -> None:
        from optuna import TrialPruned

        try:
            outcome.model = _model_in(self.train())
        except TrialPruned:
            outcome.stopped = True
        except (Exception, SystemExit) as error:
            if is_first and isinstance(error, InputError):
                raise
            if not isinstance(error, SystemExit) or error.code:
                outcome.error = traceback.format_exc()

    def _restore_generators(self) -> None:
        python_state, numpy_state, torch_state = self._generators
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if torch_state is not None:
            import torch

            torch.set_rng_state(torch_state)
            # An accelerator that an earlier trial has started began from the caller's seed.
            device.seed(torch.initial_seed())
            device.set_random_states(self._device_generators)


def _model_in(returned: Any) -> Any:
    """A function may return its model alone, beside other things, or only a score."""
    if isinstance(returned, Mapping | tuple | list):
        parts = returned.values() if isinstance(returned, Mapping) else returned
        return next((part for part in parts if hasattr(part, "named_modules") or hasattr(part, "predict")), None)
    return None if isinstance(returned, Number) or getattr(returned, "ndim", None) == 0 else returned
