import json
import math
import subprocess
import sys
from dataclasses import replace

import optuna
import pytest
from plotly.graph_objects import Figure
from torch import nn

import autoreg
from autoreg import Action, Estimate, Finding
from autoreg.report.dashboard import publish

dashboard = pytest.importorskip("optuna_dashboard")
QUICK = {"n_trials": 3, "training": autoreg.Training(max_epochs=4), "n_jobs": 1, "progress": False}


@pytest.fixture(params=["folder", "sqlite"])
def result(request, network, rings, tmp_path):
    storage = tmp_path / "study" if request.param == "folder" else f"sqlite:///{tmp_path}/study.db"
    return autoreg.tune(network, rings, storage=storage, **QUICK)


def figures(study):
    from optuna_dashboard._custom_plot_data import get_plotly_graph_objects

    stored = get_plotly_graph_objects(study._storage.get_study_system_attrs(study._study_id))
    return {name: Figure(json.loads(text)) for name, text in stored.items()}


def test_tune_leaves_a_note_and_figures_that_the_dashboard_reads(result):
    note, shown = dashboard.get_note(result.study).replace("\\", ""), figures(result.study)
    assert str(result).splitlines()[0] in note and str(result.score) in note
    assert all(finding.evidence in note for finding in result.findings)
    assert sorted(figure.layout.title.text for figure in shown.values()) == [
        "Calibration",
        "Confusion (counts)",
        "Precision and recall",
        "Training and validation loss",
        "What each patience would have done",
    ]
    assert shown["autoreg-curves-0"].data == result.plot("curves").data


def test_a_new_summary_replaces_a_longer_one_and_spares_what_people_wrote(result):
    long = Finding("leakage", "error", "lengthy " * 3000, (Action("Drop it.", Estimate(0.2, 0.1, 0.3)),))
    publish(replace(result, findings=[long]), result.study._storage, deadline=math.inf)
    note = dashboard.get_note(result.study)
    assert note.count("lengthy") == 3000 and "Drop it. Measured gain: 0.2 (0.1 to 0.3)" in note.replace("\\", "")
    dashboard.save_note(result.study, f"Above.\n\n{note}\n\nBelow.")
    publish(result, result.study._storage, deadline=math.inf)
    note = dashboard.get_note(result.study)
    assert note.startswith("Above.") and note.endswith("Below.")
    assert "lengthy" not in note and note.count("#### Scores") == 1


def test_repeating_a_finished_call_writes_nothing_more_for_the_dashboard(network, rings, tmp_path):
    def records():
        autoreg.tune(network, rings, storage=tmp_path, **QUICK)
        return sum(path.read_bytes().count(b"dashboard:") for path in tmp_path.iterdir())

    first, second, third = records(), records(), records()
    assert 0 < first <= second == third


def test_past_the_deadline_only_the_note_is_written(network, rings):
    result = replace(autoreg.tune(network, rings, **QUICK), study=optuna.create_study())
    publish(result, result.study._storage, deadline=-math.inf)
    assert "#### Scores" in dashboard.get_note(result.study) and figures(result.study) == {}


def test_one_trial_of_a_regressor_is_published_too(rings, tmp_path):
    x = rings[0]
    result = autoreg.tune(nn.Linear(6, 1), (x, x[:, 0] * 0.37), storage=tmp_path, **QUICK | {"n_trials": 1})
    assert "no other settings were tried" in dashboard.get_note(result.study)
    assert figures(result.study)["autoreg-errors-0"].layout.yaxis.title.text == "residual (target's units)"


def test_publishing_imports_neither_the_dashboard_nor_plotly():
    code = "import sys, autoreg.report.dashboard; print({'optuna_dashboard', 'plotly', 'jinja2'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "set()\n"
