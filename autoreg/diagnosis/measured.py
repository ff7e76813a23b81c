"""The evidence that only `diagnose` has: the user's own settings, and what further trainings and probes measure."""

from functools import cached_property

import numpy as np

from autoreg.core.metrics import default_metric
from autoreg.data.folds import Fold
from autoreg.data.inputs import Rows
from autoreg.diagnosis.data_rules import label_ranks
from autoreg.diagnosis.evidence import FEWEST_ROWS, Evidence, out_of_sample, some
from autoreg.diagnosis.fit_rules import Calibration, GainsOverGuess, Network, overconfident
from autoreg.diagnosis.hypothesis import Hypothesis, RemedyEffect
from autoreg.diagnosis.model_rules import SuppliedWeights, supplied_statistics
from autoreg.diagnosis.ranking import rank
from autoreg.diagnosis.reference import reference_outputs
from autoreg.diagnosis.registry import DIAGNOSES, SETTINGS
from autoreg.diagnosis.trials import RemedyTrials
from autoreg.learners.calibration import with_temperature
from autoreg.training.requests import TrainRequest

AFTER_REMEDIES = {"dead_at_end", "doubling", "calibration", "references", "over_guess", "predictions"}
"""A rule that needs any of these waits until the other rules' remedies have been tried."""
_SAMPLE_ROWS, _SAMPLING_SHARE = 2000, 0.02


class TrainingEvidence(Evidence):
    def __init__(
        self,
        trials: RemedyTrials,
        hypotheses: list[tuple[str, Hypothesis]],
        supplied: SuppliedWeights | None,
        *,
        finished: bool,
        is_built_in: bool,
    ) -> None:
        context, run, training = trials.context, trials.baseline, trials.context.options.training
        affordable = _SAMPLING_SHARE * context.seconds_left / max(context.learner.traits.seconds_per_row, 2e-5)
        runs = [run] if finished and run.outputs is not None else []
        super().__init__(context, runs, trials.loss, max(FEWEST_ROWS, min(_SAMPLE_ROWS, affordable)))
        self.trials, self.hypotheses, self.supplied, self.model_info = trials, hypotheses, supplied, trials.model_info
        self.run = run if runs or run.stop == "diverged" else None
        # Only autoreg trains the built-in network, and it standardises the target.
        self.raw_target = self.y if trials.model_info.standardised_target and not is_built_in else None
        self.dead_at_start = self.inspector.dead_units(None)
        self.dead_at_end = self.inspector.dead_units(run) if runs and trials.has_time() else None
        own, curves = (
            {name: each.own for name, each in context.learner.tunables.parameters.items()},
            self.curves_of(run),
        )
        self.estimator = None if curves else own
        """An estimator's own settings."""
        self.network = None
        if curves and self.run:
            own |= {"max_epochs": training.max_epochs, "patience": training.patience}
            self.network = Network(curves, own, trials.model_info, scheduled=training.scheduler is not None)

    def is_explained(self, code: str) -> bool:
        """Settings explain one another only once all of them have been tried, so they do not count here."""
        faults = (each.code for each in rank(self.hypotheses, self.trials.outcomes) if each.severity != "info")
        return any(code in DIAGNOSES[cause].explains for cause in faults if cause not in SETTINGS)

    @cached_property
    def recomputed(self) -> RemedyEffect | None:
        """What measuring BatchNorm's statistics again gains."""
        network, trials = self.network, self.trials
        if not (network and self.runs and network.model_info.batch_norms):
            return None
        has_cause = network.model_info.dropout_into_norm or network.own.get("batch_size", 64) < 16
        if has_cause or (self.supplied and supplied_statistics(self.supplied)):
            return None
        outputs = self.inspector.outputs(trials.baseline, trials.rows, "recomputed")
        return None if outputs is None else trials.compare(outputs)

    @property
    def doubling(self) -> RemedyEffect | None:
        """What the second half of the training rows gained."""
        if not (self.fit and self.fit.lacks_rows) or self.is_explained("needs_more_data"):
            return None
        run, fold = self.runs[0], self.runs[0].spec.fold
        half = run.afresh(fold=Fold(some(fold.train, max(2, len(fold.train) // 2)), fold.val))
        self.trials.train([self.trials.request(half)])
        if half.outputs is None or self.trials.out_of_time:
            return None
        return self.trials.compare(self.validated[1], half.outputs)

    @cached_property
    def calibration(self) -> Calibration | None:
        return _calibration(self.trials, self.validated[1])

    @cached_property
    def _reference_outputs(self) -> dict[str, np.ndarray]:
        inputs = self.inputs
        if inputs is None or self.target.kind in ("tokens", "custom") or len(inputs) < 20:
            return {}
        new = self.inspector.inputs(self.trials.rows)
        if new is None or new.shape[1:] != inputs.shape[1:]:
            return {}
        return reference_outputs(self.target, inputs, self.y, new)

    @property
    def _fits_well(self) -> bool:
        return self.target.kind == "custom" or not self.fit or self.fit.val_loss < 0.2 * self.fit.guess_loss

    @property
    def references(self) -> dict[str, RemedyEffect] | None:
        """What each reference model gains over the user's. An overconfident model's high loss is no poor fit."""
        found = self.calibration and overconfident(self.calibration)
        if self._fits_well or (found and rank([("overconfident", found)])[0].severity != "info"):
            return None
        return {name: self.trials.compare(outputs) for name, outputs in self._reference_outputs.items()}

    @property
    def over_guess(self) -> GainsOverGuess | None:
        trials, rows = self.trials, self.trials.rows
        if not self.fit or self._fits_well or self.beats_chance() or trials.baseline.stop == "diverged":
            return None
        every = [self.validated[1], *trials.outputs, *self._reference_outputs.values()]
        gains = [self.gain_over_guess(rows, outputs, self.loss) for outputs in every]
        if all(gain.value <= 0.05 * abs(self.fit.guess_loss) for gain in gains) and self._has_weak_signal():
            return None
        others = ", nor a linear model, nor nearest neighbours" if self._reference_outputs else ""
        tried = f"neither your model{',' * bool(others)} nor any remedy{others}"
        return GainsOverGuess(gains, self.fit.guess_loss, len(rows), tried, self.fit.rows >= 100)

    def _has_weak_signal(self) -> bool:
        """The validation rows may be too few to show one, so each half of the training rows predicts the other."""
        if not self._reference_outputs or (half := len(self.rows) // 2) < 20:
            return False
        inputs, rows, parts = np.asarray(self.inputs), self.rows, (slice(half), slice(half, None))
        first, second = (
            reference_outputs(self.target, inputs[seen], self.problem.y[rows[seen]], inputs[new])
            for new, seen in (parts, parts[::-1])
        )
        least = 0.01 * abs(self.context.evaluator.score(self.loss, rows, self.context.guess(rows)))
        return any(self.gain_over_guess(rows, np.r_[first[n], second[n]], self.loss).value > least for n in first)

    def _predicted(self) -> tuple[Rows, np.ndarray]:
        """The validation rows and then, if wrong labels could show there, the training rows."""
        run, (val, outputs), train = self.runs[0], self.validated, self.runs[0].spec.fold.train
        if self.fit and self.fit.gap < 0.03:
            return np.r_[val, train], np.r_[outputs, self.context.learner.outputs(run, train)]
        if (
            self.is_explained("label_noise")
            or (label_ranks(self.problem.y[val], outputs)[0] > 0).sum() <= len(val) / 60
        ):
            return val, outputs
        units = self.problem.split.units[train]
        halves = [train[side] for side in (units <= np.median(units), units > np.median(units))]
        others = [run.afresh(fold=Fold(np.setdiff1d(np.r_[train, val], half), half)) for half in halves if len(half)]
        epochs = min(run.epochs, 2 * run.best_epoch)
        self.trials.train([TrainRequest(other, epochs, deadline=self.trials.deadline) for other in others])
        return out_of_sample([run, *others])


def _calibration(trials: RemedyTrials, outputs: np.ndarray) -> Calibration | None:
    context, rows = trials.context, trials.rows
    if context.problem.target.kind != "classes" or trials.loss.loss:
        return None
    scaled = {each: with_temperature(outputs.clip(1e-12), 1 / each) for each in (1.25, 1.5, 2, 3, 5, 8, 12, 20)}
    best = min(scaled, key=lambda each: context.evaluator.score(trials.loss, rows, scaled[each]))
    accuracy = float((outputs.argmax(1) == context.problem.y[rows]).mean())
    return Calibration(float(outputs.max(1).mean()), accuracy, best, trials.compare(scaled[best], outputs))


def measure_supplied(trials: RemedyTrials, *, knows_rows: bool) -> SuppliedWeights | None:
    """None unless the weights have been trained for this task."""
    inspector, rows, model_info = trials.inspector, trials.rows, trials.model_info
    if not (model_info.pretrained or knows_rows) or (in_eval := inspector.outputs(None, rows, "eval")) is None:
        return None
    if trials.guess is not None and not _is_trained(trials, knows_rows=knows_rows):
        return None
    as_supplied = inspector.outputs(None, rows, "train") if model_info.in_train_mode else None
    recomputed = inspector.outputs(None, rows, "recomputed")
    return SuppliedWeights(
        model_info,
        None if as_supplied is None else trials.compare(in_eval, as_supplied),
        None if recomputed is None else trials.compare(recomputed, in_eval),
    )


def _is_trained(trials: RemedyTrials, *, knows_rows: bool) -> bool:
    """Random weights can be right by luck, but their loss stays near a guess's. Bad statistics can hide training."""
    context, inspector = trials.context, trials.inspector
    rows, metric = some(context.problem.split.train, 256), default_metric(context.problem.target)
    guess = context.evaluator.score(metric, rows, context.guess(rows))
    both = inspector.outputs(None, rows, "eval"), inspector.outputs(None, rows, "recomputed")
    loss = min(context.evaluator.score(metric, rows, outputs) for outputs in both if outputs is not None)
    return loss < 0.92 * guess or (knows_rows and loss > 1.2 * guess)
