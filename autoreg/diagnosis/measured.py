"""The evidence that only `diagnose` has: the user's own settings, and what further trainings and probes measure."""

from functools import cached_property

import numpy as np

from autoreg.core.metrics import default_metric
from autoreg.data.folds import Fold
from autoreg.data.inputs import Rows
from autoreg.diagnosis.data_rules import Predictions
from autoreg.diagnosis.evidence import FEWEST_ROWS, Evidence, out_of_sample, some
from autoreg.diagnosis.fit_rules import Calibration, Estimator, GainsOverGuess, Network, overconfident
from autoreg.diagnosis.hypothesis import MinGain, RemedyEffect
from autoreg.diagnosis.label_rules import label_ranks
from autoreg.diagnosis.model_rules import SuppliedWeights, supplied_statistics
from autoreg.diagnosis.ranking import rank
from autoreg.diagnosis.reference import LINEAR, TREES, is_linear, out_of_bag, reference_outputs
from autoreg.diagnosis.registry import DIAGNOSES, SETTINGS, Checked
from autoreg.diagnosis.trials import RemedyTrials
from autoreg.learners.calibration import with_temperature
from autoreg.training.requests import TrainRequest

AFTER_REMEDIES = {"dead_at_end", "doubling", "calibration", "references", "trees", "over_guess", "predictions"}
"""A rule that needs any of these waits until the other rules' remedies have been tried."""
_TEMPERATURES = (1.25, 1.5, 2, 3, 5, 8, 12, 20)
_SAMPLE_ROWS, _SAMPLING_SHARE = 2000, 0.02


class TrainingEvidence(Evidence):
    def __init__(
        self,
        trials: RemedyTrials,
        checked: list[Checked],
        supplied: SuppliedWeights | None,
        *,
        finished: bool,
        is_built_in: bool,
    ) -> None:
        context, run, training = trials.context, trials.baseline, trials.context.options.training
        affordable = _SAMPLING_SHARE * context.seconds_left / max(context.learner.traits.seconds_per_row, 2e-5)
        runs = [run] if finished and run.outputs is not None else []
        super().__init__(context, runs, trials.loss, max(FEWEST_ROWS, min(_SAMPLE_ROWS, affordable)))
        self.trials, self.checked, self.supplied = trials, checked, supplied
        self.model_info = trials.model_info if self.is_network else None
        self.run = run if runs or run.stop == "diverged" else None
        # Only autoreg trains the built-in network, and it standardises the target.
        self.raw_target = self.y if trials.model_info.standardised_target and not is_built_in else None
        self.dead_at_start = self.inspector.dead_units(None) if self.is_network else None
        self.dead_at_end = self.inspector.dead_units(run) if runs and trials.has_time() else None
        own = {name: each.own for name, each in context.learner.tunables.parameters.items()}
        self.estimator = None if self.is_network else Estimator(own, trials.model_info)
        self.network = None
        if self.run and (curves := self.curves_of(run)):
            own |= {"max_epochs": training.max_epochs, "patience": training.patience}
            self.network = Network(curves, own, trials.model_info, scheduled=training.scheduler is not None)

    def is_explained(self, code: str) -> bool:
        """Settings explain one another only once all of them have been tried, so they do not count here."""
        faults = (each.code for each in rank(self.checked, self.trials.outcomes) if each.severity != "info")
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
        if not (self.fit and self.fit.may_lack_rows) or self.is_explained("needs_more_data"):
            return None
        # Few rows train quickly, and one fold of them is too few to show the slope.
        run, folds = self.runs[0], self.problem.split.folds[: 4 if self.fit.has_few_rows else 1]
        wholes = [run, *(run.afresh(fold=fold) for fold in folds[1:])]
        halves = [run.afresh(fold=Fold(some(each.train, max(2, len(each.train) // 2)), each.val)) for each in folds]
        self.trials.train([self.trials.request(each) for each in (*wholes[1:], *halves)])
        if any(each.outputs is None for each in (*wholes, *halves)) or self.trials.out_of_time:
            return None
        rows, outputs = out_of_sample(wholes)
        return self.trials.compare(outputs, out_of_sample(halves)[1], rows)

    @cached_property
    def calibration(self) -> Calibration | None:
        return _calibration(self.trials, *self.validated)

    @cached_property
    def _reference_outputs(self) -> dict[str, np.ndarray]:
        inputs = self.inputs
        if inputs is None or self.target.kind in ("tokens", "custom") or len(inputs) < 20:
            return {}
        new = self.inspector.inputs(self.trials.rows)
        if new is None or new.shape[1:] != inputs.shape[1:]:
            return {}
        return reference_outputs(self.target, inputs, self.y, new, with_trees=self._is_linear)

    @cached_property
    def _is_linear(self) -> bool:
        if self.inputs is None or self.target.kind in ("tokens", "custom"):
            return False
        return is_linear(self.target, self.inputs, self.context.learner.outputs(self.runs[0], self.rows))

    @cached_property
    def _cross_predicted_references(self) -> dict[str, np.ndarray]:
        """For `rows`. The validation rows may be too few to show a gain, so the training rows predict one another."""
        if not self._reference_outputs or len(self.rows) < 40:
            return {}
        x, with_trees = np.asarray(self.inputs), self._is_linear
        parts = [
            reference_outputs(
                self.target, np.delete(x, new, 0), np.delete(self.y, new, 0), x[new], with_trees=with_trees
            )
            for new in np.array_split(np.arange(len(x)), 3)
        ]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    @property
    def trees(self) -> RemedyEffect | None:
        """What trees gain over a linear model, if they also beat its remedies and a ridge regression."""
        if not self._is_linear or not (references := self._reference_outputs):
            return None
        trials = self.trials
        every = references[TREES], references[LINEAR], self.validated[1], *trials.outputs
        loss, *others = (self.context.evaluator.score(self.loss, trials.rows, each) for each in every)
        if loss > 0.95 * min(others) or not (crossed := self._cross_predicted_references):
            return None
        own = np.r_[self.validated[1], self.context.learner.outputs(self.runs[0], self.rows)]
        effect = trials.compare(np.r_[references[TREES], crossed[TREES]], own, np.r_[trials.rows, self.rows])
        return effect if effect.clears(MinGain(0.12, 0.02)) else None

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
        size = abs(self.fit.guess_loss)
        if any(gain.value > 0.05 * size for gain in gains) or any(
            self.gain_over_guess(self.rows, outputs, self.loss).value > 0.01 * size
            for outputs in self._cross_predicted_references.values()
        ):
            return None
        others = ", nor a linear model, nor nearest neighbours" if self._reference_outputs else ""
        tried = f"neither your model{',' * bool(others)} nor any remedy{others}"
        return GainsOverGuess(gains, self.fit.guess_loss, len(rows), tried, self.fit.rows >= 100)

    @property
    def _may_have_wrong_labels(self) -> bool:
        val, outputs = self.validated
        mistakes = (label_ranks(self.problem.y[val], outputs)[0] > 0).sum()
        return mistakes > len(val) / 60 and not self.is_explained("label_noise")

    @property
    def with_forest(self) -> Predictions | None:
        """For a sample of the `predictions` of two classes, their mean with a forest's."""
        if not (own := self.predictions) or self.target.n_outputs != 2 or not self._may_have_wrong_labels:
            return None
        sample = some(np.arange(len(own.rows)), min(_SAMPLE_ROWS, 2 * len(self.rows)))
        rows = own.rows[sample]
        if not self.trials.has_time() or (inputs := self.inspector.inputs(rows)) is None:
            return None
        outputs = (own.outputs[sample] + out_of_bag(inputs, self.problem.y[rows])) / 2
        return Predictions(rows, outputs, held_out=0, has_own_threshold=False)

    def _predicted(self) -> tuple[Rows, np.ndarray]:
        """The validation rows and then, if wrong labels could show there, the training rows."""
        run, (val, outputs), train = self.runs[0], self.validated, self.runs[0].spec.fold.train
        if self.fit and self.fit.gap < 0.03:
            return np.r_[val, train], np.r_[outputs, self.context.learner.outputs(run, train)]
        if not self._may_have_wrong_labels:
            return val, outputs
        units = self.problem.split.units[train]
        halves = [train[side] for side in (units <= np.median(units), units > np.median(units))]
        others = [run.afresh(fold=Fold(np.setdiff1d(np.r_[train, val], half), half)) for half in halves if len(half)]
        epochs = min(run.epochs, 2 * run.best_epoch)
        self.trials.train([TrainRequest(other, epochs, deadline=self.trials.deadline) for other in others])
        return out_of_sample([run, *others])


def _calibration(trials: RemedyTrials, rows: Rows, outputs: np.ndarray | None) -> Calibration | None:
    context = trials.context
    has_custom_loss = trials.loss.loss and trials.model_info.loss is None
    if outputs is None or context.problem.target.kind != "classes" or has_custom_loss:
        return None
    scaled = {each: with_temperature(outputs.clip(1e-30), 1 / each) for each in _TEMPERATURES}
    best = min(scaled, key=lambda each: context.evaluator.score(trials.loss, rows, scaled[each]))
    hits = outputs.argmax(1) == context.problem.y[rows]
    return Calibration(outputs.max(1), hits, best, trials.compare(scaled[best], outputs, rows))


def measure_supplied(trials: RemedyTrials, *, knows_rows: bool) -> SuppliedWeights | None:
    """None unless the weights have been trained for this task."""
    inspector, rows, model_info = trials.inspector, trials.rows, trials.model_info
    if not (model_info.pretrained or knows_rows) or (in_eval := inspector.outputs(None, rows, "eval")) is None:
        return None
    if trials.guess is not None and not _is_trained(trials, knows_rows=knows_rows):
        return None
    as_supplied = inspector.outputs(None, rows, "train") if model_info.in_train_mode else None
    recomputed = inspector.outputs(None, rows, "recomputed")
    # Unless the user held some rows out, the weights are as likely to have seen one row as another.
    problem = trials.context.problem
    more = rows if "val" in problem.sizes else some(np.r_[rows, problem.split.train], _SAMPLE_ROWS)
    return SuppliedWeights(
        model_info,
        None if as_supplied is None else trials.compare(in_eval, as_supplied),
        None if recomputed is None else trials.compare(recomputed, in_eval),
        _calibration(trials, more, inspector.outputs(None, more, "eval")),
    )


def _is_trained(trials: RemedyTrials, *, knows_rows: bool) -> bool:
    """Random weights can be right by luck, but their loss stays near a guess's. Bad statistics can hide training."""
    context, inspector = trials.context, trials.inspector
    rows, metric = some(context.problem.split.train, 256), default_metric(context.problem.target)
    guess = context.evaluator.score(metric, rows, context.guess(rows))
    both = inspector.outputs(None, rows, "eval"), inspector.outputs(None, rows, "recomputed")
    tried = [outputs for outputs in both if outputs is not None]
    loss = min(context.evaluator.score(metric, rows, outputs) for outputs in tried)
    if context.problem.target.kind == "classes" and loss >= 0.92 * guess:  # and so can too much confidence
        cooler = (with_temperature(tried[0].clip(1e-30), 1 / each) for each in _TEMPERATURES)
        if min(context.evaluator.score(metric, rows, outputs) for outputs in cooler) < 0.85 * guess:
            return True
    return loss < 0.92 * guess or (knows_rows and loss > 1.2 * guess)
