"""Findings about the user's own training code, from its curves and from watching its loop."""

import math
from types import SimpleNamespace

import numpy as np

from autoreg.core.options import Options
from autoreg.diagnosis.curve_rules import is_too_short
from autoreg.diagnosis.curves import MIN_EPOCHS, Curves, curves_of, divergence
from autoreg.diagnosis.findings import Findings
from autoreg.diagnosis.registry import apply_rules
from autoreg.finalize.record import Record
from autoreg.finalize.scoring import Scores
from autoreg.learners.own.runner import Runner, check_baseline
from autoreg.learners.own.settings import Discovery


def diagnose_run(runner: Runner, options: Options) -> Findings:
    """Watch one unchanged run."""
    outcome, metric = runner.run(None, lambda _: False, options.timeout or math.inf), str(options.metric or "val_loss")
    name = metric if "loss" in metric or options.direction == "minimize" else "val_loss"
    curves = curves_of(np.array(outcome.curve("train_loss")), np.array(outcome.curve(name)))
    if outcome.error or not divergence(curves):
        check_baseline(outcome, metric)
    doubts = {
        "the run was stopped before its end": outcome.stopped,
        "the loop cannot be watched without autoreg.prepare(model)": not outcome.discovery.layouts,
        f"the curves need train_loss and {name} to be logged {MIN_EPOCHS} times or more": is_too_short(curves),
    }
    doubt = ", and ".join(text for text, holds in doubts.items() if holds)
    return _findings(curves, outcome.discovery, None, doubt or None)


def explain_run(record: Record, discovery: Discovery, scores: Scores) -> Findings:
    """What tuning could not cure. Every trial has the faults of the loop, and the curves are the winner's."""
    train, val = np.array(record.tuned.train_loss), np.array(record.tuned.val_loss)
    has_losses = record.loss == "val_loss" and np.isfinite(train).any()
    return _findings(curves_of(train, val) if has_losses else None, discovery, scores, None)


def _findings(curves: Curves | None, discovery: Discovery, scores: Scores | None, doubt: str | None) -> Findings:
    history = None if curves is None or is_too_short(curves) else curves
    faults = discovery.faults if discovery.layouts else None
    evidence = SimpleNamespace(history=history, curves=history, loop_faults=faults, scores=scores)
    return Findings.of(apply_rules(evidence), curves=curves, doubt=doubt)
