"""`extrapolate`, on curves whose truth is known."""

import doctest
import json
import subprocess
import sys
from dataclasses import astuple

import numpy as np
import pytest

import autoreg
from autoreg.needs import extrapolation

SIZES = 100 * 2.0 ** np.arange(6)


def law(n, floor=0.1, scale=2.0, rate=0.5):
    return floor + scale * n**-rate


def noisy_runs(seed, truth=law, noise=0.03, runs=3):
    sizes = np.repeat(SIZES, runs)
    return sizes, truth(sizes) * np.exp(np.random.default_rng(seed).normal(0, noise, sizes.size))


@pytest.mark.parametrize("shape", [(0.1, 2, 0.5), (0, 3, 0.4), (0.05, 1, 0.3), (0.3, 3, 0.6), (0.02, 20, 0.8)])
def test_a_power_law_is_continued(shape):
    curve = autoreg.extrapolate(SIZES, law(SIZES, *shape))
    for n, tolerance in [(300, 0.01), (3200, 0.02), (6400, 0.03), (32_000, 0.15)]:
        estimate = curve.predict(n)
        assert estimate.value == pytest.approx(law(n, *shape), rel=tolerance)
        assert estimate.level == 0.8
    far = curve.predict(320_000)
    assert far.low < law(320_000, *shape) < far.high


@pytest.mark.parametrize("multiple", [0.2, 1, 2, 10, 100])
def test_intervals_hold_the_truth_most_of_the_time_and_beat_no_change(multiple):
    rng = np.random.default_rng(0)
    held, misses, unchanged = [], [], []
    for seed in range(200):
        shape = rng.uniform(0, 0.2), rng.uniform(1, 3), rng.uniform(0.25, 0.6)
        sizes, errors = noisy_runs(seed, lambda n, shape=shape: law(n, *shape), runs=rng.integers(1, 4))
        estimate, truth = autoreg.extrapolate(sizes, errors).predict(3200 * multiple), law(3200 * multiple, *shape)
        held.append(estimate.low <= truth <= estimate.high)
        misses.append(abs(estimate.value - truth))
        unchanged.append(abs(errors[sizes == 3200].mean() - truth))
    assert 0.72 < np.mean(held) < 0.99
    if multiple != 1:
        assert np.mean(misses) < 0.6 * np.mean(unchanged)


def test_the_interval_widens_with_distance_and_with_noise():
    quiet, loud = (autoreg.extrapolate(*noisy_runs(0, noise=noise)) for noise in (0.01, 0.15))
    widths = [quiet.predict(n).high / quiet.predict(n).low for n in (3200, 6400, 32_000, 320_000)]
    assert widths == sorted(set(widths))
    assert loud.predict(6400).high / loud.predict(6400).low > widths[1]


def test_a_training_error_that_has_met_the_other_leaves_less_to_gain():
    sizes, errors = noisy_runs(0)
    met, apart = (autoreg.extrapolate(sizes, errors, share * errors).predict(32_000) for share in (0.97, 0))
    assert met.value > apart.value


@pytest.mark.parametrize("seed", range(40))
def test_any_valid_input_gives_ordered_finite_figures_that_never_rise(seed):
    rng = np.random.default_rng(seed)
    sizes = np.ceil(10 ** rng.uniform(0, rng.choice([1, 4, 12]), rng.choice([1, 2, 5, 30, 5000])))
    errors, train_errors = rng.lognormal(0, rng.choice([0, 0.1, 3]), (2, sizes.size)) * (rng.random(sizes.size) < 0.8)
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        curve = autoreg.extrapolate(sizes, errors, train_errors)
        figures = np.array([(e.low, e.value, e.high) for e in map(curve.predict, np.geomspace(1, 1e18, 80))])
        answers = [curve.rows_for(goal) for goal in (0, errors.mean() / 2, errors.max())]
    assert np.isfinite(figures).all() and (figures >= 0).all()
    assert (np.diff(figures, axis=1) >= 0).all()
    assert (np.diff(figures, axis=0) <= 1e-12 * figures[1:]).all()
    for answer in answers:
        assert (answer.rows is not None) == (answer.verdict == "reachable")
        assert answer.rows is None or sizes.min() <= answer.rows.low <= answer.rows.value <= answer.rows.high < np.inf


@pytest.mark.parametrize("unit", [1e-6, 100, 1e9])
@pytest.mark.parametrize("with_a_zero", [False, True])
def test_the_unit_of_the_errors_does_not_matter(unit, with_a_zero):
    sizes, errors = noisy_runs(0)
    errors[-1] *= not with_a_zero
    plain, scaled = (autoreg.extrapolate(sizes, k * errors, k * errors / 2) for k in (1, unit))
    for n in (150, 50_000):
        assert np.array(astuple(scaled.predict(n))[:3]) / unit == pytest.approx(astuple(plain.predict(n))[:3], rel=1e-5)
    assert scaled.rows_for(0.12 * unit).rows.value == pytest.approx(plain.rows_for(0.12).rows.value, rel=0.01)


def test_the_order_of_the_runs_does_not_matter():
    sizes, errors = noisy_runs(0)
    order = np.random.default_rng(0).permutation(sizes.size)
    first, second = (autoreg.extrapolate(sizes[i], errors[i], errors[i] / 2) for i in (slice(None), order))
    assert astuple(first.predict(10_000)) == pytest.approx(astuple(second.predict(10_000)))


def test_a_curve_keeps_its_inputs_and_is_rebuilt_from_them():
    sizes, errors = noisy_runs(0)
    curve = autoreg.extrapolate(sizes, errors, errors / 2)
    saved = json.dumps([curve.sizes.tolist(), curve.errors.tolist(), curve.train_errors.tolist()])
    errors[:] = 0  # the caller's array is still the caller's
    rebuilt = autoreg.extrapolate(*json.loads(saved))
    assert curve.errors.all()
    assert rebuilt.predict(10_000) == curve.predict(10_000)
    assert rebuilt.rows_for(0.125) == curve.rows_for(0.125)


@pytest.mark.parametrize("needed", [500, 3200, 8000, 20_000])
def test_rows_for_inverts_the_curve(needed):
    curve = autoreg.extrapolate(SIZES, law(SIZES, floor=0.03))
    goal = law(needed, floor=0.03)
    answer = curve.rows_for(goal)
    assert (answer.verdict, answer.reason) == ("reachable", "")
    assert answer.rows.value == pytest.approx(needed, rel=0.25)
    assert answer.rows.low <= needed <= answer.rows.high
    assert curve.predict(answer.rows.value).value == pytest.approx(goal, rel=0.02)


def test_unlikely_means_under_a_tenth_at_a_hundred_times_the_rows():
    curve = autoreg.extrapolate(*noisy_runs(0))
    edge = curve.predict(320_000).low
    below, above = curve.rows_for(0.99 * edge), curve.rows_for(1.01 * edge)
    assert (below.verdict, below.rows) == ("unlikely", None)
    assert below.probability < 0.1 < above.probability < 0.15
    assert above.verdict == "reachable" and f"only {above.probability:.0%}" in above.reason


@pytest.mark.parametrize("seed", range(5))
def test_halving_the_error_of_a_plateau_is_unlikely(seed):
    sizes, errors = noisy_runs(seed, lambda n: law(n, 0.2, 30, 1.2), noise=0.01)
    assert autoreg.extrapolate(sizes, errors, 0.4 - errors).rows_for(0.1).verdict == "unlikely"


@pytest.mark.parametrize(
    ("sizes", "errors", "chance", "words"),
    [
        ([100], [0.3], None, "Too few"),
        ([100, 100, 200, 200], [0.3, 0.31, 0.2, 0.21], None, "Too few"),
        ([1000, 1001, 1002], [0.3, 0.29, 0.28], None, "Too few"),
        (*noisy_runs(0, lambda n: 0.1 * n**0.1, 0.01), None, "rises"),
        ([100, 200, 400, 800], [0.2, 0.22, 0.25, 0.3], None, "rises"),
        (*noisy_runs(0, lambda n: 0.9 + 0 * n, 0.005), None, "guessing"),
        (*noisy_runs(0, lambda n: 0.5 + 0 * n, 0.02), None, "guessing"),
        (*noisy_runs(0, lambda n: 0.1 + 0 * n, 0.01), 0.1, "guessing"),
    ],
)
def test_unknown_says_why(sizes, errors, chance, words):
    answer = autoreg.extrapolate(sizes, errors, chance=chance).rows_for(0.05)
    assert (answer.verdict, answer.rows, answer.probability) == ("unknown", None, None)
    assert words in answer.reason


def test_a_high_plateau_that_is_known_to_beat_chance_is_not_unknown():
    runs = noisy_runs(0, lambda n: 0.6 + 0 * n, 0.005)
    assert autoreg.extrapolate(*runs, chance=0.9).rows_for(0.2).verdict == "unlikely"


def test_a_perfect_model_stays_perfect():
    curve = autoreg.extrapolate(SIZES, 0 * SIZES)
    assert curve.predict(10_000).high < 1e-12
    assert curve.rows_for(0.01).rows.high == 100


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"errors": [0.3, -0.2, 0.1]}, r"errors\[1\] is -0.2"),
        ({"errors": [0.3, 0.2, np.nan]}, r"finite.*errors\[2\] is nan"),
        ({"errors": [np.inf, 0.2, 0.1]}, "finite"),
        ({"errors": [0.3, 0.2]}, "errors has length 2, but sizes has length 3"),
        ({"errors": ["high", "low", "low"]}, "list of numbers"),
        ({"errors": [[0.3], [0.2], [0.1]]}, r"shape \(3, 1\)"),
        ({"train_errors": [0.1]}, "train_errors has length 1"),
        ({"train_errors": [0, 0, -1]}, "train_errors must be at least 0"),
        ({"sizes": [0.25, 0.5, 1]}, "not shares"),
        ({"sizes": [], "errors": []}, "at least one"),
        ({"chance": -0.5}, "chance must be"),
    ],
)
def test_bad_runs_are_refused(change, words):
    with pytest.raises(autoreg.InputError, match=words):
        autoreg.extrapolate(**{"sizes": [100, 200, 400], "errors": [0.3, 0.2, 0.1]} | change)


@pytest.mark.parametrize("value", [-1, np.nan, np.inf, None, "10", [100, 200]])
@pytest.mark.parametrize("method", ["predict", "rows_for"])
def test_bad_questions_are_refused(method, value):
    with pytest.raises(autoreg.InputError, match="one finite number"):
        getattr(autoreg.extrapolate(SIZES, law(SIZES)), method)(value)


def test_the_docstring_example_holds():
    results = doctest.testmod(extrapolation)
    assert results.attempted and not results.failed


def test_it_imports_no_heavy_library():
    code = "import sys, autoreg; autoreg.extrapolate([1], [1]); print({'torch', 'sklearn', 'pandas'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
