"""Record in the study where a search stands, so that the same call carries on from there after a kill.

The weights are in checkpoints. One that is missing or behind only costs time, since its run can train again.
"""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

from autoreg.learners.identity import digest_of
from autoreg.learners.runs import Run
from autoreg.search.candidate import Candidate
from autoreg.search.schedule import Rung
from autoreg.search.study import Proposal, SearchStudy
from autoreg.training.context import Context
from autoreg.training.requests import TrainRequest

Number = TypeVar("Number", int, float)
_POSITION = "autoreg:position"
_STEERING = ("timeout", "n_trials", "trainings", "seed", "ensemble", "refit", "prefer", "within")
"""A call that differs in one of these options starts from the study's trials alone."""


class Reached(NamedTuple):
    """How far a trial had come, on each of its folds."""

    number: int
    epochs: list[int]
    seconds: list[float]

    @classmethod
    def of(cls, trial: Candidate) -> "Reached":
        return cls(trial.number, [run.epochs for run in trial.runs], [run.seconds for run in trial.runs])


@dataclass(kw_only=True)
class Position:
    """The search updates the first fields as it goes. `Resumption` fills in the rest when it writes."""

    earlier_trials: int
    """How many the study had when this call was first made."""
    stage: Literal["brackets", "cross-check", "finish"] = "brackets"
    rungs: list[Rung] = field(default_factory=list)
    """Those left of the bracket, from the one under way."""
    allowed: dict[int, int] = field(default_factory=dict)
    """By number, the epochs that each trial may reach in that rung."""
    best_objectives: list[float] = field(default_factory=list)
    """After each bracket."""
    epochs_timed: float = 0.0
    seconds_timed: float = 0.0

    call: str
    baseline: list[Reached] = field(default_factory=list)
    bracket: list[Reached] = field(default_factory=list)
    finalists: list[Reached] = field(default_factory=list)
    revived: list[int] = field(default_factory=list)
    sampler: dict[str, Any] = field(default_factory=dict)
    settled: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0.0
    """That the search had taken, over all attempts."""
    attempt_began: float = 0.0
    written: float = 0.0
    """These two are on `time.time`."""

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "Position":
        """From JSON, which has no tuples and no numbers as keys."""
        for name in ("baseline", "bracket", "finalists"):
            fields[name] = [Reached(*each) for each in fields[name]]
        fields["rungs"] = [Rung(*each) for each in fields["rungs"]]
        fields["allowed"] = {int(number): epochs for number, epochs in fields["allowed"].items()}
        return cls(**fields)


class Resumption:
    """In a call without checkpoints, this reads and writes nothing."""

    def __init__(self, context: Context, study: SearchStudy) -> None:
        self.context, self.study, self.checkpoints = context, study, context.checkpoints
        self.position = Position(earlier_trials=len(study.earlier), call="")
        self.seconds_before = 0.0
        """The time that killed attempts spent on the search, less that of the training which they lost."""
        self._began = time.time()
        self._behind: list[tuple[Run, int, float]] = []
        """Runs, each with the epochs and the seconds that it had in the killed attempt."""
        if self.checkpoints:
            options = [getattr(context.options, name, None) for name in _STEERING]
            self.position.call = digest_of([options, list(vars(self.position)), Rung._fields])
            stored = json.loads(study.opened.system_attr(_POSITION) or "{}")
            if stored.get("call") == self.position.call:
                self.position = Position.of(stored)

    def take_up(
        self, baseline: Candidate, make: Callable[[Proposal], Candidate]
    ) -> tuple[list[Candidate], list[Candidate], list[Candidate]]:
        """The bracket, the finalists and the revived trials of the killed attempt, if there was one."""
        position, trials = self.position, dict[int, Candidate]()
        if not self.checkpoints:
            return [], [], []
        if position.written:
            self.study.recall(position.sampler)
            has_advanced = self.checkpoints.last_saved > position.attempt_began
            for each in (*position.bracket, *position.finalists):
                if proposal := self.study.carry_on(each.number, has_advanced=has_advanced):
                    trials[each.number] = self._restored(make(proposal), each)
            for each in position.baseline:
                self._restored(baseline, each)
            lost = sum(seconds - run.seconds for run, _, seconds in self._behind) / self.context.executor.n_workers
            since_written = max(0.0, self.checkpoints.last_saved - position.written)
            self.seconds_before = max(0.0, position.seconds + since_written - lost)

        def present(listed: list[Reached]) -> list[Candidate]:
            return [trials[each.number] for each in listed if each.number in trials]

        bracket, finalists = present(position.bracket), present(position.finalists)
        # The retries have new numbers, which must be on record before the next kill.
        position.bracket = [e._replace(number=trials[e.number].number) for e in position.bracket if e.number in trials]
        position.allowed = {trials[n].number: epochs for n, epochs in position.allowed.items() if n in trials}
        position.sampler = self.study.memory()
        self._write()
        return bracket, finalists, [trials[number] for number in position.revived if number in trials]

    def catching_up(self, deadline: float) -> list[TrainRequest]:
        """What brings the runs whose checkpoints were behind to where the search stood."""
        behind = sorted(self._behind, key=lambda each: each[0].seconds - each[2])
        return [TrainRequest(run, epochs, deadline=deadline, insist=not run.epochs) for run, epochs, _ in behind]

    def restore_timings(self) -> None:
        """The refit is planned by them, and must be planned as before to find its checkpoint."""
        for run, epochs, seconds in self._behind:
            run.seconds = seconds if run.epochs == epochs else run.seconds
        self._behind.clear()

    def save(
        self, baseline: Candidate, bracket: list[Candidate], finalists: list[Candidate], revived: list[Candidate]
    ) -> None:
        """Record the position, and keep the checkpoints of these trials alone."""
        if not self.checkpoints:
            return
        position = self.position
        position.baseline, position.revived = [Reached.of(baseline)], [each.number for each in revived]
        position.bracket, position.finalists = list(map(Reached.of, bracket)), list(map(Reached.of, finalists))
        position.sampler = self.study.memory()
        self._write()
        ended, training = _runs(finalists), _runs([baseline, *bracket])
        self.checkpoints.keep_only([*ended, *training])
        self.checkpoints.save(ended, training)

    def settle(self, name: str, value: Number) -> Number:
        """A choice about the finish that depends on the clock. That of a killed attempt stands."""
        if self.checkpoints and name not in self.position.settled:
            self.position.settled[name] = value
            self._write()
        settled: Number = self.position.settled.get(name, value)
        return settled

    def forget_position(self) -> None:
        if self.checkpoints:
            self.study.opened.set_system_attr(_POSITION, "")

    def close(self, *, is_done: bool) -> None:
        """After Ctrl-C the call is not done, and the next one can use its checkpoints."""
        if is_done:
            self.forget_position()
        if self.checkpoints:
            self.checkpoints.close(keep=not is_done)

    def _restored(self, trial: Candidate, reached: Reached) -> Candidate:
        checked_on = self.context.problem.split.folds[len(trial.runs) : len(reached.epochs)]
        trial.runs += [trial.run.afresh(fold=fold) for fold in checked_on]
        self.context.restore(trial.runs)
        pairs = zip(trial.runs, reached.epochs, reached.seconds, strict=False)
        self._behind += [(run, epochs, seconds) for run, epochs, seconds in pairs if epochs and run.epochs <= epochs]
        return trial

    def _write(self) -> None:
        position = self.position
        position.attempt_began, position.written = self._began, time.time()
        position.seconds = self.seconds_before + position.written - self._began
        # As text, since some readers of a study refuse JSON that holds an infinity.
        self.study.opened.set_system_attr(_POSITION, json.dumps(vars(position)))


def _runs(trials: list[Candidate]) -> list[Run]:
    return [run for each in trials for run in each.runs]
