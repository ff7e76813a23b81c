"""`diagnose`: look at the model and the data, train as the user does, then try the remedies."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from autoreg.core.errors import InputError
from autoreg.core.exclusive import exclusive
from autoreg.core.options import Options
from autoreg.diagnosis.findings import Findings
from autoreg.diagnosis.hypothesis import LARGE_GAIN
from autoreg.diagnosis.measured import AFTER_REMEDIES, TrainingEvidence, measure_supplied
from autoreg.diagnosis.model_rules import SuppliedWeights
from autoreg.diagnosis.own_code import diagnose_run
from autoreg.diagnosis.registry import SETTINGS, Checked, Rule, all_rules, apply_rules, needs
from autoreg.diagnosis.trials import RemedyTrials
from autoreg.learners.dispatch import open_runner, repairs_to_run
from autoreg.report.progress import open_progress
from autoreg.training.context import Context, set_up

_OPTIONS = ("training", "trainer", "metric", "direction", "timeout", "weights", "n_jobs", "device", "seed", "progress")


@exclusive()
def diagnose(model: Any, data: Any = None, **options: Any) -> Findings:
    """Say what is wrong with a model as you train it, and what to try first. Remedies are tried before they are given.

    Args:
        model: As for `tune`. Trained weights are examined as they are, too. Your own training code is run
            once, unchanged, and watched.
        data: As for `tune`.
        **options: `tune`'s `training`, `trainer`, `metric`, `direction`, `timeout`, `weights`, `n_jobs`, `device`,
            `seed` and `progress`.

    Returns:
        A list of `Finding`s, causes before symptoms.
    """
    checked = Options.of(options)
    if foreign := [name for name, value in options.items() if name not in _OPTIONS and value is not None]:
        raise InputError(f"diagnose searches nothing, so it has no use for {foreign[0]}. Leave it out.")
    if runner := open_runner(model, data, checked):
        if ignored := [name for name in ("training", "weights", "device") if options.get(name) is not None]:
            raise InputError(f"Your own training code decides its {ignored[0]}. Leave {ignored[0]}= out.")
        return diagnose_run(runner, checked)
    with open_progress("diagnose", shown=checked.progress) as bar:
        try:
            return _diagnose(model, data, checked, [], bar.update)
        except InputError:
            for flaw, variant in repairs_to_run(model, checked.training):
                with suppress(InputError):
                    known = list(apply_rules(SimpleNamespace(model_info=flaw)))
                    findings = _diagnose(variant.model, data, checked, known, bar.update)
                    findings.notes.insert(0, "The model cannot train as it is, so a mended copy was examined.")
                    return findings
            raise


def _diagnose(
    model: Any, data: Any, options: Options, known: list[Checked], progress: Callable[[float, str], None]
) -> Findings:
    context, supplied, notes = _set_up(model, data, options)
    with context.workers():
        trials = RemedyTrials(context, data)
        progress(0, "training as you do")
        finished = trials.train_baseline()
        evidence = TrainingEvidence(trials, known, supplied, finished=finished, is_built_in=isinstance(model, str))
        late = [entry for entry in all_rules() if needs(entry[1]).keys() & AFTER_REMEDIES]
        progress(0.3, "trying remedies")
        _try_rules(evidence, [entry for entry in all_rules() if entry not in late])
        if evidence.runs and trials.has_time():
            _try_rules(evidence, late)
    epochs, doubt = trials.baseline.epochs, None
    if not finished:
        doubt = f"the timeout ended your training after {epochs} epoch{'s' * (epochs != 1)}"
    elif trials.out_of_time:
        doubt = "the timeout left some checks undone"
    curves = evidence.curves_of(trials.baseline)
    findings = Findings.of(evidence.checked, trials.outcomes, notes=notes, curves=curves, doubt=doubt)
    if any(action.effect for finding in findings for action in finding.actions):
        rows = f"{len(trials.rows):,} validation rows"
        findings.notes.append(f"Gains are in {trials.metric.label} on {rows}, with 95% intervals.")
    return findings


def _try_rules(evidence: TrainingEvidence, rules: list[tuple[str, Rule]]) -> None:
    """Apply the rules, and try the remedies of each hypothesis that no cause explains yet."""
    unexplained = []
    for code, hypothesis in apply_rules(evidence, rules):
        if hypothesis and not evidence.is_explained(code):
            unexplained.append((code, hypothesis))
            for repair in (remedy.repair for remedy in hypothesis.remedies if remedy.repair):
                evidence.trials.try_repair(repair)
        evidence.checked.append((code, hypothesis))
    # Trials cost time: a model that overfits is not also tried with more freedom, unless a setting looks wrong.
    if any(code == "overfitting" for code, _ in unexplained):
        unexplained = [
            (code, each) for code, each in unexplained if code not in SETTINGS or each.min_gain != LARGE_GAIN
        ]
    evidence.trials.try_settings(remedy for _, each in unexplained for remedy in each.remedies)


def _set_up(model: Any, data: Any, options: Options) -> tuple[Context, SuppliedWeights | None, list[str]]:
    """Unlike `tune`, this takes weights that were trained on the same rows. Returns the notes to show, too."""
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
        supplied = measure_supplied(RemedyTrials(context, data), knows_rows=knows_rows)
    trained = supplied and context.problem.target.kind != "custom"
    if not trained or options.weights != "auto" or "val" in context.problem.sizes:
        return context, supplied, []
    note = (
        "The supplied weights already predict this data, so they were examined as they are, and training was judged "
        'from fresh ones. Pass weights="keep" or Data(train, val=...) to train on from yours.'
    )
    return replace(set_up(model, data, replace(options, weights="reset")), started=context.started), supplied, [note]
