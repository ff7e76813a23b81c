"""Try remedies, and measure each against the user's own training on the same validation rows."""

import copy
import math
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from autoreg.core.errors import InputError
from autoreg.core.metrics import default_metric
from autoreg.data.inputs import Rows
from autoreg.diagnosis.hypothesis import Remedy, RemedyEffect
from autoreg.diagnosis.model_rules import loss_mismatch
from autoreg.learners.inspector import Repair
from autoreg.learners.runs import Run
from autoreg.search.full_runs import is_finished
from autoreg.training.context import Context, set_up
from autoreg.training.requests import TrainRequest

_BASELINE_SHARE = 0.5
_TRAINING_SHARE = 0.85
"""Of the timeout. The rest is for the probes that follow."""
_LEAST_EPOCHS = 20
_ENOUGH_ROWS = 500


class RemedyTrials:
    """Use it within the context's `workers`."""

    def __init__(self, context: Context, data: Any) -> None:
        self.context, self.data, self.inspector = context, data, context.inspector()
        self.model_info, target = self.inspector.model_info(), context.problem.target
        metric, self.loss = context.evaluator.objective, context.evaluator.loss
        if self.model_info.loss and loss_mismatch(self.model_info, target):  # a misused loss cannot measure its cure
            metric, self.loss = context.metric, default_metric(target)
        self.metric = self.loss if metric.name == self.loss.name else metric
        self.rows, self.baseline = context.problem.split.val, context.baseline()
        self.outcomes: dict[str, RemedyEffect] = {}
        self.outputs: list[np.ndarray] = []
        """For the validation rows, of every run that was tried."""
        self.out_of_time = False
        self._second_baseline: TrainRequest | None = None
        self.deadline = context.started + _TRAINING_SHARE * (context.options.timeout or math.inf)

    def train_baseline(self) -> bool:
        """Returns whether it finished."""
        context, run = self.context, self.baseline
        seconds = _BASELINE_SHARE * context.seconds_left
        request = TrainRequest(run, context.learner.traits.max_epochs, seconds, self.deadline, insist=True)
        context.train([request])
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

    def try_settings(self, remedies: Iterable[Remedy]) -> None:
        """Train together a run for each remedy that changes settings."""
        untried = (each for each in remedies if each.params and each.key not in self.outcomes)
        requests = {each.key: self._request_for(each.params) for each in untried}
        self.train(list(requests.values()))
        for key, request in requests.items():
            self._record(key, request)
        if tried := [key for key, request in requests.items() if request.run.spec.params and key in self.outcomes]:
            leaders = sorted(tried, key=lambda key: -self.outcomes[key].gain.value)[:2]
            self._repeat_on_second_fold(self.context, {key: requests[key].run for key in leaders})

    def _repeat_on_second_fold(self, context: Context, runs: dict[str, Run]) -> None:
        """On few validation rows, one lucky training can pass for a gain. So a close call runs on another fold too."""
        folds, baseline = self.context.problem.split.folds, self.baseline
        if len(folds) < 2 or len(self.rows) >= _ENOUGH_ROWS or baseline.outputs is None or self.out_of_time:
            return
        best = self.outcomes[next(iter(runs))]
        if best.gain.value <= 0.04 * abs(best.before) or best.gain.low >= best.gain.value / 2:
            return
        control = self._second_baseline or self.request(baseline.afresh(fold=folds[1], repeat=1))
        self._second_baseline = control
        requests = {key: self.request(run.afresh(fold=folds[1], repeat=1)) for key, run in runs.items()}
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
        if repair in self.outcomes or (variant := self.inspector.variant(repair)) is None or not self.has_time():
            return
        problem = self.context.problem
        options = replace(self.context.options, training=variant.training, weights=variant.weights)
        try:
            context = set_up(variant.model, self.data, options)
        except InputError:
            return  # the repair does not suit this model, and stays untried
        if not np.array_equal(context.problem.y, problem.y):
            return
        request = self.request(context.baseline(problem.split.folds[0]))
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
                self._repeat_on_second_fold(context, {repair: request.run})

    def _epochs(self, factor: float = 1.2) -> int:
        """Little more than the baseline took, which bounds the cost. A gain by then is a gain."""
        return min(self.context.learner.traits.max_epochs, max(_LEAST_EPOCHS, round(factor * self.baseline.epochs)))

    def request(self, run: Run) -> TrainRequest:
        return TrainRequest(run, self._epochs(), deadline=self.deadline)

    def _request_for(self, params: dict[str, Any]) -> TrainRequest:
        patience = self.baseline.spec.patience
        if params.keys() & {"max_epochs", "patience"}:
            run = copy.deepcopy(self.baseline)
            run.stop, run.spec = None, replace(run.spec, patience=params.get("patience", patience))
            return TrainRequest(run, params.get("max_epochs", self._epochs(3)), deadline=self.deadline)
        # The best weights are kept, so a long wait for nothing can be spared.
        return self.request(self.context.baseline(params=params, patience=min(patience or 20, 20)))

    def _record(self, key: str, request: TrainRequest) -> None:
        run = request.run
        if run.outputs is None or (self.baseline.outputs is None and self.guess is None):
            return
        outcome = self.compare(run.outputs)
        if outcome.gain.low > 0 or is_finished(request):  # one that was cut short proves only a gain
            self.outcomes[key] = outcome
            self.outputs.append(run.outputs)
        run.state = None
