"""Which study a call means: continue the one with the same identity, or start one beside it."""

import copy
import json
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import optuna
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler
from optuna.storages import BaseStorage, InMemoryStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from autoreg.core.errors import InputError
from autoreg.learners.identity import first_format
from autoreg.storage.durable import short_digest
from autoreg.storage.locations import Storage, open_storage, redact, study_lock

FORMAT_VERSION = 2
DEFAULT_NAME = "autoreg"
RECORD = "autoreg:study"
"""The study's system attribute that says what its scores mean. One write sets all of it."""
_ATTRIBUTE_LENGTH = 10_000
"""The most characters to put in one attribute. Escaped, they fit in the 64 kB of MySQL's text columns."""
ORPHANED = "autoreg:orphaned"
"""The trial's system attribute that tells a trial whose process died from one that failed by itself."""
_INHERITED = 3
_LONGEST_NAME = 480  # Optuna's tables hold 512 characters, and a suffix may follow.


@dataclass(frozen=True, kw_only=True, slots=True)
class OpenedStudy:
    study: optuna.Study
    storage: BaseStorage
    study_id: int
    inherited: list[dict[str, Any]] = field(default_factory=list)
    """The best settings of the study that this one replaced, best first."""
    changed: list[str] = field(default_factory=list)
    """The aspects in which it differs from that study."""
    orphans: list[FrozenTrial] = field(default_factory=list)
    """Trials that a dead process left running or queued, and that no trial names in its `retry_of` attribute."""
    waited: float = 0.0
    """Seconds spent waiting for another job."""

    def add_curve(self, number: int, values: Mapping[int, float]) -> None:
        """Record new intermediate values of a running trial, by step."""
        storage = self.storage
        trial_id = storage.get_trial_id_from_study_id_trial_number(self.study_id, number)
        if hasattr(storage, "add_curve"):
            storage.add_curve(trial_id, values)
        elif type(storage) is InMemoryStorage:
            # Each value makes it copy the trial and its curve. The first copy is its own, so the rest go straight in.
            storage.set_trial_intermediate_value(trial_id, *next(iter(values.items())))
            storage.get_trial(trial_id).intermediate_values.update(values)
        else:
            for step, value in values.items():
                storage.set_trial_intermediate_value(trial_id, step, value)

    def steer_away(self, number: int, cause: str) -> None:
        """Store what Optuna 5's `Trial.set_constraint` does, for its samplers. Optuna 4 has none, and ignores it."""
        self._set_system_attr(number, f"constraints:{cause}", 1.0)

    def set_feasible(self, number: int, feasible: bool) -> None:
        """Whether a trial may be `Study.best_trial`. Optuna needs this said of every trial of a study, or of none."""
        self._set_system_attr(number, "constraints", [0.0 if feasible else 1.0])

    def _set_system_attr(self, number: int, name: str, value: Any) -> None:
        trial_id = self.storage.get_trial_id_from_study_id_trial_number(self.study_id, number)
        self.storage.set_trial_system_attr(trial_id, name, value)

    def system_attr(self, name: str) -> Any:
        return self.storage.get_study_system_attrs(self.study_id).get(name)

    def set_system_attr(self, name: str, value: Any) -> None:
        self.storage.set_study_system_attr(self.study_id, name, value)

    def name_metric(self, name: str) -> None:
        """Store what `Study.set_metric_names` does, without its warning that the feature is experimental."""
        self.set_system_attr("study:metric_names", [name])


def in_pieces(text: str) -> list[str]:
    """Each fits in one attribute of a study."""
    return [text[start : start + _ATTRIBUTE_LENGTH] for start in range(0, len(text), _ATTRIBUTE_LENGTH)]


@contextmanager
def open_study(
    storage: Storage,
    study_name: str | None,
    *,
    identity: Callable[[], dict[str, str]],
    direction: str,
    sampler: BaseSampler | None,
    pruner: BasePruner | None,
) -> Iterator[OpenedStudy]:
    """Open the study of this name whose scores mean the same, waiting while another job has the name open.

    `identity` gives a digest for each aspect that a score depends on. It is called only if there is a storage.
    """
    name = DEFAULT_NAME if study_name is None else study_name
    if not isinstance(name, str) or not 0 < len(name) <= _LONGEST_NAME or not name.isprintable():
        raise InputError(f"study_name must be 1 to {_LONGEST_NAME} printable characters, got {name!r}.")
    goal = StudyDirection[direction.upper()]
    backend, asked = open_storage(storage), time.monotonic()
    with _quiet_optuna(), study_lock(backend, name):
        waited = time.monotonic() - asked
        chosen, record = (name, {}) if storage is None else _choose(backend, name, identity, goal)
        study = optuna.create_study(
            storage=backend, study_name=chosen, direction=goal, sampler=sampler, pruner=pruner, load_if_exists=True
        )
        study_id = backend.get_study_id_from_name(chosen)
        if backend.get_study_system_attrs(study_id).get(RECORD, {}) != record:
            backend.set_study_system_attr(study_id, RECORD, record)
        yield OpenedStudy(
            study=study,
            storage=backend,
            study_id=study_id,
            inherited=copy.deepcopy(record.get("inherited", [])),
            changed=list(record.get("changed", [])),
            orphans=_collect_orphans(study, backend, study_id),
            waited=waited,
        )


def ranked(trials: list[FrozenTrial], direction: StudyDirection) -> list[FrozenTrial]:
    """The completed trials with a finite score, best first; or, if there are none, the pruned ones."""
    sign = -1 if direction == StudyDirection.MAXIMIZE else 1
    scored = [(sign * t.value, t) for t in trials if t.value is not None and math.isfinite(t.value)]
    completed = [pair for pair in scored if pair[1].state == TrialState.COMPLETE]
    return [trial for _, trial in sorted(completed or scored, key=lambda pair: pair[0])]


def _choose(
    storage: BaseStorage, name: str, identity: Callable[[], dict[str, str]], goal: StudyDirection
) -> tuple[str, dict[str, Any]]:
    """The name of the study to open, and the record it should carry."""
    studies = {study.study_name: study for study in storage.get_all_studies()}
    _check_ours(storage, studies.get(name), name)
    family = [study for study in studies.values() if study.system_attrs.get(RECORD, {}).get("name") == name]
    for study in family:
        _check_ours(storage, study, name)
    latest = max(family, key=lambda study: study.system_attrs[RECORD]["turn"], default=None)
    last: dict[str, Any] = latest.system_attrs[RECORD] if latest else {"turn": 0}
    by_format = {FORMAT_VERSION: (digests := identity())}
    if any(study.system_attrs[RECORD]["format"] == 1 for study in family):
        with first_format():
            by_format[1] = identity()
    record = {"format": FORMAT_VERSION, "name": name, "identity": digests, "turn": last["turn"] + 1}
    for study in sorted(family, key=lambda study: -study.system_attrs[RECORD]["format"]):
        stored = study.system_attrs[RECORD]
        if stored["identity"] == by_format[stored["format"]] and study.direction == goal:
            return study.study_name, stored | record | {"turn": last["turn"] + (study is not latest)}

    if latest is None:
        record |= {"changed": [], "inherited": []}
    else:
        ours, theirs = by_format[last["format"]], last["identity"]
        changed = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
        # A study killed before its first score passes on what it was given.
        record |= {"changed": changed or ["metric"], "inherited": _best_settings(storage, latest) or last["inherited"]}
    if latest is None and (name not in studies or studies[name].directions == [goal]):
        return name, record
    chosen = f"{name}-{short_digest(json.dumps([digests, goal.name], sort_keys=True))}"
    _check_ours(storage, studies.get(chosen), name)
    return chosen, record


def _check_ours(storage: BaseStorage, study: Any, name: str) -> None:
    if study is None:
        return
    where = f"The study {study.study_name!r} in {redact(storage)}"
    record = study.system_attrs.get(RECORD)
    if record is None:
        # A blank study is what a kill leaves between creating one and writing its record.
        if study.user_attrs or study.system_attrs or _trials_of(storage, study):
            raise InputError(
                f"{where} was not made by autoreg, so its scores cannot be compared. Pass another study_name."
            )
    elif record["format"] > FORMAT_VERSION:
        raise InputError(
            f"{where} has format {record['format']}, and this autoreg reads up to {FORMAT_VERSION}. "
            "Upgrade autoreg, or pass another study_name."
        )
    elif record["name"] != name:
        raise InputError(f"{where} was started under the name {record['name']!r}. Pass that as study_name.")


def _trials_of(storage: BaseStorage, study: Any) -> list[FrozenTrial]:
    return storage.get_all_trials(storage.get_study_id_from_name(study.study_name), deepcopy=False)


def _best_settings(storage: BaseStorage, study: Any) -> list[dict[str, Any]]:
    best: list[dict[str, Any]] = []
    for trial in ranked(_trials_of(storage, study), study.direction):
        if len(best) < _INHERITED and trial.params and trial.params not in best:
            best.append(dict(trial.params))
    return best


def _collect_orphans(study: optuna.Study, storage: BaseStorage, study_id: int) -> list[FrozenTrial]:
    """Fail the unfinished trials, whose process must be dead as we hold the lock, and list those not yet retried."""
    for trial in study.get_trials(deepcopy=False, states=(TrialState.RUNNING, TrialState.WAITING)):
        trial_id = storage.get_trial_id_from_study_id_trial_number(study_id, trial.number)
        # Marked first: after a kill between these two writes, the trial is merely found again.
        storage.set_trial_system_attr(trial_id, ORPHANED, True)
        storage.set_trial_state_values(trial_id, TrialState.FAIL)
    trials = study.get_trials(deepcopy=False)
    retried = {trial.user_attrs.get("retry_of") for trial in trials}
    orphans = [copy.deepcopy(t) for t in trials if ORPHANED in t.system_attrs and t.number not in retried]
    for orphan in orphans:
        # A trial killed before all its parameters were recorded still has the ones it was queued with.
        orphan.params = {**orphan.system_attrs.get("fixed_params", {}), **orphan.params}
    return orphans


_levels_before: list[int] = []
_levels_lock = threading.Lock()


@contextmanager
def _quiet_optuna() -> Iterator[None]:
    """Silence Optuna's INFO lines. Of studies that overlap in threads, the last to close restores the first level."""
    logger = logging.getLogger("optuna")
    with _levels_lock:
        _levels_before.append(logger.level)
        logger.setLevel(max(logger.getEffectiveLevel(), logging.WARNING))
    try:
        yield
    finally:
        with _levels_lock:
            logger.setLevel(_levels_before.pop())
