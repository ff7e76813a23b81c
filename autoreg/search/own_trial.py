"""One trial of the user's own training code: the rule that stops it, and what a study keeps of it for later calls."""

import json
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from autoreg.learners.own.runner import Outcome
from autoreg.learners.own.session import Point
from autoreg.learners.own.settings import Discovery
from autoreg.search.own_space import LoggedMetric
from autoreg.search.schedule import best_of
from autoreg.search.study import Proposal
from autoreg.storage.studies import OpenedStudy, in_pieces


@dataclass
class OwnTrial:
    number: int
    params: dict[str, Any]
    outcome: Outcome
    objective: float
    """At the log that the run is judged by. Infinite unless it ended by itself."""
    lost_model: bool = False
    """Whether it returned a model in an earlier call. A study keeps no weights."""

    @classmethod
    def of(cls, proposal: Proposal, outcome: Outcome, metric: LoggedMetric) -> "OwnTrial":
        place = None if outcome.stopped or outcome.error else outcome.scored_log(metric.name, metric.sign)
        return cls(*proposal, outcome, math.inf if place is None else metric.objectives(outcome)[place])

    def store(self, opened: OpenedStudy, role: str) -> None:
        """The pieces go first and their count last, so a kill leaves the earlier trial in this role."""
        outcome = vars(self.outcome) | {"model": None, "discovery": asdict(self.outcome.discovery)}
        text = json.dumps(vars(self) | {"outcome": outcome, "lost_model": self.outcome.model is not None})
        pieces = {f"autoreg:{role}:{self.number}:{place}": piece for place, piece in enumerate(in_pieces(text))}
        for key, value in (pieces | {f"autoreg:{role}": list(pieces)}).items():
            opened.set_system_attr(key, value)

    @classmethod
    def stored(cls, opened: OpenedStudy, role: str) -> "OwnTrial | None":
        attributes = opened.storage.get_study_system_attrs(opened.study_id)
        if not (keys := attributes.get(f"autoreg:{role}")):
            return None
        plain = json.loads("".join(attributes[key] for key in keys))
        outcome = Outcome(**plain["outcome"] | {"discovery": Discovery.from_dict(plain["outcome"]["discovery"])})
        return cls(**plain | {"outcome": outcome})


@dataclass
class Stopper:
    """Says at each log whether to stop a trial. It may travel to a worker."""

    metric: LoggedMetric
    has_fallen_behind: Callable[[list[float]], bool]
    most_logs: int | None
    usual_logs: int | None
    """How often a run logs, unless that is known to vary."""
    best_objective: float
    points: list[Point] = field(default_factory=list)
    curve: list[float] = field(default_factory=list)

    def __call__(self, point: Point) -> bool:
        self.points.append(point)
        if self.metric.name in point:
            self.curve.append(self.metric.sign * point[self.metric.name])
            if self.has_fallen_behind(self.curve):
                return True
        # A run that is stopped leaves no model, so one that may win is not stopped at what should be its last log.
        may_win = len(self.points) == self.usual_logs and best_of(self.curve) < self.best_objective
        return len(self.points) >= (self.most_logs or math.inf) and not may_win
