"""Faults of the user's own loop. `loop_faults` is the evidence, by code, from watching it run."""

from collections.abc import Mapping

from autoreg.diagnosis.hypothesis import Hypothesis, Remedy


def stale_gradients(loop_faults: Mapping[str, str]) -> Hypothesis | None:
    remedy = Remedy("Call optimizer.zero_grad() after each optimizer.step().")
    return Hypothesis(evidence, [remedy], "error") if (evidence := loop_faults.get("stale_gradients")) else None


def wrong_mode(loop_faults: Mapping[str, str]) -> Hypothesis | None:
    remedy = Remedy("Call model.eval() before each validation, and model.train() before training goes on.")
    return Hypothesis(evidence, [remedy], "warning") if (evidence := loop_faults.get("wrong_mode")) else None


def stuck_schedule(loop_faults: Mapping[str, str]) -> Hypothesis | None:
    remedy = Remedy("Call scheduler.step() after each epoch or each step, in the unit that its lengths are given in.")
    return Hypothesis(evidence, [remedy], "warning") if (evidence := loop_faults.get("stuck_schedule")) else None
