"""Train several variants of one model with the same seeds, and sum up each with an interval."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from autoreg.core.errors import InputError
from autoreg.core.estimate import UNKNOWN, Estimate
from autoreg.core.intervals import Scored
from autoreg.core.metrics import companion_metric
from autoreg.data.inputs import Rows
from autoreg.diagnosis.history import diagnose_history
from autoreg.experiments.inputs import SpecOnInputs
from autoreg.experiments.uncertainty import mean_gain, mean_score
from autoreg.finalize.record import Curves
from autoreg.learners.runs import Run
from autoreg.report.progress import Progress
from autoreg.search.full_runs import distinct_sample, has_model, is_finished, new_run, train_and_collect, why_no_model
from autoreg.training.context import Context
from autoreg.training.requests import TrainRequest

_VERDICTS = {"overfitting": "overfits", "unstable": "unstable"}
_VERDICTS |= {"underfitting": "underfits", "undertrained": "underfits"}
_FAR_BEHIND, _DIVERGED = 0.25, 4
"""How far an arm is behind the best, over the best's error."""
_FEW_ROWS, _MANY_ROWS = 500, 2000
_SCORING_SHARE = 0.08
"""Of the timeout, for predicting the scored rows with every run."""


@dataclass(frozen=True)
class ScoredRun:
    """One run, without its weights."""

    curves: Curves
    objective: float
    """On the validation rows."""
    scored: Scored
    predictions: np.ndarray
    companion: float
    train_score: float
    seconds: float


@dataclass(eq=False)
class Arm:
    """One variant, and what became of it with each seed."""

    label: str
    settings: dict[str, Any]
    inputs: int = 0
    """Which of the learner's versions of the inputs it takes. 0 is the user's own."""
    preparing_seconds: float = 0.0
    outcomes: dict[int, ScoredRun] = field(default_factory=dict)
    failures: dict[int, str] = field(default_factory=dict)

    @property
    def objective(self) -> float:
        """On the validation rows, with the first seed."""
        return self.outcomes[0].objective if 0 in self.outcomes else math.inf

    @property
    def curves(self) -> list[Curves]:
        return [outcome.curves for outcome in self.in_order()]

    def in_order(self) -> list[ScoredRun]:
        return [self.outcomes[seed] for seed in sorted(self.outcomes)]

    @cached_property
    def score(self) -> Estimate:
        """Ask once the training is over."""
        return mean_score([each.scored for each in self.in_order()]) if self.outcomes else UNKNOWN

    def gain_over(self, other: "Arm") -> Estimate:
        """Paired by seed and by row."""
        seeds = sorted(self.outcomes.keys() & other.outcomes.keys())
        ours, theirs = ([arm.outcomes[seed].scored for seed in seeds] for arm in (self, other))
        return mean_gain(ours, theirs) if seeds else UNKNOWN


@dataclass
class Experiment:
    """Trains arms within the context's `workers`, and scores them on `rows`."""

    context: Context
    rows: Rows
    bar: Progress
    expected_runs: int
    done: int = 0
    cut: bool = False

    def __post_init__(self) -> None:
        self.epochs = self.context.learner.traits.max_epochs
        """Lowered once the clock has cut runs short, so that later ones stay comparable with them."""
        seconds = _SCORING_SHARE * (self.context.options.timeout or math.inf) / self.expected_runs
        affordable = seconds / max(self.context.learner.traits.seconds_per_row, 1e-6)
        self.rows = distinct_sample(self.rows, max(_FEW_ROWS, affordable))

    def train(self, arms: Sequence[Arm], seeds: int, share: float = 1.0) -> None:
        """Run each arm with the seeds that it lacks, within a `share` of the time left."""
        by_seed = [
            {self._request(arm, seed): arm for arm in arms if seed not in arm.outcomes | arm.failures}
            for seed in range(seeds)
        ]
        if self.context.options.timeout is None:
            every = {request: arm for requests in by_seed for request, arm in requests.items()}
            train_and_collect(self.context, list(every), lambda request: self._collect(every[request], request.run))
        else:
            scoring = 3 * len(arms) * (len(self.rows) * self.context.learner.traits.seconds_per_row + 0.002)
            seconds = share * self.context.seconds_left
            deadline = time.monotonic() + max(0.7 * seconds, 0.97 * seconds - scoring)
            for seed, requests in enumerate(by_seed):
                if requests and not self._train_until(requests, deadline, keep_unfinished=seed == 0):
                    break
        if not self.done:
            reason = next(reason for arm in arms for reason in arm.failures.values())
            raise InputError(f"No run gave a model: {reason}. Check the model and its training.")

    def best_of(self, arms: Iterable[Arm]) -> Arm:
        sign = self.context.metric.sign
        return min((arm for arm in arms if arm.outcomes), key=lambda arm: sign * arm.score.value)

    def summary(self, arm: Arm, best: Arm) -> dict[str, Any]:
        """An arm's row in a table. Each figure is a mean over the seeds."""
        outcomes, score, metric = arm.in_order(), arm.score, self.context.metric

        def mean(values: list[float]) -> float:
            return float(np.mean(values)) if values else math.nan

        train_score, companion = mean([each.train_score for each in outcomes]), companion_metric(metric)
        return {
            "score": score.value,
            "low": score.low,
            "high": score.high,
            "train_score": train_score,
            "gap": metric.sign * (score.value - train_score),
            **({companion.label: mean([each.companion for each in outcomes])} if companion else {}),
            "verdict": self._verdict(arm, best, train_score),
            "diverged": self._has_diverged(arm, best),
            "epochs": mean([len(curves.train_loss) for curves in arm.curves]),
            "best_epoch": mean([curves.best_epoch for curves in arm.curves]),
            "seconds": arm.preparing_seconds + mean([each.seconds for each in outcomes]),
            "seeds": len(outcomes),
        }

    def common_fields(
        self, arms: Sequence[tuple[str, Arm]], seeds: int, left_out: Sequence[str] = ()
    ) -> dict[str, Any]:
        """Those of `ExperimentResult`, but for the table. `arms` are named, and in the table's order."""
        notes, context = list(left_out), self.context
        if (fewest := min(len(arm.outcomes | arm.failures) for _, arm in arms)) < seeds:
            notes.append(f"The timeout left room for {fewest} of {seeds} seeds.")
        notes += [
            f"{name} gave no model with {len(arm.failures)} of its seeds: {min(arm.failures.values()):.200}."
            for name, arm in arms
            if arm.failures
        ]
        return {
            "curves": [arm.curves for _, arm in arms],
            "metric": context.metric.label,
            "greater_is_better": context.metric.greater_is_better,
            "loss": context.evaluator.loss.label,
            "finished": not self.cut,
            "notes": [*notes, *context.problem.notes],
            "seconds": time.monotonic() - context.started,
        }

    def _request(self, arm: Arm, seed: int) -> TrainRequest:
        spec = new_run(self.context, arm.settings, repeat=seed).spec
        return TrainRequest(Run(SpecOnInputs(**vars(spec), inputs=arm.inputs)), self.epochs)

    def _train_until(self, arms: dict[TrainRequest, Arm], deadline: float, *, keep_unfinished: bool) -> bool:
        """Share the time out evenly, and again whatever some runs leave. Returns whether all finished."""
        context, of_run = self.context, {request.run: arm for request, arm in arms.items()}
        # Each first epoch has its own deadline, so that slow ones cannot leave the last arms untrained.
        start, n_workers = time.monotonic(), context.executor.n_workers
        slot = (deadline - start) / math.ceil(len(arms) / n_workers)
        context.train(
            [
                TrainRequest(run, 1, deadline=start + slot * (1 + place // n_workers), insist=not (place or self.done))
                for place, run in enumerate(of_run)
            ]
        )
        waiting, before = list(arms), -1
        while waiting and before < (before := sum(run.epochs for run in of_run)):
            seconds = (deadline - time.monotonic()) * min(1.0, context.executor.n_workers / len(waiting))
            requests = [replace(request, seconds=seconds, deadline=deadline) for request in waiting]
            train_and_collect(context, requests, lambda request: self._collect(of_run[request.run], request.run))
            waiting = [request for request in waiting if request.is_open]
        unfinished = [request.run for request in arms if not is_finished(request)]
        if unfinished and keep_unfinished:
            for request in waiting:
                self._collect(arms[request], request.run)
            self.cut, self.epochs = True, max(1, int(np.median([run.epochs for run in unfinished])))
        elif unfinished:  # the runs that stop soonest are no fair sample of the seed
            for run, arm in of_run.items():
                arm.outcomes.pop(run.spec.repeat, None)
        return not unfinished

    def _collect(self, arm: Arm, run: Run) -> None:
        if not has_model(run):
            arm.failures[run.spec.repeat] = why_no_model(run)
            return
        context = self.context
        seen = distinct_sample(run.spec.fold.train, min(max(_FEW_ROWS, len(self.rows)), _MANY_ROWS))
        outputs, companion = context.learner.outputs(run, self.rows), companion_metric(context.metric)
        val, problem = run.spec.fold.val, context.problem
        assert run.outputs is not None
        threshold = context.metric.best_threshold(problem.y[val], run.outputs, problem.weights(val))  # as tune does
        arm.outcomes[run.spec.repeat] = ScoredRun(
            Curves.of(run),
            run.objective,
            context.scored(self.rows, outputs, threshold=threshold),
            problem.target.decode(outputs, threshold),
            context.evaluator.score(companion, self.rows, outputs, threshold) if companion else math.nan,
            context.evaluator.score(context.metric, seen, context.learner.outputs(run, seen), threshold),
            run.seconds,
        )
        self.done += 1
        self.bar.update(self.done / self.expected_runs, f"{self.done} runs")

    def _has_diverged(self, arm: Arm, best: Arm) -> bool:
        """Whether it lost a seed or scores on another scale, where no interval shows that it is worse."""
        if not arm.outcomes or len(arm.failures) > len(best.failures):
            return True
        context, scale = self.context, max(abs(best.score.value), self.context.metric.greater_is_better)
        limit = context.metric.sign * best.score.value + _DIVERGED * scale
        if context.problem.target.kind != "custom":  # a model that merely learned little is no worse than a guess
            guess = context.evaluator.score(context.metric, self.rows, context.guess(self.rows))
            limit = max(limit, context.metric.sign * guess + abs(guess))
        return bool(context.metric.sign * arm.score.value > limit)

    def _verdict(self, arm: Arm, best: Arm, train_score: float) -> str:
        """What most seeds' curves show. Empty for a model that has none."""
        if not arm.outcomes or not self.context.learner.traits.has_epochs:
            return "" if arm.outcomes else "no model"
        if self._has_diverged(arm, best):
            return "unstable"
        verdict, metric = Counter(map(_verdict_of, arm.curves)).most_common(1)[0][0], self.context.metric
        # Curves can look well and still end far from what another arm shows to be possible.
        perfect = metric.bounds[metric.greater_is_better]
        error = abs(best.score.value - (perfect if math.isfinite(perfect) else 0))
        behind = best.gain_over(arm)
        if verdict == "healthy" and behind.value > _FAR_BEHIND * error and behind.low > 0:
            return "underfits" if metric.sign * (train_score - best.score.value) > 0 else "overfits"
        return verdict


def _verdict_of(curves: Curves) -> str:
    if curves.stop == "diverged":
        return "unstable"
    findings = diagnose_history(curves.train_loss, curves.val_loss)
    if findings.doubt:
        return "too short"
    return next((_VERDICTS[each.code] for each in findings if each.code in _VERDICTS), "healthy")
