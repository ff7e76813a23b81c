import html
import json
import math
import pickle
import re
from dataclasses import replace

import numpy as np
import optuna
import pytest
import torch
from optuna.distributions import CategoricalDistribution, FloatDistribution
from optuna.trial import TrialState, create_trial
from plotly.graph_objects import Figure
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import confusion_matrix, precision_score, recall_score
from torch import nn

import autoreg
from autoreg import Estimate, InputError
from autoreg.core.target import Target
from autoreg.finalize.record import Curves
from autoreg.finalize.scoring import Tested as Held
from autoreg.report.display import Displayable
from autoreg.report.document import Document, Section, Table
from autoreg.report.plot import Plot, band
from autoreg.report.plots.errors import errors, reliability
from autoreg.report.plots.outcomes import TrialOutcomes
from autoreg.report.plots.parameters import explained_share, importance_shares

NAMES = ["curves", "trials", "effects", "importances", "history", "patience", "errors"]
QUICK = {"n_jobs": 1, "progress": False}


@pytest.fixture(scope="module")
def result(rings):
    """As it would be loaded: without its data."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 2))
    return replace(
        autoreg.tune(model, rings, n_trials=12, training=autoreg.Training(max_epochs=20), **QUICK), context=None
    )


def named(figure, name):
    return [trace for trace in figure.data if trace.name == name]


def words(page):
    """What a reader sees, apart from the figures."""
    page = re.sub(r"<(script|style)>.*?</\1>", "", page, flags=re.DOTALL)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


def study_of(trials, direction="minimize"):
    study = optuna.create_study(direction=direction)
    study.add_trials(trials)
    return study


def test_curves_show_both_models_with_the_best_epoch_and_the_stop(result):
    figure, runs = result.plot("curves"), (result.record.untuned, result.record.tuned)
    for number, run in enumerate(runs):
        assert named(figure, "training")[number].y == pytest.approx(run.train_loss, rel=1e-5)
        assert named(figure, "validation")[number].y == pytest.approx(run.val_loss, rel=1e-5)
        assert named(figure, "best epoch")[number].x == (np.argmin(run.val_loss) + 1,)
        assert named(figure, "stop")[number].x == (len(run.val_loss),)
    assert figure.layout.yaxis.range == figure.layout.yaxis2.range
    assert figure.layout.yaxis.title.text == "log loss (nats)"


def test_trials_are_marked_where_they_were_pruned(result):
    pruned = result.study.get_trials(states=[TrialState.PRUNED])
    (marks,) = named(result.plot("trials"), "pruned")
    assert dict(zip(marks.customdata, marks.x, strict=True)) == {t.number: t.last_step for t in pruned} != {}
    assert marks.y == pytest.approx([t.intermediate_values[t.last_step] for t in pruned], rel=1e-5)


def test_effects_mark_your_value_and_the_chosen_one(result):
    figure = result.plot("effects")
    axis = next(axis for axis in figure.select_xaxes() if axis.title.text == "lr").plotly_name.replace("axis", "")
    traces = {trace.name: trace for trace in figure.data if trace.xaxis == axis}
    assert traces["your value"].x == (1e-3, 1e-3)
    assert traces["chosen value"].x == (result.best_params["lr"],) * 2
    best = {}
    for trial in sorted(result.study.trials, key=lambda trial: -min(trial.intermediate_values.values())):
        best[trial.params["lr"]] = min(trial.intermediate_values.values())
    curve = traces["best at each value"]
    assert dict(zip(curve.x, curve.y, strict=True)) == pytest.approx(best, rel=1e-5)


def test_patience_shows_each_stop_and_its_score(result):
    figure, stops = result.plot("patience"), result.record.stopping
    epochs, scores = named(figure, "")
    assert figure.layout.xaxis.ticktext == ("3", "5", "10", "20", "50")
    assert list(epochs.y) == [each.epoch for each in stops]
    assert scores.y == pytest.approx([each.value for each in stops], rel=1e-5)


def test_history_follows_the_direction_and_owns_up_to_trials_it_leaves_out(result, tmp_path):
    scores = [0.8, 0.7, 0.9, -500, 0.85, 0.82, 0.81, 0.83]
    trials = [*(create_trial(value=score) for score in scores), create_trial(state=TrialState.FAIL)]
    odd = replace(result, study=study_of(trials, "maximize"), record=replace(result.record, winner=2))
    figure = odd.plot("history")
    assert named(figure, "best so far")[0].y == (0.8, 0.8, *[0.9] * 6)
    assert 0.6 < figure.layout.yaxis.range[0] < 0.7
    page = words(odd.report(tmp_path / "r.html").read_text())
    assert "Not shown: 1 trial with no score and 1 trial far worse than the rest." in page


@pytest.mark.parametrize("seed", range(3))
def test_importances_find_the_parameter_that_matters_among_pruned_trials(seed):
    rng, ladder = np.random.default_rng(seed), [0, 1e-4, 1e-3, 1e-2, 0.1, 1]
    space = {"idle": FloatDistribution(0, 1), "decay": CategoricalDistribution(ladder)}
    trials = [
        create_trial(
            state=TrialState.PRUNED,
            params={"idle": rng.random(), "decay": ladder[rung]},
            distributions=space,
            intermediate_values={1: (rung - 3) ** 2 + rng.normal(0, 0.3)},
        )
        for rung in rng.integers(6, size=80)
    ]
    shares = importance_shares(TrialOutcomes.of(study_of(trials)))
    assert list(shares) == ["decay", "idle"]
    assert shares["decay"] > 0.8 and shares["idle"] < 0.15


def test_the_explained_share_is_the_effect_size_of_the_kruskal_wallis_test():
    from scipy.stats import kruskal

    rng = np.random.default_rng(0)
    groups = rng.integers(4, size=60)
    costs = (groups + rng.normal(size=60)).round()
    statistic = kruskal(*(costs[groups == group] for group in range(4))).statistic
    assert explained_share(groups, costs) == pytest.approx((statistic - 3) / (60 - 4))


def test_errors_agree_with_scikit_learn_at_a_tuned_threshold():
    rng = np.random.default_rng(0)
    chance = rng.random(400)
    y, said = (rng.random(400) < chance).astype(int), chance >= 0.3
    target = Target("classes", np.array(["no", "yes"]), positive=1)
    figure = Figure(errors(target, Held(y, np.c_[1 - chance, chance], 0.3)).as_one())
    assert np.array(figure.data[0].text, int).tolist() == confusion_matrix(y, said).tolist()
    assert named(figure, "precision")[0].x == pytest.approx(precision_score(y, said, average=None), rel=1e-5)
    assert named(figure, "recall")[0].x == pytest.approx(recall_score(y, said, average=None), rel=1e-5)


def test_calibration_shows_overconfidence():
    rng = np.random.default_rng(0)
    chance = rng.uniform(0.5, 1, 20_000)
    given, came_true = reliability(chance, rng.random(20_000) < chance - 0.2)
    assert came_true == pytest.approx(np.array(given) - 0.2, abs=0.03)


def test_of_many_classes_the_worst_are_named_and_no_row_is_lost():
    y = np.repeat(np.arange(77), 4)
    said = np.where(y == 60, 71, y)
    target = Target("classes", np.array([f"a long name for intent {number}" for number in range(77)]))
    figure = Figure(errors(target, Held(y, np.eye(77)[said], None)).as_one())
    names, cells = figure.layout.yaxis.ticktext, figure.data[0].text
    assert len(names) == 13 and [name[-2:] for name in names[-3:]] == ["60", "71", "s)"]
    assert cells[10][11] == "4"
    assert sum(int(cell or 0) for row in cells for cell in row) == len(y)


def test_ignored_tokens_are_not_counted():
    y, target = np.array([[0, 1, -100], [2, -100, -100]]), Target("tokens", np.arange(3), (3,))
    plot = errors(target, Held(y, np.eye(3)[np.ones((2, 3), int)], None))
    assert plot.note.startswith("3 tokens")
    assert plot.panels[0]["data"][0]["text"] == [["", "1", ""]] * 3


def test_each_label_has_its_own_precision_and_recall():
    y, chances = np.array([[1, 0], [1, 1], [0, 1.0]]), np.array([[0.9, 0.1], [0.2, 0.1], [0.1, 0.3]])
    figure = Figure(errors(Target("multilabel", np.arange(2), (2,)), Held(y, chances, None)).as_one())
    assert named(figure, "precision")[0].x == (1, None)
    assert named(figure, "recall")[0].x == (0.5, 0)


@pytest.mark.parametrize("shape", [(), (3,)])
def test_residuals_are_in_the_targets_units(shape):
    y = np.random.default_rng(0).normal(1000, 100, (50, *shape))
    figure = Figure(errors(Target("regression", shape=shape), Held(y, y - 7, None)).as_one())
    residuals = [trace.y for trace in figure.data if trace.type == "scatter" and trace.mode == "markers"]
    assert np.array(residuals) == pytest.approx(np.full((math.prod(shape), 50), 7))


def test_the_page_leads_with_the_answer(result, tmp_path):
    path = result.report(tmp_path / "new folder" / "report.html")
    page = words(path.read_text(encoding="utf-8"))
    parts = [str(result).splitlines()[0], str(result.score), "What changed", "The search", "To repeat this run"]
    places = [page.index(part) for part in parts]
    assert places == sorted(places)
    assert all(how in page for how in result.record.changes.values())


def test_the_pages_call_retrains_the_chosen_settings(result, rings, tmp_path):
    _, call = re.findall(r"<pre>(.*?)</pre>", result.report(tmp_path / "r.html").read_text(encoding="utf-8"))
    model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 2))
    again = eval(html.unescape(call), {"autoreg": autoreg, "model": model, "data": rings})
    assert again.best_params == result.best_params


def test_a_notebook_gets_the_summary_and_no_script(result):
    fragment = result._repr_html_()
    assert str(result.gain) in words(fragment)
    assert "<script" not in fragment and len(fragment) < 20_000


def test_a_saved_result_plots_the_same_without_its_data(result, tmp_path):
    for loaded in (autoreg.load(result.save(tmp_path / "run")), pickle.loads(pickle.dumps(result))):
        assert [loaded.plot(name).to_json() for name in NAMES] == [result.plot(name).to_json() for name in NAMES]
        assert "result.data_needs()" in loaded.plot("data_needs").layout.annotations[0].text


def test_a_baseline_that_diverged_is_told_in_words(result, tmp_path):
    nan, diverged = math.nan, Curves([math.inf], [math.nan], 0, "diverged")
    scores = replace(
        result.scores,
        baseline=Estimate(nan, nan, nan),
        gain=Estimate(nan, nan, nan),
        score=Estimate(0.25, -math.inf, math.inf),
        doubt="your own settings gave no model",
    )
    odd = replace(result, scores=scores, record=replace(result.record, untuned=diverged), findings=[])
    page = words(odd.report(tmp_path / "r.html").read_text(encoding="utf-8"))
    assert "No gain is claimed" in page and "Untuned: diverged at epoch 1" in page and "Gain not measured" in page
    assert not re.search(r"\b(nan|inf)\b", page)


def test_one_trial_of_a_custom_loss_says_why_there_is_nothing_to_draw(rings, tmp_path):
    def gaussian(output, target):
        return ((output[:, 0] - target.flatten()) ** 2 * (-output[:, 1]).exp() + output[:, 1]).mean()

    x, training = rings[0], autoreg.Training(loss=gaussian, max_epochs=3)
    lone = autoreg.tune(nn.Linear(6, 2), (x, x[:, 0] * 0.37), n_trials=1, training=training, **QUICK)
    empty = {name: figure.layout.annotations[0].text for name in NAMES if not (figure := lone.plot(name)).data}
    assert list(empty) == ["effects", "importances", "errors"] and "your own loss" in empty["errors"]
    assert "no other settings were tried" in words(lone.report(tmp_path / "r.html").read_text(encoding="utf-8"))


def test_an_estimator_has_stages_and_gains_a_section_once_its_data_needs_are_plotted(rings, tmp_path):
    x = rings[0]
    tuned = autoreg.tune(LogisticRegression(), (x, x[:, 0] + x[:, 1] ** 2 > 1), n_trials=4, **QUICK)
    assert tuned.plot("curves").layout.xaxis.title.text == "stage"
    assert "does not apply" in tuned.plot("patience").layout.annotations[0].text
    assert "How much data" not in words(tuned.report(tmp_path / "r.html").read_text(encoding="utf-8"))
    assert tuned.plot("data_needs").layout.xaxis.type == "log"
    assert "How much data" in words(tuned.report(tmp_path / "r.html").read_text(encoding="utf-8"))


def test_a_report_of_2000_long_trials_stays_small_and_marks_every_trial(result, tmp_path):
    rng, some = np.random.default_rng(0), result.study.trials[1:]
    trials = [
        create_trial(
            state=TrialState.PRUNED,
            params=some[number % len(some)].params,
            distributions=some[0].distributions,
            intermediate_values=dict(enumerate(rng.random(100).tolist(), 1)),
        )
        for number in range(2000)
    ]
    path = replace(result, study=study_of(trials)).report(tmp_path / "r.html")
    assert path.stat().st_size < 10e6
    figures = re.findall(r'data-figure="([^"]*)"', path.read_text(encoding="utf-8"))
    traces = [trace for figure in figures for trace in json.loads(html.unescape(figure))["data"]]
    assert [trace["x"] for trace in traces if trace.get("legendgroup") == "pruned"][1] == [100] * 1999


def test_anything_displayable_gets_a_page_that_carries_plotly_only_for_figures(tmp_path):
    class Answer(Displayable):
        def __init__(self, *blocks):
            self.blocks = blocks

        def document(self):
            return Document("Title", ["Yes."], [Section("Why", self.blocks), Section("Empty", [])])

    figure = Plot.single("a < b", "x", "y", [band("", [1, 2], [0, 1], [2, 3])])
    plain = Answer(Table(["<i>"], [[1.23456]])).report(tmp_path / "plain.html").read_text(encoding="utf-8")
    assert words(plain).endswith("Yes. Why <i> 1.235") and "<script" not in plain
    page = words(Answer(figure).report(tmp_path / "r.html").read_text(encoding="utf-8"))
    assert "Why a < b This figure needs JavaScript. In JupyterLab" in page


def test_mistakes_name_their_remedy(result, tmp_path):
    with pytest.raises(InputError, match="Did you mean 'curves'"):
        result.plot("curve")
    with pytest.raises(InputError, match="cannot be written"):
        result.report(tmp_path)
