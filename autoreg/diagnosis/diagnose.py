"""`diagnose`: look at the model and the data, train as the user does, then try the remedies."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from autoreg.core.errors import InputError
from autoreg.core.exclusive import exclusive
from autoreg.core.metrics import default_metric
from autoreg.core.options import Options
from autoreg.data.folds import Fold
from autoreg.diagnosis import data_rules, evidence, fit_rules, model_rules, remedies
from autoreg.diagnosis.curves import curves_of
from autoreg.diagnosis.data_rules import label_ranks
from autoreg.diagnosis.findings import Findings
from autoreg.diagnosis.fit_rules import Fit, Network
from autoreg.diagnosis.reference import reference_outputs
from autoreg.diagnosis.trials import Trials
from autoreg.diagnosis.verdicts import SETTINGS, SYMPTOMS, Suspicion, conclude
from autoreg.learners.calibration import with_temperature
from autoreg.learners.dispatch import repairs_to_run
from autoreg.learners.inspector import Inspector, ModelInfo
from autoreg.learners.runs import Run
from autoreg.report.progress import open_progress
from autoreg.training.context import Context, set_up
from autoreg.training.requests import TrainRequest

_OPTIONS = ("training", "metric", "timeout", "weights", "n_jobs", "device", "seed", "progress")
_SAMPLE_ROWS, _SAMPLING_SHARE = 2000, 0.02


@exclusive()
def diagnose(model: Any, data: Any, **options: Any) -> Findings:
    """Say what is wrong with a model as you train it, and what to try first. Remedies are tried before they are given.

    Args:
        model: As for `tune`. Trained weights are examined as they are, too.
        data: As for `tune`.
        **options: `tune`'s `training`, `metric`, `timeout`, `weights`, `n_jobs`, `device`, `seed` and `progress`.

    Returns:
        A list of `Finding`s, causes before symptoms.
    """
    checked = Options.of(options)
    if foreign := [name for name, value in options.items() if name not in _OPTIONS and value is not None]:
        raise InputError(f"diagnose searches nothing, so it has no use for {foreign[0]}. Leave it out.")
    with open_progress("diagnose", shown=checked.progress) as bar:
        context, suspicions, notes = _admit(model, data, checked)
        with context.workers():
            return _Examination(context, data, suspicions, notes, has_own_loop=not isinstance(model, str)).run(
                bar.update
            )


def _admit(model: Any, data: Any, options: Options) -> tuple[Context, list[Suspicion | None], list[str]]:
    """Set up what `tune` would refuse: trained weights, and a model whose flaw keeps it from running."""
    try:
        return _with_supplied_weights(model, data, options)
    except InputError:
        for flaw, variant in repairs_to_run(model, options.training):
            with suppress(InputError):
                context, found, notes = _with_supplied_weights(variant.model, data, options)
                found += [model_rules.batch_dependence(flaw), model_rules.untrained_parameters(flaw)]
                return context, found, [*notes, "The model cannot train as it is, so a mended copy was examined."]
        raise


def _with_supplied_weights(
    model: Any, data: Any, options: Options
) -> tuple[Context, list[Suspicion | None], list[str]]:
    try:
        context, knows_rows = set_up(model, data, options), False
    except InputError as refusal:
        if options.weights != "auto":
            raise
        try:
            context, knows_rows = set_up(model, data, replace(options, weights="keep")), True
        except InputError:
            raise refusal from None
    with context.workers(alone=True):
        found, trained = _examine_supplied(context, data, knows_rows=knows_rows)
    if not trained or options.weights != "auto" or "val" in context.problem.sizes:
        return context, found, []
    note = (
        "The supplied weights already predict this data, so they were examined as they are, and training was judged "
        'from fresh ones. Pass weights="keep" or Data(train, val=...) to train on from yours.'
    )
    return replace(set_up(model, data, replace(options, weights="reset")), started=context.started), found, [note]


def _examine_supplied(context: Context, data: Any, *, knows_rows: bool) -> tuple[list[Suspicion | None], bool]:
    """Faults that show at inference, and whether the weights have been trained for this task."""
    inspector, rows = context.inspector(), context.problem.split.val
    model_info = inspector.model_info()
    if not (model_info.pretrained or knows_rows) or (in_eval := inspector.outputs(None, rows, "eval")) is None:
        return [], False
    trials, renewed = _trials(context, data, model_info), inspector.outputs(None, rows, "renewed")
    if not (trials.guess is None or _is_trained(context, inspector, knows_rows=knows_rows)):
        return [], False
    found = []
    if model_info.in_train_mode and (as_supplied := inspector.outputs(None, rows, "train")) is not None:
        found.append(model_rules.left_in_train_mode(model_info, trials.compare(in_eval, as_supplied)))
    if renewed is not None:
        found.append(
            model_rules.batchnorm_mismatch(model_info, trials.compare(renewed, in_eval), "the supplied weights")
        )
    return found, trials.guess is not None


def _is_trained(context: Context, inspector: Inspector, *, knows_rows: bool) -> bool:
    """Random weights can be right by luck, but their loss stays near a guess's. Bad statistics can hide training."""
    rows, metric = evidence.some(context.problem.split.train, 256), default_metric(context.problem.target)
    guess = context.evaluator.score(metric, rows, context.guess(rows))
    both = inspector.outputs(None, rows, "eval"), inspector.outputs(None, rows, "renewed")
    loss = min(context.evaluator.score(metric, rows, outputs) for outputs in both if outputs is not None)
    return loss < 0.92 * guess or (knows_rows and loss > 1.2 * guess)


def _trials(context: Context, data: Any, model_info: ModelInfo) -> Trials:
    metric, loss, target = context.evaluator.objective, context.evaluator.loss, context.problem.target
    if model_info.loss and model_rules.loss_mismatch(
        model_info, target
    ):  # a loss that is misused cannot judge its own cure
        metric, loss = context.metric, default_metric(target)
    inspector = context.inspector()
    return Trials(context, data, inspector, loss if metric.name == loss.name else metric, loss)


@dataclass
class _Examination:
    context: Context
    data: Any
    suspicions: list[Suspicion | None]
    notes: list[str]
    has_own_loop: bool
    """False for the built-in network, which only autoreg trains."""

    def __post_init__(self) -> None:
        self.problem = self.context.problem
        self.inspector = self.context.inspector()
        self.model_info = self.inspector.model_info()
        affordable = (
            _SAMPLING_SHARE * self.context.seconds_left / max(self.context.learner.traits.seconds_per_row, 2e-5)
        )
        self.sampler = evidence.RowSamples(self.problem, self.inspector, int(max(50, min(_SAMPLE_ROWS, affordable))))
        self.trials = _trials(self.context, self.data, self.model_info)
        self.baseline = self.trials.baseline

    def run(self, progress: Callable[[float, str], None]) -> Findings:
        progress(0, "training as you do")
        finished = self.trials.train_baseline()
        progress(0.25, "checking the model and the data")
        self._add(self._before_training())
        if self.baseline.stop == "diverged" and self.baseline.outputs is None:
            self._add(self._without_a_model())
        elif finished:
            progress(0.4, "trying remedies")
            self._after_training()
        return self._findings(finished)

    def _add(self, suspicions: Iterable[Suspicion | None], others: Iterable[Run] = ()) -> None:
        """Take these suspicions on, and try the remedies of those that no cause explains yet."""
        open_ones = []
        for each in filter(None, suspicions):
            self.suspicions.append(each)
            if not self._is_explained(each.code):
                open_ones.append(each)
                for repair in (remedy.repair for remedy in each.remedies if remedy.repair):
                    self.trials.try_repair(repair)
        # Settings explain one another only once all of them have been tried.
        self.trials.try_settings((remedy for each in open_ones for remedy in each.remedies), others)

    def _faults(self) -> list[str]:
        return [each.code for each in conclude(self.suspicions, self.trials.outcomes) if each.severity != "info"]

    def _has(self, code: str) -> bool:
        return code in self._faults()

    def _is_explained(self, code: str) -> bool:
        return any(code in SYMPTOMS[cause] for cause in self._faults() if cause not in SETTINGS)

    def _before_training(self) -> Iterable[Suspicion | None]:
        problem, y = self.problem, self.problem.y[self.sampler.train]
        yield from model_rules.model_suspicions(self.model_info, problem.target, y)
        yield from evidence.copies(problem)
        yield evidence.leak(self.sampler)
        yield evidence.scale(self.sampler)
        yield data_rules.unscaled_target(y) if self.model_info.standardised_target and self.has_own_loop else None
        yield model_rules.dead_units(self.inspector.dead_units(None), from_start=True)

    def _without_a_model(self) -> list[Suspicion | None]:
        if not self.context.learner.traits.has_epochs:
            return [Suspicion("unstable", "Its predictions are not finite.", [remedies.LOWER_RATE], "error")]
        unknown = Fit(train_loss=np.nan, val_loss=np.nan, guess_loss=np.nan, accuracies=None, rows=0)
        return [fit_rules.unstable(self._network(unknown))]

    def _after_training(self) -> None:
        context, run, trials, rows = self.context, self.baseline, self.trials, self.sampler.train
        if run.outputs is None:
            return
        fit = evidence.fit_of(context, trials.loss, run, rows, context.learner.outputs(run, rows))
        self._add([evidence.shift(self.sampler, fit, run), self._statistics()])
        half = context.baseline(Fold(evidence.some(run.spec.fold.train, max(2, fit.rows // 2)), run.spec.fold.val))
        hungry = fit_rules.needs_more_data(fit) is not None and not self._is_explained("needs_more_data")
        if context.learner.traits.has_epochs:
            self._add(fit_rules.network_suspicions(self._network(fit)), [half] * hungry)
        else:
            self._add(fit_rules.estimator_suspicions(fit, self._own(), self.model_info), [half] * hungry)
        if half.outputs is not None and not trials.out_of_time:
            self._add([fit_rules.needs_more_data(fit, doubling=trials.compare(run.outputs, half.outputs))])
        if trials.has_time():
            self._add([self._confidence(), self._died()])
            self._add(self._signal(fit))
            self._add(self._classes(fit))

    def _own(self) -> dict[str, Any]:
        return {name: each.own for name, each in self.context.learner.tunables.parameters.items()}

    def _network(self, fit: Fit) -> Network:
        training, run = self.context.options.training, self.baseline
        own = self._own() | {"max_epochs": training.max_epochs, "patience": training.patience}
        train, val = curves_of(np.array(run.train_loss), np.array(run.val_loss))
        return Network(
            fit=fit, train=train, val=val, own=own, model_info=self.model_info, scheduled=training.scheduler is not None
        )

    def _statistics(self) -> Suspicion | None:
        model_info = self.model_info
        if not model_info.batch_norms or any(each and each.code == "batchnorm_mismatch" for each in self.suspicions):
            return None
        if model_info.dropout_into_norm or self._own().get("batch_size", 64) < 16:
            return None  # each spoils the statistics, and is tried as the cause
        renewed = self.inspector.outputs(self.baseline, self.trials.rows, "renewed")
        if renewed is None:
            return None
        outcome = self.trials.compare(renewed)
        if model_info.dropout_before_norm:
            return model_rules.dropout_shifts_statistics(model_info, outcome)
        return model_rules.batchnorm_mismatch(model_info, outcome, "the best weights of your training")

    def _signal(self, fit: Fit) -> Iterable[Suspicion | None]:
        trials = self.trials
        if trials.guess is None or fit.val_loss < 0.2 * fit.guess_loss:
            return
        tried, has_epochs = "neither your model nor any remedy", self.context.learner.traits.has_epochs
        for name, outputs in self._references().items():
            trials.outputs.append(outputs)
            tried = "neither your model, nor any remedy, nor a linear model, nor nearest neighbours"
            if not self._has("overconfident"):  # then a high loss need not mean a poor fit
                yield fit_rules.beaten_by_reference(fit, trials.compare(outputs), name, is_network=has_epochs)
        knows = evidence.labels_beat_chance(self.problem, trials.rows, outputs=np.asarray(self.baseline.outputs))
        if knows or trials.out_of_time or self.baseline.stop == "diverged":
            return
        found = fit_rules.no_signal(
            trials.gains_over_guess(), fit.guess_loss, len(trials.rows), tried, sure=fit.rows >= 100
        )
        yield found if found and not self._weak_signal() else None

    def _weak_signal(self) -> bool:
        """The validation rows may be too few to show one, so each half of the training rows predicts the other."""
        context, inputs, rows, loss = self.context, self.sampler.inputs, self.sampler.train, self.trials.loss
        if inputs is None or self.problem.target.kind == "tokens" or (half := len(rows) // 2) < 20:
            return False
        parts = slice(half), slice(half, None)
        first, second = (
            reference_outputs(self.problem.target, inputs[seen], self.problem.y[rows[seen]], inputs[new])
            for new, seen in (parts, parts[::-1])
        )
        guess = context.scored(rows, context.guess(rows), loss)
        gains = (context.scored(rows, np.r_[first[name], second[name]], loss).gain_over(guess) for name in first)
        return any(gain.value > 0.01 * abs(guess.value) for gain in gains)

    def _references(self) -> dict[str, np.ndarray]:
        inputs, rows, target = self.sampler.inputs, self.sampler.train, self.problem.target
        if inputs is None or target.kind == "tokens" or len(rows) < 20:
            return {}
        new = self.inspector.inputs(self.trials.rows)
        if new is None or new.shape[1:] != inputs.shape[1:]:
            return {}
        return reference_outputs(target, inputs, self.problem.y[rows], new)

    def _classes(self, fit: Fit) -> list[Suspicion | None]:
        problem, run, learner = self.problem, self.baseline, self.context.learner
        if problem.target.kind != "classes" or run.outputs is None:
            return []
        y = problem.y[run.spec.fold.val]
        if fit.gap < 0.03:  # it has not memorised its training rows, so they are evidence too
            rows, outputs = (
                np.r_[run.spec.fold.val, run.spec.fold.train],
                np.r_[run.outputs, learner.outputs(run, run.spec.fold.train)],
            )
        elif self._is_explained("label_noise") or (label_ranks(y, run.outputs)[0] > 0).sum() <= len(y) / 60:
            rows, outputs = run.spec.fold.val, run.outputs
        else:
            rows, outputs = self._cross_predicted()
        return evidence.class_suspicions(self.context, rows, outputs, len(y))

    def _cross_predicted(self) -> tuple[np.ndarray, np.ndarray]:
        """The validation rows and then the training rows, each with the outputs of a model that never saw it."""
        run, has_epochs = self.baseline, self.context.learner.traits.has_epochs
        units, everything = self.problem.split.units[run.spec.fold.train], np.r_[run.spec.fold]
        halves = [run.spec.fold.train[side] for side in (units <= np.median(units), units > np.median(units))]
        others = [self.context.baseline(Fold(np.setdiff1d(everything, half), half)) for half in halves if len(half)]
        epochs = min(run.epochs, 2 * run.best_epoch) if has_epochs else run.epochs
        self.trials.train([TrainRequest(other, epochs, deadline=self.trials.deadline) for other in others])
        done = [(each.spec.fold.val, each.outputs) for each in (run, *others) if each.outputs is not None]
        return np.concatenate([rows for rows, _ in done]), np.concatenate([outputs for _, outputs in done])

    def _confidence(self) -> Suspicion | None:
        outputs, rows = self.baseline.outputs, self.trials.rows
        if self.problem.target.kind != "classes" or outputs is None or self.trials.loss.loss:
            return None
        cooled = {heat: with_temperature(outputs.clip(1e-12), 1 / heat) for heat in (1.25, 1.5, 2, 3, 5, 8, 12, 20)}
        heat = min(cooled, key=lambda each: self.context.evaluator.score(self.trials.loss, rows, cooled[each]))
        accuracy = float((outputs.argmax(1) == self.problem.y[rows]).mean())
        return fit_rules.overconfident(float(outputs.max(1).mean()), accuracy, heat, self.trials.compare(cooled[heat]))

    def _died(self) -> Suspicion | None:
        if any(each and each.code == "dead_units" for each in self.suspicions):
            return None
        return model_rules.dead_units(self.inspector.dead_units(self.baseline), from_start=False)

    def _findings(self, finished: bool) -> Findings:
        run, trials, doubt = self.baseline, self.trials, None
        if not finished:
            doubt = f"the timeout ended your training after {run.epochs} epoch{'s' * (run.epochs != 1)}"
        elif trials.out_of_time:
            doubt = "the timeout left some checks undone"
        notes = [*self.notes]
        findings = conclude(self.suspicions, trials.outcomes)
        if any(action.effect for finding in findings for action in finding.actions):
            notes.append(
                f"Gains are in {trials.metric.label} on {len(trials.rows):,} validation rows, with 95% intervals."
            )
        curves = {"training loss": run.train_loss, "validation loss": run.val_loss}
        shown = curves if self.context.learner.traits.has_epochs else None
        return Findings(findings, notes=notes, curves=shown, doubt=doubt)
