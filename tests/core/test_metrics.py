import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics

from autoreg.core.errors import InputError
from autoreg.core.intervals import Scored, blocks_of
from autoreg.core.metrics import check_metric, resolve_metric
from autoreg.core.target import Target

BINARY = Target("classes", np.array(["ill", "well"]), positive=0)
THREE = Target("classes", np.array([5, 7, 9]))
REGRESSION = Target("regression")


def classes(n, k, seed=0, shift=0.0):
    """Labels drawn from the probabilities that come with them."""
    rng = np.random.default_rng(seed)
    chances = softmax(2 * rng.normal(size=(n, k)) + shift * np.arange(k), axis=1)
    return (rng.random((n, 1)) > chances.cumsum(1)[:, :-1]).sum(1), chances


def scored(metric, y, outputs, units=None, in_order=False):
    blocks = blocks_of(np.arange(len(y)) if units is None else units, in_order=in_order, most=12)
    return Scored.of(metric, y, outputs, blocks)


@pytest.fixture(params=[None, np.random.default_rng(1).exponential(size=200)], ids=["plain", "weighted"])
def weight(request):
    return request.param


def test_binary_metrics_are_about_the_positive_class(weight):
    y, chances = classes(200, 2)
    ill, chance, said = y == 0, chances[:, 0], chances[:, 0] > 0.5
    expected = {
        "precision": metrics.precision_score(ill, said, sample_weight=weight),
        "recall": metrics.recall_score(ill, said, sample_weight=weight),
        "f1": metrics.f1_score(ill, said, sample_weight=weight),
        "accuracy": metrics.accuracy_score(ill, said, sample_weight=weight),
        "auc": metrics.roc_auc_score(ill, chance, sample_weight=weight),
        "average_precision": metrics.average_precision_score(ill, chance, sample_weight=weight),
        "neg_brier_score": metrics.brier_score_loss(ill, chance, sample_weight=weight),
        "neg_log_loss": metrics.log_loss(ill, chance, sample_weight=weight),
        metrics.make_scorer(metrics.recall_score, pos_label="well"): metrics.recall_score(
            ~ill, ~said, sample_weight=weight
        ),
    }
    assert {name: resolve_metric(name, BINARY).score(y, chances, weight) for name in expected} == pytest.approx(
        expected
    )


def test_metrics_of_several_classes_match_scikit_learn(weight):
    y, chances = classes(200, 3)
    said = chances.argmax(1)
    expected = {
        "f1_macro": metrics.f1_score(y, said, average="macro", sample_weight=weight),
        "mcc": metrics.matthews_corrcoef(y, said, sample_weight=weight),
        "roc_auc_ovr": metrics.roc_auc_score(y, chances, multi_class="ovr", sample_weight=weight),
        "log_loss": metrics.log_loss(y, chances, sample_weight=weight),
    }
    assert {name: resolve_metric(name, THREE).score(y, chances, weight) for name in expected} == pytest.approx(expected)
    recall_of_7 = resolve_metric("recall", Target("classes", THREE.classes, positive=1)).score(y, chances, weight)
    assert recall_of_7 == pytest.approx(metrics.recall_score(y == 1, said == 1, sample_weight=weight))


def test_probability_given_to_a_class_that_the_rows_lack_still_costs():
    metric = resolve_metric(metrics.get_scorer("neg_log_loss"), THREE)
    assert metric.score(np.array([0, 1]), np.full((2, 3), 1 / 3)) == pytest.approx(np.log(3))
    perfect = np.array([[0.8, 0.1, 0.1], [0.1, 0.8, 0.1]])
    assert resolve_metric("roc_auc_ovr", THREE).score(np.array([0, 1]), perfect) == 1


@pytest.mark.parametrize("shape", [(), (3,)])
def test_regression_metrics_are_in_natural_units(shape, weight):
    rng = np.random.default_rng(0)
    y = rng.normal(50, 10, (200, *shape))
    said = y + rng.normal(size=y.shape) * rng.exponential(size=shape)
    functions = {"rmse": metrics.root_mean_squared_error, "mae": metrics.mean_absolute_error, "r2": metrics.r2_score}
    functions["neg_median_absolute_error"] = metrics.median_absolute_error
    for name, function in functions.items():
        metric = resolve_metric(name, Target("regression", shape=shape))
        assert metric.score(y, said, weight) == pytest.approx(function(y, said, sample_weight=weight))
        assert metric.greater_is_better == (name == "r2")


@pytest.mark.parametrize("k", [2, 4])
def test_multilabel_metrics_match_scikit_learn(k):
    rng = np.random.default_rng(0)
    chances = rng.random((200, k))
    y = (rng.random((200, k)) < chances).astype(float)
    expected = {
        "roc_auc": metrics.roc_auc_score(y, chances),
        "average_precision": metrics.average_precision_score(y, chances),
        "f1_micro": metrics.f1_score(y, chances > 0.5, average="micro"),
        "accuracy": metrics.accuracy_score(y, chances > 0.5),
        "log_loss": metrics.log_loss(y.ravel(), chances.ravel()),
    }
    target = Target("multilabel", np.arange(k), (k,))
    assert {name: resolve_metric(name, target).score(y, chances) for name in expected} == pytest.approx(expected)


def test_ignored_tokens_do_not_count():
    target = Target("tokens", np.arange(2), (3,))
    y, outputs = np.array([[0, 1, -100], [0, -100, -100]]), np.tile([0.75, 0.25], (2, 3, 1))
    assert resolve_metric("accuracy", target).score(y, outputs) == pytest.approx(2 / 3)
    assert resolve_metric("log_loss", target).score(y, outputs) == pytest.approx(-np.log([0.75, 0.25, 0.75]).mean())


def test_the_tuned_threshold_is_near_the_one_that_theory_gives():
    y, chances = classes(8000, 2, shift=7)
    share = (y == 0).mean()
    balanced, f1 = resolve_metric("balanced_accuracy", BINARY), resolve_metric("f1", BINARY)
    assert share < 0.03
    assert share / 2 < balanced.best_threshold(y, chances) < 2 * share
    # With true probabilities, F1 is highest at a threshold of half that F1.
    threshold = f1.best_threshold(y, chances)
    assert threshold == pytest.approx(f1.score(y, chances, threshold=threshold) / 2, abs=0.12)
    assert resolve_metric("roc_auc", BINARY).best_threshold(y, chances) is None


def test_a_scorer_of_ones_own_sees_the_labels_and_is_given_no_range():
    def precision_profit(truth, said):
        return float(np.where(truth == "ill", 10, -30)[said == "ill"].sum())

    y, chances = classes(200, 2)
    metric = resolve_metric(metrics.make_scorer(precision_profit), BINARY)
    estimate = scored(metric, y, chances).estimate()
    assert estimate.value == np.where(y == 0, 10, -30)[chances[:, 0] > 0.5].sum()
    assert estimate.low < estimate.value < estimate.high
    assert metric.bounds == (-np.inf, np.inf)


@pytest.mark.parametrize(
    ("metric", "target", "remedy"),
    [
        ("acuracy", THREE, "Did you mean 'accuracy'"),
        ("rmse", THREE, "accuracy or log_loss"),
        ("f1", REGRESSION, "rmse or r2"),
        ("f1", THREE, "f1_macro"),
        (metrics.f1_score, THREE, "make_scorer"),
    ],
)
def test_a_metric_that_cannot_score_the_task_is_refused(metric, target, remedy):
    with pytest.raises(InputError, match=remedy):
        check_metric(resolve_metric(metric, target), np.arange(30) % 3, None)


def coverage(truth, estimate_from, repeats=400):
    estimates = [estimate_from(np.random.default_rng(seed)) for seed in range(repeats)]
    return np.mean([each.low <= truth <= each.high for each in estimates])


@pytest.mark.parametrize("name", ["accuracy", "log_loss"])
@pytest.mark.parametrize("n", [60, 500])
def test_intervals_for_classes_hold_the_truth(name, n):
    metric = resolve_metric(name, THREE)
    truth = metric.score(*classes(300_000, 3))
    assert 0.92 <= coverage(truth, lambda rng: scored(metric, *classes(n, 3, rng)).estimate()) <= 0.99


@pytest.mark.parametrize(("name", "truth"), [("rmse", 1), ("mae", np.sqrt(2 / np.pi)), ("r2", 0.8)])
def test_intervals_for_regression_hold_the_truth(name, truth):
    def estimate(rng):
        said = rng.normal(0, 2, 150)
        return scored(resolve_metric(name, REGRESSION), said + rng.normal(size=150), said).estimate()

    assert 0.92 <= coverage(truth, estimate) <= 0.98


@pytest.mark.parametrize("in_order", [False, True])
def test_intervals_allow_for_errors_that_groups_or_neighbours_in_time_share(in_order):
    units = np.arange(1000) if in_order else np.arange(1000) // 20

    def estimate(rng, units=units, in_order=in_order):
        errors = np.convolve(rng.normal(size=1019), np.full(20, 20**-0.5), "valid")
        errors = errors if in_order else errors[::20].repeat(20)
        return scored(resolve_metric("rmse", REGRESSION), errors, np.zeros(1000), units, in_order).estimate()

    assert 0.91 <= coverage(1, estimate) <= 0.99
    if not in_order:
        assert coverage(1, lambda rng: estimate(rng, np.arange(1000)), 100) < 0.6


def test_a_gain_is_paired_so_its_interval_is_narrow_and_still_holds_the_truth():
    metric = resolve_metric("mse", REGRESSION)

    def both(rng):
        y = rng.normal(size=300)
        return scored(metric, y, np.zeros(300)), scored(metric, y, rng.normal(0, 0.1, 300))

    assert 0.92 <= coverage(0.01, lambda rng: Scored.gain_over(*both(rng))) <= 0.98
    better, worse = both(np.random.default_rng(0))
    gain, alone = better.gain_over(worse), better.estimate()
    assert gain.high - gain.low < (alone.high - alone.low) / 3


def test_a_perfect_recall_is_only_as_sure_as_its_few_positive_rows():
    y = np.r_[np.zeros(8, int), np.ones(400, int)]
    estimate = scored(resolve_metric("recall", BINARY), y, expit(10 * np.eye(2)[y] - 5)).estimate()
    assert (estimate.value, estimate.high) == (1, 1)
    assert estimate.low == pytest.approx(8 / (8 + 1.96**2), abs=1e-3)  # Wilson's bound


@pytest.mark.parametrize("name", ["f1", "balanced_accuracy", "mcc", "jaccard"])
def test_no_other_threshold_scores_higher(name):
    y, chances = classes(120, 2, shift=2)
    metric, weight = resolve_metric(name, BINARY), np.random.default_rng(0).random(120)
    best = max(metric.score(y, chances, weight, cut) for cut in chances[y == 0, 0])
    assert metric.score(y, chances, weight, metric.best_threshold(y, chances, weight)) == pytest.approx(best)


def recall_if_precise(truth, said):
    return metrics.recall_score(truth, said, pos_label="ill") * (
        metrics.precision_score(truth, said, pos_label="ill") > 0.3
    )


@pytest.mark.parametrize(
    ("metric", "ignored", "refits"),
    [
        ("recall", "false_positive", False),
        ("precision", "false_negative", False),
        ("f1", None, True),
        (metrics.make_scorer(recall_if_precise), None, False),
        (lambda model, x, y: -metrics.log_loss(y, model.predict_proba(x)), None, True),
    ],
)
def test_what_a_scorer_cares_about_is_found_by_trying_it(metric, ignored, refits):
    metric = resolve_metric(metric, BINARY)
    assert (metric.ignored_mistake, not metric.rules_out_refit) == (ignored, refits)
