"""Try remedies, and measure each against the user's own training on the same validation rows."""

import copy
import math
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from autoreg.core.errors import InputError
from autoreg.core.estimate import Estimate
from autoreg.core.metrics import Metric
from autoreg.data.inputs import Rows
from autoreg.diagnosis.verdicts import Remedy, RemedyEffect
from autoreg.learners.inspector import Inspector, Repair
from autoreg.learners.runs import Run
from autoreg.search.full_runs import is_finished
from autoreg.training.context import Context, set_up
from autoreg.training.requests import TrainRequest

_BASELINE_SHARE = 0.5
_LAST_ORDER_SHARE = 0.85
"""Of the timeout. The rest is for the probes that follow."""
_LEAST_EPOCHS = 20
_ENOUGH_ROWS = 500


class Trials:
    """Use it within the context's `workers`."""

    def __init__(self, context: Context, data: Any, inspector: Inspector, metric: Metric, loss: Metric) -> None:
        self.context, self.data, self.inspector, self.metric, self.loss = context, data, inspector, metric, loss
        self.rows, self.baseline = context.problem.split.val, context.baseline()
        self.outcomes: dict[str, RemedyEffect] = {}
        self.outputs: list[np.ndarray] = []
        """For the validation rows, of every run that was tried."""
        self.out_of_time = False
        self._second_baseline: TrainRequest | None = None
        self.deadline = context.started + _LAST_ORDER_SHARE * (context.options.timeout or math.inf)

    def train_baseline(self) -> bool:
        """Returns whether it finished."""
        context, run = self.context, self.baseline
        seconds = _BASELINE_SHARE * context.seconds_left
        context.train(
            [request := TrainRequest(run, context.learner.traits.max_epochs, seconds, self.deadline, insist=True)]
        )
        if run.error:
            raise InputError(f"Training fails with {run.error}. Check the model, and Training(...) if you passed it.")
        return is_finished(request)

    def compare(self, after: np.ndarray, before: np.ndarray | None = None, rows: Rows | None = None) -> RemedyEffect:
        """`before` is by default the baseline's outputs, or a guess if it gave none."""
        context, rows = self.context, self.rows if rows is None else rows
        before = next(each for each in (before, self.baseline.outputs, self.guess) if each is not None)
        old = context.scored(rows, before, self.loss)
        effect = gain = context.scored(rows, after, self.loss).gain_over(old)
        if self.metric is not self.loss:
            effect = context.scored(rows, after, self.metric).gain_over(context.scored(rows, before, self.metric))
        guess = old.value if self.guess is None else context.evaluator.score(self.loss, rows, context.guess(rows))
        return RemedyEffect(effect, gain, old.value, guess)

    @property
    def guess(self) -> np.ndarray | None:
        return None if self.context.problem.target.kind == "custom" else self.context.guess(self.rows)

    def gains_over_guess(self) -> list[Estimate]:
        guess = self.context.scored(self.rows, self.context.guess(self.rows), self.loss)
        every = [outputs for outputs in (self.baseline.outputs, *self.outputs) if outputs is not None]
        return [self.context.scored(self.rows, outputs, self.loss).gain_over(guess) for outputs in every]

    def try_settings(self, remedies: Iterable[Remedy], others: Iterable[Run] = ()) -> None:
        """Train together a run for each remedy that changes settings, and `others`."""
        requests = {each.key: self._request(each) for each in remedies if each.params and each.key not in self.outcomes}
        self.train([*requests.values(), *(TrainRequest(run, self._epochs(), deadline=self.deadline) for run in others)])
        for key, request in requests.items():
            self._record(key, request)
        if tried := [key for key, request in requests.items() if request.run.spec.params and key in self.outcomes]:
            leaders = sorted(tried, key=lambda key: -self.outcomes[key].gain.value)[:2]
            self._second_opinion(self.context, {key: requests[key].run for key in leaders})

    def _second_opinion(self, context: Context, runs: dict[str, Run]) -> None:
        """On few validation rows, one lucky training can pass for a gain. So a close call runs on another fold too."""
        folds, baseline = self.context.problem.split.folds, self.baseline
        if len(folds) < 2 or len(self.rows) >= _ENOUGH_ROWS or baseline.outputs is None or self.out_of_time:
            return
        if not self.outcomes[next(iter(runs))].is_close:
            return

        def again(run: Run, on: Context) -> TrainRequest:
            return TrainRequest(run.afresh(fold=folds[1], repeat=1), self._epochs(on), deadline=self.deadline)

        self._second_baseline = control = self._second_baseline or again(baseline, self.context)
        requests = {key: again(run, context) for key, run in runs.items()}
        if context is self.context:
            context.train([control, *requests.values()])
        else:
            self.context.train([control])
            context.train(list(requests.values()))
        if any(not is_finished(request) or request.run.outputs is None for request in (control, *requests.values())):
            return
        before, rows = np.r_[baseline.outputs, control.run.outputs], np.r_[self.rows, folds[1].val]
        for key, request in requests.items():
            self.outcomes[key] = self.compare(np.r_[runs[key].outputs, request.run.outputs], before, rows)

    def has_time(self) -> bool:
        """Ask before a step that would be skipped without it."""
        self.out_of_time |= time.monotonic() > self.deadline
        return not self.out_of_time

    def train(self, requests: list[TrainRequest]) -> None:
        self.context.train(requests)
        self.out_of_time |= not all(map(is_finished, requests))

    def try_repair(self, repair: Repair) -> None:
        """A repaired model is another model, so it gets a context of its own."""
        if repair in self.outcomes or (variant := self.inspector.variant(repair)) is None:
            return
        if not self.has_time():
            return
        problem, weights = self.context.problem, "keep" if self.context.learner.traits.has_epochs else "auto"
        options = replace(self.context.options, training=variant.training, weights=weights)  # type: ignore[arg-type]
        try:
            context = set_up(variant.model, self.data, options)
        except InputError:
            return  # the repair does not suit this model, and stays untried
        if not np.array_equal(context.problem.y, problem.y):
            return
        request = TrainRequest(context.baseline(problem.split.folds[0]), self._epochs(context), deadline=self.deadline)
        with context.workers(alone=True):
            context.train([request])
            self.out_of_time |= request.is_open
            if repair == "raw_target":  # here the baseline is the one with the remedy
                if self.baseline.outputs is not None and not request.is_open:
                    raw = self.guess if request.run.outputs is None else request.run.outputs
                    self.outcomes[repair] = self.compare(self.baseline.outputs, raw)
                return
            self._record(repair, request)
            if repair in self.outcomes:
                self._second_opinion(context, {repair: request.run})

    def _epochs(self, context: Context | None = None) -> int:
        """Little more than the baseline took, which bounds the cost. A gain by then is a gain."""
        learner = (context or self.context).learner
        if not learner.traits.has_epochs:
            return learner.traits.max_epochs
        return min(learner.traits.max_epochs, max(_LEAST_EPOCHS, round(1.2 * self.baseline.epochs)))

    def _request(self, remedy: Remedy) -> TrainRequest:
        context, params = self.context, remedy.params
        if context.learner.traits.has_epochs and params.keys() & {"max_epochs", "patience"}:
            run = copy.deepcopy(self.baseline)
            run.stop, run.spec = None, replace(run.spec, patience=params.get("patience", run.spec.patience))
            epochs = params.get(
                "max_epochs", min(context.learner.traits.max_epochs, max(_LEAST_EPOCHS, 3 * run.epochs))
            )
            return TrainRequest(run, epochs, deadline=self.deadline)
        run = context.baseline(params=params)
        if context.learner.traits.has_epochs:  # the best weights are kept, so a long wait for nothing can be spared
            run = run.afresh(patience=min(run.spec.patience or 20, 20))
        return TrainRequest(run, self._epochs(), deadline=self.deadline)

    def _record(self, key: str, request: TrainRequest) -> None:
        run = request.run
        if run.outputs is None or (self.baseline.outputs is None and self.guess is None):
            return
        outcome = self.compare(run.outputs)
        if outcome.gain.low > 0 or is_finished(request):  # one that was cut short proves only a gain
            self.outcomes[key] = outcome
            self.outputs.append(run.outputs)
        run.state = None
