"""What a command hands back: text for people, JSON for programs, and the gates that tripped."""

import dataclasses
import json
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from autoreg.core.estimate import figure
from autoreg.report.commands import for_reader

if TYPE_CHECKING:
    from autoreg.core.finding import Finding
    from autoreg.result import Result


@dataclass(frozen=True)
class CommandOutput:
    text: str = ""
    facts: dict[str, Any] = field(default_factory=dict)
    tripped: Sequence[str] = ()
    interrupted: bool = False
    refusal: str | None = None
    """Why a job did not trust its export."""


def as_json(value: Any) -> str:
    return json.dumps(plain(value), indent=2, allow_nan=False)


def plain(value: Any) -> Any:
    """Only what strict JSON holds: a number that is not finite becomes null, and an unknown object its text."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    elif type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else repr(value)


def facts_of(result: "Result") -> dict[str, Any]:
    from autoreg.report.advice import next_step, trade_verdict, verdict

    scores, record = result.scores, result.record
    return {
        "verdict": for_reader(verdict(result)),
        "trade": trade_verdict(result),
        "next_step": for_reader(next_step(result)),
        "task": record.task,
        "metric": scores.metric,
        "greater_is_better": scores.greater_is_better,
        "score": result.score,
        "baseline": result.baseline,
        "gain": result.gain,
        "doubt": scores.doubt,
        "goal": record.goal,
        "decision": scores.decision,
        "best_params": result.best_params,
        "findings": result.findings,
        "improved": result.improved,
        "comparison": result.comparison,
        "n_trials": record.n_trials,
        "seconds": result.seconds,
        "interrupted": record.interrupted,
        "notes": [for_reader(note) for note in record.notes],
        "score_basis": record.score_basis,
        "logged": {name: {"baseline": before, "tuned": after} for name, (before, after) in record.logged.items()},
    }


def gates_of_findings(findings: Sequence["Finding"], gates: Collection[str]) -> list[str]:
    severities = ("error", "warning") if "warning" in gates else ("error",) if "error" in gates else ()
    return [f"{each.severity} {each.code}" for each in findings if each.severity in severities]


def gates_of_result(result: "Result", gates: Collection[str]) -> list[str]:
    """Why each gate tripped. With no incumbent, an improvement is one on the baseline."""
    tripped, scores, goal = gates_of_findings(result.findings, gates), result.scores, result.record.goal
    if "goal" in gates and goal is not None and not scores.meets(goal):
        shortfall = scores.decision and scores.decision.shortfall
        tripped.append(shortfall or f"{scores.metric} {figure(result.score.value)} misses the goal {goal:g}")
    if "no-improvement" in gates:
        # One run of each gives the user's own code no interval.
        has_gained = scores.gain.value > 0 if result.record.score_basis else scores.gain_is_real
        if result.comparison is None and not has_gained:
            tripped.append(f"no gain is claimed: {scores.doubt}" if scores.doubt else "no improvement on the baseline")
        elif result.comparison is not None and not result.improved:
            tripped.append(f"no improvement on the incumbent: {result.comparison.reason}")
    return tripped
