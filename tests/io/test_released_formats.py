"""What users stored with a release opens whole. Each archive in `fixtures` was written by the release of its format."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import sklearn

import autoreg
from autoreg.core.errors import InputError
from tests.fixtures import calls

ARCHIVES = sorted((Path(__file__).parents[1] / "fixtures").glob("format_*.tar.xz"))
RESULTS = ["table", "estimator", "blend", "stepped", "forest"]
# The archives were written with 1.9. Before 1.8, LogisticRegression has other settings and so is another model.
HAS_MULTI_CLASS = "multi_class" in calls.LogisticRegression().get_params()


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.name.partition(".")[0])
def stored(request, tmp_path):
    shutil.unpack_archive(request.param, tmp_path, filter="data")
    return tmp_path


def assert_as_shown(result, stored, name):
    shown, inputs = json.loads((stored / "shown.json").read_text())[name], calls.inputs_of(name)
    assert result.predict(inputs).tolist() == pytest.approx(shown["predictions"])
    assert result.before_refit.predict(inputs).tolist() == pytest.approx(shown["before_refit"])
    if shown["probabilities"]:
        np.testing.assert_allclose(result.predict_proba(inputs), shown["probabilities"], atol=1e-5)
    estimates = [[each.value, each.low, each.high] for each in (result.score, result.baseline, result.gain)]
    assert estimates == shown["estimates"]
    assert result.best_params == shown["best_params"]
    assert (result.threshold, result.improved) == (shown["threshold"], shown["improved"])
    assert [[each.code, each.evidence] for each in result.findings] == shown["findings"]
    assert [[each.state.name, each.value, each.params] for each in result.study.trials] == shown["trials"]


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_predicts_and_reports_as_it_did_and_can_be_saved_again(stored, name):
    result = autoreg.load(stored / "results" / name, step=calls.step)
    if name == "estimator" and HAS_MULTI_CLASS:
        with pytest.raises(InputError, match=rf"not work with {sklearn.__version__}\. Install scikit-learn==1\.9"):
            result.predict(calls.inputs_of(name))
        assert result.scores.metric in result.report(stored / "report.html").read_text()
        return
    assert_as_shown(result, stored, name)
    assert result.scores.metric in str(result)
    assert result.scores.metric in result.report(stored / "report.html").read_text()
    assert_as_shown(autoreg.load(result.save(stored / "again"), step=calls.step), stored, name)


def test_the_record_and_the_data_needs_keep_every_field(stored):
    folder = stored / "results" / "estimator"
    result, written = autoreg.load(folder), json.loads((folder / "result.json").read_text())["result"]["fields"]
    for part in ("record", "needs"):
        loaded = dataclasses.asdict(getattr(result, part))
        plain = {name: value for name, value in written[part]["fields"].items() if '"$"' not in json.dumps(value)}
        plain = {"techniques" if name == "recipe" else name: value for name, value in plain.items()}
        assert len(plain) > 10
        assert plain == {name: loaded[name] for name in plain}
    assert "rows" in str(result.data_needs(0.9))


@pytest.mark.parametrize("call", [calls.network_study, calls.table_study])
def test_the_same_call_continues_a_study(stored, call):
    storage = stored / "journal" if call is calls.network_study else f"sqlite:///{stored / 'study.db'}"
    result = call(storage, 5)
    if call is calls.table_study and HAS_MULTI_CLASS:
        assert result.study.study_name.startswith("autoreg-")
        assert "The model changed, so a new study began from the last one's best settings." in result.record.notes
        return
    assert result.study.study_name == "autoreg"
    assert "Continued the study 'autoreg', which had 3 trials." in result.record.notes
    assert len(result.study.trials) >= 5


def test_a_job_carries_on_with_its_history_and_its_model(stored):
    job = stored / "job"
    before = json.loads((job / "out" / "history.json").read_text())["runs"]
    assert "Nothing has changed since run 2" in calls.night(job, 400).stdout
    third = calls.night(job, 500)
    assert third.returncode == 0, third.stderr
    after = json.loads((job / "out" / "history.json").read_text())["runs"]
    assert [entry["run"] for entry in after] == [1, 2, 3]
    assert all(old.items() <= new.items() for old, new in zip(before, after, strict=False))
    assert set(autoreg.load(job / "out" / "current").predict(calls.inputs_of("table"))) == {"yes", "no"}
