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
from autoreg.diagnosis.verdicts import Outcome, Remedy
from autoreg.learners.inspector import Examiner, Repair
from autoreg.learners.runs import Run
from autoreg.search.full_runs import is_finished
from autoreg.training.context import Workbench, set_up
from autoreg.training.requests import Order, afresh

_BASELINE_SHARE = 0.5
_LAST_ORDER_SHARE = 0.85
"""Of the timeout. The rest is for the probes that follow."""
_LEAST_EPOCHS = 20
_ENOUGH_ROWS = 500


class Trials:
    """Use it while the bench is staffed."""

    def __init__(self, bench: Workbench, data: Any, examiner: Examiner, metric: Metric, loss: Metric) -> None:
        self.bench, self.data, self.examiner, self.metric, self.loss = bench, data, examiner, metric, loss
        self.rows, self.baseline = bench.problem.split.val, bench.baseline()
        self.outcomes: dict[str, Outcome] = {}
        self.outputs: list[np.ndarray] = []
        """For the validation rows, of every run that was tried."""
        self.out_of_time = False
        self._second_baseline: Order | None = None
        self.deadline = bench.started + _LAST_ORDER_SHARE * (bench.options.timeout or math.inf)

    def train_baseline(self) -> bool:
        """Returns whether it finished."""
        bench, run = self.bench, self.baseline
        seconds = _BASELINE_SHARE * bench.seconds_left
        bench.train([order := Order(run, bench.learner.max_epochs, seconds, self.deadline, insist=True)])
        if run.error:
            raise InputError(f"Training fails with {run.error}. Check the model, and Training(...) if you passed it.")
        return is_finished(order)

    def compare(self, after: np.ndarray, before: np.ndarray | None = None, rows: Rows | None = None) -> Outcome:
        """`before` is by default the baseline's outputs, or a guess if it gave none."""
        bench, rows = self.bench, self.rows if rows is None else rows
        before = next(each for each in (before, self.baseline.outputs, self.guess) if each is not None)
        old = bench.scored(rows, before, self.loss)
        effect = gain = bench.scored(rows, after, self.loss).gain_over(old)
        if self.metric is not self.loss:
            effect = bench.scored(rows, after, self.metric).gain_over(bench.scored(rows, before, self.metric))
        guess = old.value if self.guess is None else bench.judge.score(self.loss, rows, bench.guess(rows))
        return Outcome(effect, gain, old.value, guess)

    @property
    def guess(self) -> np.ndarray | None:
        return None if self.bench.problem.target.kind == "custom" else self.bench.guess(self.rows)

    def gains_over_guess(self) -> list[Estimate]:
        guess = self.bench.scored(self.rows, self.bench.guess(self.rows), self.loss)
        every = [outputs for outputs in (self.baseline.outputs, *self.outputs) if outputs is not None]
        return [self.bench.scored(self.rows, outputs, self.loss).gain_over(guess) for outputs in every]

    def try_settings(self, remedies: Iterable[Remedy], others: Iterable[Run] = ()) -> None:
        """Train, as one cohort, a run for each remedy that changes settings, and `others`."""
        orders = {each.key: self._order(each) for each in remedies if each.params and each.key not in self.outcomes}
        self.train([*orders.values(), *(Order(run, self._epochs(), deadline=self.deadline) for run in others)])
        for key, order in orders.items():
            self._record(key, order)
        if tried := [key for key, order in orders.items() if order.run.params and key in self.outcomes]:
            leaders = sorted(tried, key=lambda key: -self.outcomes[key].gain.value)[:2]
            self._second_opinion(self.bench, {key: orders[key].run for key in leaders})

    def _second_opinion(self, bench: Workbench, runs: dict[str, Run]) -> None:
        """On few validation rows, one lucky training can pass for a gain. So a close call runs on another fold too."""
        folds, baseline = self.bench.problem.split.folds, self.baseline
        if len(folds) < 2 or len(self.rows) >= _ENOUGH_ROWS or baseline.outputs is None or self.out_of_time:
            return
        if not self.outcomes[next(iter(runs))].is_close:
            return

        def again(run: Run, on: Workbench) -> Order:
            return Order(afresh(run, fold=folds[1], repeat=1), self._epochs(on), deadline=self.deadline)

        self._second_baseline = control = self._second_baseline or again(baseline, self.bench)
        orders = {key: again(run, bench) for key, run in runs.items()}
        if bench is self.bench:
            bench.train([control, *orders.values()])
        else:
            self.bench.train([control])
            bench.train(list(orders.values()))
        if any(not is_finished(order) or order.run.outputs is None for order in (control, *orders.values())):
            return
        before, rows = np.r_[baseline.outputs, control.run.outputs], np.r_[self.rows, folds[1].val]
        for key, order in orders.items():
            self.outcomes[key] = self.compare(np.r_[runs[key].outputs, order.run.outputs], before, rows)

    def has_time(self) -> bool:
        """Ask before a step that would be skipped without it."""
        self.out_of_time |= time.monotonic() > self.deadline
        return not self.out_of_time

    def train(self, orders: list[Order]) -> None:
        self.bench.train(orders)
        self.out_of_time |= not all(map(is_finished, orders))

    def try_repair(self, repair: Repair) -> None:
        """A repaired model is another model, so it gets a bench of its own."""
        if repair in self.outcomes or (variant := self.examiner.variant(repair)) is None:
            return
        if not self.has_time():
            return
        problem, weights = self.bench.problem, "keep" if self.bench.learner.has_epochs else "auto"
        options = replace(self.bench.options, training=variant.training, weights=weights)  # type: ignore[arg-type]
        try:
            bench = set_up(variant.model, self.data, options)
        except InputError:
            return  # the repair does not suit this model, and stays untried
        if not np.array_equal(bench.problem.y, problem.y):
            return
        order = Order(bench.baseline(problem.split.folds[0]), self._epochs(bench), deadline=self.deadline)
        with bench.staffed(alone=True):
            bench.train([order])
            self.out_of_time |= order.is_open
            if repair == "raw_target":  # here the baseline is the one with the remedy
                if self.baseline.outputs is not None and not order.is_open:
                    raw = self.guess if order.run.outputs is None else order.run.outputs
                    self.outcomes[repair] = self.compare(self.baseline.outputs, raw)
                return
            self._record(repair, order)
            if repair in self.outcomes:
                self._second_opinion(bench, {repair: order.run})

    def _epochs(self, bench: Workbench | None = None) -> int:
        """Little more than the baseline took, which bounds the cost. A gain by then is a gain."""
        learner = (bench or self.bench).learner
        if not learner.has_epochs:
            return learner.max_epochs
        return min(learner.max_epochs, max(_LEAST_EPOCHS, round(1.2 * self.baseline.epochs)))

    def _order(self, remedy: Remedy) -> Order:
        bench, params = self.bench, remedy.params
        if bench.learner.has_epochs and params.keys() & {"max_epochs", "patience"}:
            run = copy.deepcopy(self.baseline)
            run.stop, run.patience = None, params.get("patience", run.patience)
            epochs = params.get("max_epochs", min(bench.learner.max_epochs, max(_LEAST_EPOCHS, 3 * run.epochs)))
            return Order(run, epochs, deadline=self.deadline)
        run = bench.baseline(params=params)
        if bench.learner.has_epochs:  # the best weights are kept, so a long wait for nothing can be spared
            run.patience = min(run.patience or 20, 20)
        return Order(run, self._epochs(), deadline=self.deadline)

    def _record(self, key: str, order: Order) -> None:
        run = order.run
        if run.outputs is None or (self.baseline.outputs is None and self.guess is None):
            return
        outcome = self.compare(run.outputs)
        if outcome.gain.low > 0 or is_finished(order):  # one that was cut short proves only a gain
            self.outcomes[key] = outcome
            self.outputs.append(run.outputs)
        run.state = None
