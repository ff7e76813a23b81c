"""`diagnose`: look at the model and the data, train as the user does, then try the remedies."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from autoreg.calibration import sharpened
from autoreg.cohort import Order
from autoreg.data.splits import Fold
from autoreg.diagnosis import data_rules, evidence, fit_rules, model_rules, reference, remedies
from autoreg.diagnosis.curves import curves_of, divergence
from autoreg.diagnosis.findings import Findings
from autoreg.diagnosis.fit_rules import Fit, Network
from autoreg.diagnosis.trials import Trials
from autoreg.diagnosis.verdicts import SYMPTOMS, Suspicion, conclude
from autoreg.errors import InputError
from autoreg.learners.examiner import Anatomy, repairs_to_run
from autoreg.learners.protocol import Run
from autoreg.metrics import default_metric
from autoreg.options import Options
from autoreg.report.progress import open_progress
from autoreg.workbench import Workbench, set_up

_OPTIONS = ("training", "metric", "timeout", "weights", "n_jobs", "device", "seed", "progress", "space")
_SAMPLE_ROWS = 2000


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
        bench, suspicions, notes = _admit(model, data, checked)
        with bench.staffed():
            return _Examination(bench, data, suspicions, notes).run(bar.update)


def _admit(model: Any, data: Any, options: Options) -> tuple[Workbench, list[Suspicion | None], list[str]]:
    """Set up what `tune` would refuse: trained weights, and a model whose flaw keeps it from running."""
    try:
        return _with_supplied_weights(model, data, options)
    except InputError:
        for flaw, variant in repairs_to_run(model, options.training):
            with suppress(InputError):
                bench, found, notes = _with_supplied_weights(variant.model, data, options)
                found += [model_rules.batch_dependence(flaw), model_rules.untrained_parameters(flaw)]
                return bench, found, [*notes, "The model cannot train as it is, so a mended copy was examined."]
        raise


def _with_supplied_weights(
    model: Any, data: Any, options: Options
) -> tuple[Workbench, list[Suspicion | None], list[str]]:
    try:
        bench, knows_rows = set_up(model, data, options), False
    except InputError as refusal:
        if options.weights != "auto":
            raise
        try:
            bench, knows_rows = set_up(model, data, replace(options, weights="keep")), True
        except InputError:
            raise refusal from None
    with bench.staffed(alone=True):
        found, trained = _examine_supplied(bench, data, knows_rows=knows_rows)
    if not trained or options.weights != "auto" or "val" in bench.problem.sizes:
        return bench, found, []
    note = (
        "The supplied weights already predict this data, so they were examined as they are, and training was judged "
        'from fresh ones. Pass weights="keep" or Data(train, val=...) to train on from yours.'
    )
    return replace(set_up(model, data, replace(options, weights="reset")), started=bench.started), found, [note]


def _examine_supplied(bench: Workbench, data: Any, *, knows_rows: bool) -> tuple[list[Suspicion | None], bool]:
    """Faults that show at inference, and whether the weights have been trained for this task."""
    examiner, rows = bench.learner.examiner(bench.problem, bench.options), bench.problem.split.val
    anatomy = examiner.anatomy()
    if not (anatomy.pretrained or knows_rows) or (in_eval := examiner.outputs(None, rows, "eval")) is None:
        return [], False
    trials, renewed = _trials(bench, data, anatomy), examiner.outputs(None, rows, "renewed")
    # Bad statistics can hide that the weights are trained.
    trials.outputs = [outputs for outputs in (in_eval, renewed) if outputs is not None]
    if not (knows_rows or trials.guess is None or any(gain.low > 0 for gain in trials.gains_over_guess())):
        return [], False
    found = []
    if anatomy.in_train_mode and (as_supplied := examiner.outputs(None, rows, "train")) is not None:
        found.append(model_rules.left_in_train_mode(anatomy, trials.compare(in_eval, as_supplied)))
    if renewed is not None:
        found.append(model_rules.batchnorm_mismatch(anatomy, trials.compare(renewed, in_eval), "the supplied weights"))
    return found, trials.guess is not None


def _trials(bench: Workbench, data: Any, anatomy: Anatomy) -> Trials:
    metric, loss, target = bench.judge.objective, bench.judge.loss, bench.problem.target
    if anatomy.loss and model_rules.loss_mismatch(anatomy, target):  # a loss that is misused cannot judge its own cure
        metric, loss = bench.metric, default_metric(target)
    examiner = bench.learner.examiner(bench.problem, bench.options)
    return Trials(bench, data, examiner, loss if metric.name == loss.name else metric, loss)


@dataclass
class _Examination:
    bench: Workbench
    data: Any
    suspicions: list[Suspicion | None]
    notes: list[str]

    def __post_init__(self) -> None:
        self.problem = self.bench.problem
        self.examiner = self.bench.learner.examiner(self.problem, self.bench.options)
        self.anatomy = self.examiner.anatomy()
        self.sampler = evidence.Sampler(self.problem, self.examiner, _SAMPLE_ROWS)
        self.trials = _trials(self.bench, self.data, self.anatomy)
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

    def _is_explained(self, code: str) -> bool:
        found = conclude(self.suspicions, self.trials.outcomes)
        causes = (each.code for each in found if each.severity != "info" and each.code not in SYMPTOMS[each.code])
        return any(code in SYMPTOMS[cause] for cause in causes)

    def _before_training(self) -> Iterable[Suspicion | None]:
        problem, y = self.problem, self.problem.y[self.sampler.train]
        yield from model_rules.model_suspicions(self.anatomy, problem.target, y)
        yield from evidence.copies(problem)
        yield evidence.leak(self.sampler)
        yield evidence.scale(self.sampler)
        yield data_rules.unscaled_target(y) if self.anatomy.standardised_target else None
        yield model_rules.dead_units(self.examiner.dead_units(None), from_start=True)

    def _without_a_model(self) -> list[Suspicion | None]:
        if not self.bench.learner.has_epochs:
            return [Suspicion("unstable", "Its predictions are not finite.", [remedies.LOWER_RATE], "error")]
        unknown = Fit(train_loss=np.nan, val_loss=np.nan, guess_loss=np.nan, accuracies=None, rows=0)
        return [fit_rules.unstable(self._network(unknown))]

    def _after_training(self) -> None:
        bench, run, trials, rows = self.bench, self.baseline, self.trials, self.sampler.train
        if run.outputs is None:
            return
        fit = evidence.fit_of(bench, trials.loss, run, rows, bench.learner.outputs(run, rows))
        self._add([evidence.shift(self.sampler, fit), self._statistics()])
        half = bench.baseline(Fold(evidence.some(run.fold.train, max(2, fit.rows // 2)), run.fold.val))
        hungry = fit_rules.needs_more_data(fit) is not None and not self._is_explained("needs_more_data")
        if bench.learner.has_epochs:
            self._add(fit_rules.network_suspicions(self._network(fit)), [half] * hungry)
        else:
            own = {name: each.own for name, each in bench.learner.parameters.items()}
            self._add(fit_rules.estimator_suspicions(fit, own, self.anatomy), [half] * hungry)
        if half.outputs is not None and not trials.out_of_time:
            self._add([fit_rules.needs_more_data(fit, doubling=trials.compare(run.outputs, half.outputs))])
        if bench.seconds_left > 0:
            self._add([*self._signal(fit), *self._classes(fit), self._confidence(), self._died(fit)])

    def _network(self, fit: Fit) -> Network:
        training, run = self.bench.options.training, self.baseline
        own = {name: each.own for name, each in self.bench.learner.parameters.items()}
        own |= {"max_epochs": training.max_epochs, "patience": training.patience}
        train, val = curves_of(np.array(run.train_loss), np.array(run.val_loss))
        return Network(
            fit=fit, train=train, val=val, own=own, anatomy=self.anatomy, scheduled=training.scheduler is not None
        )

    def _statistics(self) -> Suspicion | None:
        anatomy = self.anatomy
        if not anatomy.batch_norms or any(each and each.code == "batchnorm_mismatch" for each in self.suspicions):
            return None
        if anatomy.dropout_into_norm or self.bench.learner.parameters["batch_size"].own < 16:
            return None  # each spoils the statistics, and is tried as the cause
        renewed = self.examiner.outputs(self.baseline, self.trials.rows, "renewed")
        if renewed is None:
            return None
        return model_rules.batchnorm_mismatch(
            anatomy, self.trials.compare(renewed), "the best weights of your training"
        )

    def _signal(self, fit: Fit) -> Iterable[Suspicion | None]:
        trials, sampler, target = self.trials, self.sampler, self.problem.target
        if trials.guess is None or fit.val_loss < 0.3 * fit.guess_loss:
            return
        tried = "neither your model nor any remedy"
        if sampler.inputs is not None and target.kind != "tokens" and len(sampler.train) >= 20:
            new = self.examiner.inputs(trials.rows)
            if new is not None and new.shape[1:] == sampler.inputs.shape[1:]:
                linear = reference.linear_outputs(target, sampler.inputs, self.problem.y[sampler.train], new)
                trials.outputs.append(linear)
                tried = f"neither your model, nor any remedy, nor {reference.NAME}"
                yield fit_rules.beaten_by_reference(fit, trials.compare(linear), reference.NAME)
        diverged = divergence(self._network(fit).train) if self.bench.learner.has_epochs else None
        if not trials.out_of_time and not diverged:
            yield fit_rules.no_signal(trials.gains_over_guess(), fit.guess_loss, len(trials.rows), tried)

    def _classes(self, fit: Fit) -> list[Suspicion | None]:
        problem, run, learner = self.problem, self.baseline, self.bench.learner
        if problem.target.kind != "classes" or run.outputs is None:
            return []
        held_out = len(run.fold.val)
        found = evidence.class_suspicions(problem, run.fold.val, run.outputs, held_out)
        if fit.gap < 0.25:  # it has not memorised its training rows, so they are evidence too
            rows, outputs = run.fold.train, learner.outputs(run, run.fold.train)
            return evidence.class_suspicions(problem, np.r_[run.fold.val, rows], np.r_[run.outputs, outputs], held_out)
        if not found[-1] or self._is_explained("label_noise"):
            return found
        return evidence.class_suspicions(problem, *self._cross_predicted(), held_out)

    def _cross_predicted(self) -> tuple[np.ndarray, np.ndarray]:
        """The validation rows and then the training rows, each with the outputs of a model that never saw it."""
        run, has_epochs = self.baseline, self.bench.learner.has_epochs
        units, everything = self.problem.split.units[run.fold.train], np.r_[run.fold]
        halves = [run.fold.train[side] for side in (units <= np.median(units), units > np.median(units))]
        others = [self.bench.baseline(Fold(np.setdiff1d(everything, half), half)) for half in halves if len(half)]
        epochs = min(run.epochs, 2 * run.best_epoch) if has_epochs else run.epochs
        self.trials.train([Order(other, epochs, deadline=self.trials.deadline) for other in others])
        done = [(each.fold.val, each.outputs) for each in (run, *others) if each.outputs is not None]
        return np.concatenate([rows for rows, _ in done]), np.concatenate([outputs for _, outputs in done])

    def _confidence(self) -> Suspicion | None:
        outputs, rows = self.baseline.outputs, self.trials.rows
        if self.problem.target.kind != "classes" or outputs is None or self.trials.loss.loss:
            return None
        cooled = {heat: sharpened(outputs.clip(1e-12), 1 / heat) for heat in (1.25, 1.5, 2, 3, 5, 8, 12, 20)}
        heat = min(cooled, key=lambda each: self.bench.judge.score(self.trials.loss, rows, cooled[each]))
        accuracy = float((outputs.argmax(1) == self.problem.y[rows]).mean())
        return fit_rules.overconfident(float(outputs.max(1).mean()), accuracy, heat, self.trials.compare(cooled[heat]))

    def _died(self, fit: Fit) -> Suspicion | None:
        if any(each and each.code == "dead_units" for each in self.suspicions):
            return None
        return model_rules.dead_units(self.examiner.dead_units(self.baseline), from_start=False)

    def _findings(self, finished: bool) -> Findings:
        run, trials, doubt = self.baseline, self.trials, None
        if not finished:
            doubt = f"the timeout ended your training after {run.epochs} epoch{'s' * (run.epochs != 1)}"
        elif trials.out_of_time:
            doubt = "the timeout left remedies untried"
        notes = [*self.notes]
        if trials.outcomes:
            notes.append(
                f"Gains are in {trials.metric.label} on {len(trials.rows):,} validation rows, with 95% intervals."
            )
        curves = {"training loss": run.train_loss, "validation loss": run.val_loss}
        shown = curves if self.bench.learner.has_epochs else None
        return Findings(conclude(self.suspicions, trials.outcomes), notes=notes, curves=shown, doubt=doubt)
