"""One verdict and one next step, and figures that survive odd results."""

import ast
import functools
import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from optuna.distributions import FloatDistribution
from optuna.samplers import TPESampler
from sklearn.linear_model import LogisticRegression, Ridge

import autoreg
from autoreg import Action, Estimate, Finding
from autoreg.core.options import Options
from autoreg.finalize.record import Curves
from autoreg.needs.answer import DataNeeds
from autoreg.report.advice import next_step, verdict
from autoreg.report.calls import source_of_call
from autoreg.report.commands import advising_commands
from autoreg.report.plots.errors import short_names

QUICK = {"n_jobs": 1, "progress": False}
MORE_ROWS = Finding("needs_more_data", "warning", "A wide gap.", (Action("Collect more rows."),))
BOUNDARY = Finding("search_boundary", "info", "At the edge.", (Action("Search width below 0.5 too, through space=."),))


@pytest.fixture(scope="module")
def result():
    x = np.random.default_rng(0).normal(size=(400, 4))
    return autoreg.tune(LogisticRegression(C=1e-4), (x, x[:, 0] + x[:, 1] > 0.5), metric="f1", n_trials=4, **QUICK)


def changed(result, *, gain=0.2, goal=None, **fields):
    scores = replace(result.scores, score=Estimate(0.8, 0.78, 0.82), gain=Estimate(gain, gain - 0.1, gain + 0.1))
    record = replace(result.record, goal=goal, untuned=Curves([1.0], [1.0], 1, "done"))
    return replace(result, **{"scores": scores, "record": record, "findings": []} | fields)


def flat_curve():
    sizes = np.repeat([50, 100, 200, 400, 800], 3)
    return DataNeeds(
        metric="f1", greater_is_better=True, lowest=0.0, highest=1.0, goal=0.99, supplied=1000, trained=800,
        most_held_out=40_000, sizes=sizes.tolist(), scores=(0.8 - 0.5 / sizes).tolist(), train_scores=[1.0] * 15,
        could_fit_more=False, chance=0.1, standard_error=0.0, notes=[], seconds=1.0,
    )  # fmt: skip


def said(result):
    return " ".join(str(result).split())


def test_the_learning_curve_overrules_a_guess_that_more_rows_help(result, tmp_path):
    unmeasured = changed(result, goal=0.99, findings=[MORE_ROWS])
    assert "result.data_needs()" in next_step(unmeasured)
    measured = replace(unmeasured, needs=flat_curve())
    page = measured.report(tmp_path / "r.html").read_text(encoding="utf-8")
    assert next_step(measured) == measured.needs.next_step and next_step(measured).startswith("Regularise")
    assert "More rows alone are unlikely" in page and "Collect more rows" not in page + said(measured)


def test_a_wider_search_is_advised_only_where_the_search_gained(result):
    assert "Search width below" in next_step(changed(result, findings=[BOUNDARY]))
    lost = said(changed(result, gain=-0.05, findings=[BOUNDARY]))
    assert "Keep the untuned model" in lost and "Search width" not in lost and "your own settings" not in lost


def test_a_fault_comes_first_with_an_action_that_helped(result):
    actions = Action("Useless.", Estimate(-1, -2, 0)), Action("Drop the column.")
    assert next_step(changed(result, goal=0.99, findings=[Finding("leakage", "error", "", actions)])).endswith(
        "column."
    )


def test_the_command_line_is_advised_commands(result):
    with advising_commands():
        assert "`autoreg needs`" in said(changed(result, goal=0.99))
        assert "through --space." in said(changed(result, findings=[BOUNDARY]))
        assert "result." not in said(changed(result))


def test_a_decision_is_shown_beside_the_constant_one_and_its_shortfall_leads(result):
    assert f"{result.scores.decision.recall:.3g}" in said(result) and "Flag every row" in said(result)
    met = changed(result, goal=0.5)
    short = replace(met, scores=replace(met.scores, decision=replace(met.scores.decision, shortfall="it misses")))
    assert "is met" in said(met) and "not met, since it misses" in said(short) and "it misses" in verdict(short)


def test_the_sources_of_the_gain_and_the_returned_models_score_are_printed(result):
    sources = {"settings": Estimate(0.125, 0, 1), "refitting": Estimate(math.nan, math.nan, math.nan)}
    unmeasured = replace(result, scores=replace(result.scores, gain_sources=sources))
    assert "settings 0.125; refitting not measured. To measure the refit" in said(unmeasured)
    measured = replace(result, scores=replace(result.scores, returned=Estimate(0.75, 0.5, 1)))
    assert "Returned (refitted) 0.75 (0.5 to 1)" in said(measured) and "Returned" not in said(result)


def test_the_page_lists_the_checks_that_found_nothing(result, tmp_path):
    page = result.report(tmp_path / "r.html").read_text(encoding="utf-8")
    assert "leakage" in page.split("Checks that found nothing")[1].split("</section>")[0].lower()


def test_own_training_code_says_what_its_score_rests_on(tmp_path):
    def train():
        rate = autoreg.suggest("rate", 1.0, FloatDistribution(0, 1))
        for epoch in range(1, 6):
            autoreg.log(val_loss=rate + 1 / epoch, test_loss=7.25)

    own = autoreg.tune(train, n_trials=4, storage=tmp_path / "study", **QUICK)
    page = own.report(tmp_path / "r.html").read_text(encoding="utf-8")
    assert verdict(own).startswith("On the data that chose the winner") and "test_loss 7.25 7.25" in said(own)
    assert "autoreg.using(result)" in page and "95%" not in said(own) and "gain is real" not in said(own)
    assert own.plot("curves").layout.xaxis.title.text == "log" and not own.plot("errors").data


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, functools.partial(torch.optim.SGD, momentum=0.9)])
def test_the_call_to_repeat_a_run_rebuilds_its_options(optimizer, monkeypatch):
    loss, sampler = torch.nn.CrossEntropyLoss(label_smoothing=0.1), TPESampler()
    training = autoreg.Training(optimizer, lr=0.1, patience=None, loss=loss, scheduler=lambda optimizer: None)
    options = Options(training=training, sampler=sampler, space={"lr": FloatDistribution(0.1, 1), "a": autoreg.OFF})
    source, calls = source_of_call("model, data", options.describe()), []
    monkeypatch.setattr(autoreg, "tune", lambda *_, **given: calls.append(Options(**given)))
    given = {"loss": loss, "sampler": sampler, "scheduler": training.scheduler}
    exec(compile(ast.parse(source), "page", "exec"), {"autoreg": autoreg, "model": 0, "data": 0} | given)
    assert calls[0].describe() == options.describe() and calls[0].training.loss is loss


def test_long_names_stay_apart():
    names = [f"customer_{word}_request_pending" for word in ("refund", "return", "transfer")]
    assert all(word in label for word, label in zip(("refund", "return", "transfe"), short_names(names), strict=True))
    alike = [f"{'x' * 9}{one}{'y' * 20}{other}{'z' * 9}" for one in "ab" for other in "cd"]
    assert len(set(short_names(alike))) == 4


def test_targets_keep_their_names():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 4)), columns=["a", "b", "price", "demand"])
    tuned = autoreg.tune(Ridge(), autoreg.Data(table, target=["price", "demand"]), n_trials=1, **QUICK)
    assert [each.text for each in tuned.plot("errors").layout.annotations] == ["price", "demand"]


def test_the_report_of_a_table_shows_which_columns_matter(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2)), columns=["noise", "signal"])
    tuned = autoreg.tune(Ridge(), (table, 3 * table.signal), n_trials=1, **QUICK)
    assert "Which columns matter" in tuned.report(tmp_path / "r.html").read_text(encoding="utf-8")
    assert tuned.plot("columns").layout.yaxis.ticktext == ("signal", "noise")


def test_a_diverged_run_neither_draws_an_empty_grid_nor_flattens_the_other(result):
    def curves(untuned):
        tuned = Curves([1.0, 0.4], [1.0, 0.5], 2, None)
        return replace(result, record=replace(result.record, untuned=untuned, tuned=tuned)).plot("curves")

    assert "xaxis2" not in curves(Curves([math.inf], [math.nan], 0, "diverged")).layout.to_plotly_json()
    assert curves(Curves([2.0, 1e30], [2.0, 1e30], 1, "diverged")).layout.yaxis.range[1] < 3
