"""Jobs over several nights, through the command line."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import autoreg
from autoreg.cli.jobs import history
from autoreg.cli.main import main

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame(RNG.normal(size=(3000, 4)).round(4), columns=list("abcd"))
ROWS["y"] = 20 + 2 * ROWS.a + 2 * ROWS.b + ROWS.c + RNG.normal(0, 0.5, 3000)
CLASSES = ROWS.assign(y=pd.qcut(ROWS.y, 3, ["p", "q", "r"]).astype(str))
UNSEEN = ROWS[2500:]


class Job:
    def __init__(self, folder, capsys):
        self.folder, self.out, self.capsys = folder, folder / "out", capsys
        self.set()

    def set(self, more="", model="Ridge"):
        text = f'data = "rows.csv"\ntarget = "y"\nout = "out"\nmodel = "sklearn.linear_model:{model}"\n'
        (self.folder / "job.toml").write_text(f"{text}n_trials = 1\nn_jobs = 1\n{more}")

    def __call__(self, rows=None, *flags, code=0):
        if rows is not None:
            rows.to_csv(self.folder / "rows.csv", index=False)
        found = main(["run", str(self.folder / "job.toml"), "--json", "--quiet", *flags])
        out, self.said = self.capsys.readouterr()
        assert found == code, self.said
        return json.loads(out)["status"] if out else None

    def error(self, rows=UNSEEN):
        return np.sqrt(np.mean((autoreg.load(self.out / "current").predict(rows) - rows.y) ** 2))

    def forget_exports(self):
        """As the folder of a version that kept no evidence."""
        runs = json.loads((self.out / "history.json").read_text())["runs"]
        runs = [{key: value for key, value in entry.items() if key != "export"} for entry in runs]
        (self.out / "history.json").write_text(json.dumps({"runs": runs}))
        shutil.rmtree(self.out / "evidence")


@pytest.fixture
def job(tmp_path, capsys):
    return Job(tmp_path, capsys)


def test_labels_not_yet_filled_in_fail_on_a_retry_too(job):
    job.set('time = "day"')
    rows = ROWS[:900].assign(day=pd.date_range("2020", periods=900))
    job(rows[:600])
    assert job(rows.assign(y=rows.y.mask(rows.index >= 870, 0))[::-1], code=3) == "rejected"
    assert job(code=3) == "unchanged" and "30 rows in a row at one end all have the label 0" in job.said
    assert job.error() < 0.55
    job(rows)


@pytest.mark.parametrize("kept_evidence", [True, False])
def test_new_units_are_taken_up_by_the_third_export_and_a_retry_is_none(job, kept_evidence):
    rows = ROWS.assign(a=1000 * ROWS.a)
    job(ROWS[:500])
    if not kept_evidence:
        job.forget_exports()
    job(rows[:550], code=3)
    job(rows[:550][::-1], code=3)
    job(rows[:600], code=3)
    assert "'a'" in job.said and job.error() < 0.55
    assert job(rows[:650]) == "promoted" and job.error(rows[2500:]) < 0.55


def test_a_leak_is_never_accepted_and_its_repair_displaces_a_model_of_it(job):
    leaky = ROWS.assign(paid=3 * ROWS.y)
    for count in (400, 450, 500):
        assert job(leaky[:count], code=3) == "rejected" and "'paid' gives the target away" in job.said
    assert not (job.out / "current").exists()
    job(None, "--promote", "3")
    assert job() == "unchanged"
    assert job(ROWS[:500]) == "promoted" and job.error() < 0.55


@pytest.mark.parametrize("flaw", [ROWS.assign(y=ROWS.y[::-1].to_numpy()), ROWS.assign(paid=3 * ROWS.y)])
def test_a_bad_incumbent_with_no_evidence_is_displaced_at_once(job, flaw):
    job(flaw[:500], code=3)
    job(None, "--promote", "1")
    job.forget_exports()
    assert job(ROWS[:550]) == "promoted" and job.error() < 0.55


def test_a_sorted_export_that_is_cut_short_loses_no_class(job):
    job.set(model="LogisticRegression")
    rows = CLASSES[:900].sort_values("y")
    assert job(rows[:450]) == "promoted"  # a first night cannot know
    assert job(rows) == "promoted"
    assert job(rows[:450], code=3) == "rejected" and "'r' has no rows" in job.said
    assert autoreg.load(job.out / "current").classes.tolist() == ["p", "q", "r"]


def test_a_gained_column_wins_without_an_id(job):
    job(ROWS[:500].drop(columns="a"))
    assert job(ROWS[:500]) == "promoted" and job.error() < 0.55


def test_deleting_a_run_after_a_full_disk_does_not_block_the_job(job, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(history, "copy_result", full_disk)
        job(ROWS[:200], code=1)
    shutil.rmtree(job.out / "runs/0001")
    assert job() == "promoted" and job.error() < 0.6
    assert pd.read_csv(job.out / "history.csv")["status"].tolist() == ["interrupted", "promoted"]


def test_a_kill_at_any_rename_leaves_nothing_stray_and_the_histories_agree(job, monkeypatch, tmp_path_factory):
    """The folder is copied as it stands before each rename, which is what a kill there would leave."""
    job(ROWS[:150].drop(columns="a"))
    moments = []

    def copying(rename):
        def copy_first(source, target):
            moments.append(shutil.copytree(job.folder, tmp_path_factory.mktemp("kill"), dirs_exist_ok=True))
            return rename(source, target)

        return copy_first

    with monkeypatch.context() as patch:
        for name in ("replace", "rename"):
            patch.setattr(Path, name, copying(getattr(Path, name)))
        assert job(ROWS[:150]) == "promoted"

    def listing(out):
        files = (each.relative_to(out) for each in out.rglob("*") if "study" not in each.parts[-2:])
        return sorted(str(each.parent / each.name.split("-")[0]) for each in files)

    def agree(out):
        statuses = [entry["status"] for entry in json.loads((out / "history.json").read_text())["runs"]]
        return pd.read_csv(out / "history.csv")["status"].tolist() == statuses

    assert len(moments) >= 7
    for folder in moments:
        after = Job(folder, job.capsys)
        assert not (after.out / "history.csv").exists() or agree(after.out)
        after()
        assert agree(after.out) and listing(after.out) == listing(job.out)


def test_old_runs_are_deleted_but_not_the_current_one_nor_the_users_files(job):
    job.set("keep_runs = 1")
    job(ROWS[:150])
    job(None, "--force")
    (job.out / "runs/0002/notes.txt").write_text("mine")
    job(None, "--force")
    job(None, "--force")
    assert sorted(each.name for each in (job.out / "runs").iterdir()) == ["0001", "0002", "0004"]
    assert [each.name for each in (job.out / "runs/0002").iterdir()] == ["notes.txt"]
    assert [each.name for each in (job.out / "evidence").iterdir()] == ["0004.npz"]
    job(None, "--promote", "3", code=2)
    assert "deleted" in job.said
