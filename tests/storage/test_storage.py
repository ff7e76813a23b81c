import json
import logging
import math
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import time
import traceback
import uuid
from pathlib import Path

import optuna
import pytest
from optuna.distributions import FloatDistribution
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState

from autoreg import InputError
from autoreg.storage.locations import StorageError, dashboard_target, open_storage, redact
from autoreg.storage.studies import RECORD, open_study

SPACE = {"x": FloatDistribution(0, 10)}

# Runs until it is killed, and prints each trial once it is told. Its forked child outlives it until stdin closes.
SEARCH = """
import os, sys, optuna
from autoreg.storage.studies import open_study
space = {name: optuna.distributions.FloatDistribution(0, 10) for name in "xy"}
with open_study(os.environ["STORAGE"], None, identity=lambda: {"data": "a"}, direction="minimize",
                sampler=optuna.samplers.RandomSampler(0), pruner=None) as opened:
    if os.fork() == 0:
        os.close(1)
        sys.stdin.read()
        os._exit(0)
    study = opened.study
    for orphan in opened.orphans:
        study.enqueue_trial(orphan.params, user_attrs={"retry_of": orphan.number})
    while True:
        for trial in [study.ask(space) for _ in range(3)]:
            opened.add_curve(trial.number, {epoch: trial.params["x"] for epoch in range(50)})
            study.tell(trial, trial.params["x"])
            os.write(1, b"%d\\n" % trial.number)
"""


def opening(storage, name=None, direction="minimize", **aspects):
    identity = {"data": "a", **aspects}
    sampler = optuna.samplers.RandomSampler(0)
    return open_study(storage, name, identity=lambda: identity, direction=direction, sampler=sampler, pruner=None)


def finish(study, *xs):
    for x in xs:
        study.enqueue_trial({"x": x})
        study.tell(study.ask(SPACE), x)


def values(study):
    return [trial.value for trial in study.trials]


def stock_journal(folder):
    return JournalStorage(JournalFileBackend(dashboard_target(folder)))


@pytest.fixture
def admin(postgres_url):
    import psycopg

    with psycopg.connect(postgres_url, autocommit=True) as connection:
        yield connection


@pytest.fixture
def database(postgres_url, admin):
    name = f"test_{uuid.uuid4().hex}"
    admin.execute(f"CREATE DATABASE {name}")
    yield f"{postgres_url.rpartition('/')[0]}/{name}"
    admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture(params=["folder", "sqlite", "postgres"])
def storage(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("database")
    return tmp_path / "runs" if request.param == "folder" else f"sqlite:///{tmp_path}/new/studies.db"


def disconnect(admin, url):
    query = "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = %s"
    assert admin.execute(query, [url.rpartition("/")[2]]).fetchall()


def test_identity_decides_which_study_continues(storage):
    with opening(storage) as first:
        finish(first.study, 4, 1, 1, 3, 2)
    assert (first.study.study_name, first.changed, first.inherited) == ("autoreg", [], [])
    for done in ([], [7]):
        with opening(storage, data="b") as second:
            assert values(second.study) == done
            assert (second.changed, second.inherited) == (["data"], [{"x": 1}, {"x": 2}, {"x": 3}])
            finish(second.study, 7)
    assert second.study.study_name.startswith("autoreg-")
    with opening(storage) as back:
        finish(back.study, 0)
    assert values(first.study) == [4, 1, 1, 3, 2, 0]
    with opening(storage, metric="m", direction="maximize") as third:
        assert (third.changed, third.inherited[0]) == (["metric"], {"x": 0})
    with opening(storage, data="c") as fourth:
        assert fourth.inherited == third.inherited


def test_orphans_are_offered_until_they_are_retried(storage):
    with opening(storage) as opened:
        opened.study.tell(opened.study.ask(SPACE), state=TrialState.FAIL)
        params = opened.study.ask(SPACE).params
    for _ in range(2):
        with opening(storage) as opened:
            assert [(t.number, t.state, t.params) for t in opened.orphans] == [(1, TrialState.FAIL, params)]
    with opening(storage) as opened:
        opened.study.enqueue_trial(params, user_attrs={"retry_of": 1})
    with opening(storage) as opened:
        assert [(t.number, t.params) for t in opened.orphans] == [(2, params)]
        opened.study.enqueue_trial(params, user_attrs={"retry_of": 2})
        opened.study.tell(opened.study.ask(SPACE), 1)
    with opening(storage) as opened:
        assert opened.orphans == []


def test_kills_lose_no_finished_trial_and_leave_no_lock(storage):
    told, jobs, rng = [], [], random.Random(0)
    env = {**os.environ, "STORAGE": str(storage), "PYTHONPATH": str(Path(__file__).parents[2])}
    try:
        for _ in range(2):
            job = subprocess.Popen(
                [sys.executable, "-c", SEARCH], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env
            )
            jobs.append(job)
            told.append(int(job.stdout.readline()))
            time.sleep(rng.uniform(0, 0.1))
            job.kill()
            told += map(int, job.stdout.read().split())
            assert job.wait() == -signal.SIGKILL
        with opening(storage) as opened:
            trials = opened.study.trials
    finally:
        for job in jobs:
            job.kill()
            job.stdin.close()
            job.stdout.close()
    assert all(trials[n].value == trials[n].params["x"] and len(trials[n].intermediate_values) == 50 for n in told)
    unfinished = {t.number for t in trials if t.state != TrialState.COMPLETE}
    retried = [t.user_attrs["retry_of"] for t in trials if "retry_of" in t.user_attrs]
    assert sorted(retried + [t.number for t in opened.orphans]) == sorted(unfinished)


def test_a_second_job_waits_but_another_study_does_not(storage, caplog):
    seen = []

    def second_job():
        with opening(storage) as opened:
            seen.append(values(opened.study))

    with opening(storage) as opened:
        trial = opened.study.ask(SPACE)
        job = threading.Thread(target=second_job)
        job.start()
        while "Waiting" not in caplog.text and job.is_alive():
            time.sleep(0.01)
        with opening(storage, "other") as other:
            assert other.study.trials == []
        opened.study.tell(trial, 5)
    job.join()
    assert seen == [[5]]


def test_jobs_that_start_together_create_one_schema(storage):
    def job():
        with opening(storage) as opened:
            finish(opened.study, len(opened.study.trials))

    jobs = [threading.Thread(target=job) for _ in range(3)]
    for each in jobs:
        each.start()
    for each in jobs:
        each.join()
    assert values(optuna.load_study(study_name="autoreg", storage=open_storage(storage))) == [0, 1, 2]


def check_curve(opened):
    trial = opened.study.ask(SPACE)
    before = opened.study.get_trials(deepcopy=False)[0]
    opened.add_curve(trial.number, {0: -math.inf, 1: math.inf})
    opened.add_curve(trial.number, {2: math.nan, 3: 0.5})
    assert before.intermediate_values == {}
    told = opened.study.tell(trial, state=TrialState.PRUNED)
    assert told.value == 0.5
    assert told.intermediate_values == pytest.approx({0: -math.inf, 1: math.inf, 2: math.nan, 3: 0.5}, nan_ok=True)


def test_curves_are_stored_and_the_dashboard_reads_them(storage):
    with opening(storage) as opened:
        check_curve(opened)
    loader = pytest.importorskip("optuna_dashboard._storage_url")
    shown = optuna.load_study(study_name="autoreg", storage=loader.get_storage(dashboard_target(storage)))
    assert shown.trials[0].intermediate_values[3] == 0.5


def test_in_memory_needs_no_identity_and_leaves_logging_alone():
    logger = logging.getLogger("optuna")
    level = logger.level
    with open_study(None, None, identity=pytest.fail, direction="minimize", sampler=None, pruner=None) as opened:
        assert not logger.isEnabledFor(logging.INFO)
        check_curve(opened)
    assert logger.level == level


def test_a_users_own_storage_works(tmp_path):
    journal = JournalStorage(JournalFileBackend(str(tmp_path / "own.log")))
    for own in (journal, optuna.storages.RDBStorage(f"sqlite:///{tmp_path}/own.db"), optuna.storages.InMemoryStorage()):
        with opening(own) as opened:
            check_curve(opened)
        with opening(own) as opened:
            assert values(opened.study) == [0.5]


def test_foreign_and_newer_studies_are_refused_but_a_blank_one_is_adopted(tmp_path):
    backend = open_storage(tmp_path)
    optuna.create_study(storage=backend, study_name="blank")
    finish(optuna.create_study(storage=backend, study_name="theirs"), 1)
    with pytest.raises(InputError, match="not made by autoreg"), opening(tmp_path, "theirs"):
        pass
    with opening(tmp_path, "blank") as opened:
        assert opened.study.study_name == "blank"
    backend.set_study_system_attr(opened.study_id, RECORD, {"format": 99})
    with pytest.raises(InputError, match="Upgrade autoreg"), opening(tmp_path, "blank"):
        pass


def test_a_journal_cut_at_any_point_resumes_and_optuna_still_reads_it(tmp_path):
    with opening(tmp_path) as opened:
        finish(opened.study, 1, 2)
    journal = Path(dashboard_target(tmp_path))
    whole = journal.read_bytes()
    ends = [at + 1 for at, byte in enumerate(whole) if byte == ord("\n")]
    for cut in [end - short for end in ends for short in (0, 1, 30)]:
        journal.write_bytes(whole[:cut])
        kept = [1, 2][: whole[: whole.rfind(b"\n", 0, cut) + 1].count(b"datetime_complete")]
        with opening(tmp_path) as opened:
            finish(opened.study, 3)
        study = optuna.load_study(study_name="autoreg", storage=stock_journal(tmp_path))
        assert [value for value in values(study) if value] == [*kept, 3]


def test_a_damaged_journal_is_reported_and_left_alone(tmp_path):
    (tmp_path / "journal.log").write_text("my own notes\n")
    with pytest.raises(StorageError, match="Line 1 "):
        open_storage(tmp_path)
    assert (tmp_path / "journal.log").read_text() == "my own notes\n"


def test_notes_from_the_dashboard_arrive_during_a_search(tmp_path):
    with opening(tmp_path) as opened:
        finish(opened.study, 1)
        optuna.load_study(study_name="autoreg", storage=stock_journal(tmp_path)).set_user_attr("note", "hi")
        finish(opened.study, 2)
        assert opened.study.user_attrs == {"note": "hi"} and values(opened.study) == [1, 2]


def test_only_finished_trials_are_synced(tmp_path, monkeypatch):
    with opening(tmp_path) as opened:
        syncs = []
        monkeypatch.setattr(os, "fsync", syncs.append)
        trial = opened.study.ask(SPACE)
        opened.add_curve(trial.number, {0: 1})
        assert len(syncs) == 0
        opened.study.tell(trial, 1)
        assert len(syncs) == 1


@pytest.mark.parametrize("kind", ["folder", "sqlite"])
def test_a_full_disk_is_a_clear_error_and_loses_nothing(tmp_path, kind):
    resource = pytest.importorskip("resource")
    storage = tmp_path if kind == "folder" else f"sqlite:///{tmp_path}/s.db"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with opening(storage) as opened:
        finish(opened.study, 1, 2)
        trial = opened.study.ask(SPACE)
        room = max(file.stat().st_size for file in tmp_path.iterdir()) + 1000
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(StorageError, match="finished so far are kept"):
                opened.add_curve(trial.number, dict.fromkeys(range(2000), 0.5))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    if kind == "folder":
        assert all(json.loads(line) for line in (tmp_path / "journal.log").read_text().splitlines())
    with opening(storage) as opened:
        assert values(opened.study) == [1, 2, None] and len(opened.orphans) == 1


@pytest.mark.parametrize("write", ["ask", "curve", "tell"])
def test_a_lost_connection_is_a_clear_error_and_the_study_resumes(database, admin, write):
    with opening(database) as opened:
        finish(opened.study, 1)
        trial = opened.study.ask(SPACE)
        writes = {
            "ask": lambda: opened.study.ask(SPACE),
            "curve": lambda: opened.add_curve(trial.number, {0: 1}),
            "tell": lambda: opened.study.tell(trial, 2),
        }
        disconnect(admin, database)
        with pytest.raises(StorageError, match="finished so far are kept"):
            writes[write]()
    with opening(database) as again:
        assert values(again.study) == [1, None] and [each.params for each in again.orphans] == [trial.params]
        assert again.study.trials[1].intermediate_values == {}
    assert values(opened.study) == [1, None]


def test_a_job_that_lost_its_lock_to_another_writes_nothing(database, admin):
    with opening(database) as first:
        disconnect(admin, database)
        with opening(database) as second:
            with pytest.raises(StorageError):
                first.study.ask(SPACE)
            assert second.study.trials == []


def test_a_pickled_study_opens_its_database_when_it_is_read(tmp_path):
    with opening(f"sqlite:///{tmp_path}/s.db") as opened:
        finish(opened.study, 1)
    assert values(pickle.loads(pickle.dumps(opened.study))) == [1]


def test_a_password_reaches_no_log_pickle_or_error(database, caplog):
    password = database.split(":")[2].partition("@")[0]
    caplog.set_level(logging.DEBUG)
    with opening(database) as opened:
        finish(opened.study, 1)
    assert password not in caplog.text + redact(opened.storage) + repr(pickle.dumps(opened.study))
    with pytest.raises(InputError, match="authentication failed") as error:
        open_storage(database.replace(password, password[::-1]))
    assert password[::-1] not in "".join(traceback.format_exception(error.value))


@pytest.mark.parametrize(
    "bad",
    [
        "oracle://me:hunter2@db/x",
        "postgresql://me:hunter2",
        "postgresql://me:a@hunter2@db/x",
        "postgresql:/me:hunter2@db/x",
        Path("postgresql://me:hunter2@db/x"),
        "host=db password=hunter2",
        "sqlite://",
        "",
        5,
        "file.txt",
        "file.txt/runs",
    ],
)
def test_a_bad_storage_is_refused_without_its_password(bad, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("file.txt").write_text("mine")
    with pytest.raises(InputError) as error:
        open_storage(bad)
    assert "hunter2" not in "".join(traceback.format_exception(error.value))
    assert [file.name for file in tmp_path.iterdir()] == ["file.txt"]


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("postgresql://me:a:b@c@db:5432/x", "postgresql://me:***@db:5432/x"),
        ("postgresql://me@corp:123@db/x", "postgresql://me@corp:***@db/x"),
        ("postgresql://me@db:5432/x?password=a", "postgresql://me@db:5432/x?password=***"),
        ("postgresql://db:5432/x", "postgresql://db:5432/x"),
        ("sqlite:///runs/a.db", "sqlite:///runs/a.db"),
    ],
)
def test_redact_hides_only_the_password(url, shown):
    assert redact(url) == shown


def test_a_missing_driver_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(InputError, match="pip install"):
        open_storage("postgresql:///studies")


def test_a_relative_folder_survives_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with opening("runs") as opened:
        monkeypatch.chdir(tmp_path.parent)
        finish(opened.study, 1)
    assert values(optuna.load_study(study_name="autoreg", storage=stock_journal(tmp_path / "runs"))) == [1]
