"""Promise 15: every figure is as measured, and no page claims a gain that was not."""

import math

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import autoreg
from autoreg import Data, Training
from autoreg.jobs.outcome import facts_of, gates_of_result, plain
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
