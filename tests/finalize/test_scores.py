"""Promise 15: every figure is as measured, and no page claims a gain that was not."""

import math

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Ridge

import autoreg
from autoreg import Data, Training
from autoreg.cli.output import facts_of, gates_of_result, plain
from autoreg.core.intervals import Scored
from autoreg.core.metrics import resolve_metric
from autoreg.core.target import Target
from autoreg.finalize.tails import Errors, allowing_for_tails
from autoreg.report.markdown import to_markdown
from autoreg.report.summary import summarize

QUICK = {"n_jobs": 1, "progress": False}


def pages(result):
    return [" ".join(str(result).split()), result._repr_html_(), to_markdown(summarize(result))]


def assert_no_gain_is_shown(result):
    assert np.isnan([result.gain.value, result.gain.low, result.gain.high]).all()
    for page in pages(result):
        assert "No gain is claimed" in page and "not measured" in page
        assert not any(words in page for words in ("within noise", "gain is real", " nan"))
    assert plain(facts_of(result))["gain"]["value"] is None
    assert gates_of_result(result, ["no-improvement"])


def test_a_baseline_that_was_cut_short_gives_no_gain(rings, network):
    endless = Training(max_epochs=10**5, patience=None, lr=1e-5)
    result = autoreg.tune(network, rings, training=endless, timeout=1, **QUICK)
    assert "cut short by the timeout" in result.scores.doubt
    assert_no_gain_is_shown(result)


@pytest.mark.filterwarnings("ignore")
def test_a_metric_that_is_undefined_is_not_within_noise(rings):
    x, y = rings
    data = Data((x[:500], y[:500]), test=(x[500:][y[500:] == 1], y[500:][y[500:] == 1]))
    result = autoreg.tune(LogisticRegression(), data, metric="auc", n_trials=2, **QUICK)
    assert math.isnan(result.score.value) and "ROC AUC is undefined" in result.scores.doubt
    assert_no_gain_is_shown(result)


def test_a_gain_is_the_difference_of_the_scores_even_where_none_is_claimed():
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(400, 150)), rng.integers(2, size=400)
    result = autoreg.tune(LogisticRegression(C=100), noise, n_trials=6, **QUICK)
    assert result.gain.value == pytest.approx(result.baseline.value - result.score.value)
    assert result.gain.low > 0 and "no better than a guess" in result.scores.doubt
    assert not result.scores.gain_is_real
    assert not any("gain is real" in page for page in pages(result))


NOISE = {
    "normal": lambda rng, n: rng.normal(size=n),
    "log-normal": lambda rng, n: rng.lognormal(0, 1.5, n) - np.exp(1.125),
    "Pareto": lambda rng, n: rng.pareto(2.5, n) - 1 / 1.5,
}


@pytest.mark.parametrize("name", ["rmse", "mae", "r2"])
@pytest.mark.parametrize("noise", NOISE)
def test_intervals_hold_the_truth_with_heavy_tails_and_stay_narrow_with_light_ones(noise, name):
    metric, rng = resolve_metric(name, Target("regression")), np.random.default_rng(0)

    def draw(n):
        said = rng.normal(0, 3, n)
        return said + NOISE[noise](rng, n), said

    truth, holds, widths = metric.score(*draw(10**6)), [], []
    for y, said in (draw(1500) for _ in range(100)):
        plain = Scored.of(metric, y[:225], said[:225], np.arange(225) % 30).estimate()
        wide = allowing_for_tails(plain, metric.name, Errors(y[:480], said[:480], 225), y)
        assert wide.value == plain.value
        holds.append(wide.low <= truth <= wide.high)
        widths.append((wide.high - wide.low) / (plain.high - plain.low))
    assert np.mean(holds) >= 0.9
    assert np.median(widths) < (1.05 if noise == "normal" else 4)


def test_huge_targets_among_the_training_rows_widen_the_printed_interval():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(21_500, 3))
    y = 3 * x[:, 0] + rng.lognormal(0, 1.5, len(x))
    mild = np.flatnonzero(y[1200:1500] < 25) + 1200
    result = autoreg.tune(Ridge(), Data((x[:1200], y[:1200]), test=(x[mild], y[mild])), n_trials=1, **QUICK)
    on_new_rows = np.sqrt(np.mean((result.predict(x[1500:]) - y[1500:]) ** 2))
    assert 2 * result.score.value < on_new_rows < result.score.high
