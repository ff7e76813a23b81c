import numpy as np
import pytest
from sklearn import metrics
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.tree import DecisionTreeClassifier

import autoreg
from autoreg import Data, InputError

COSTS = {"false_positive": 1, "false_negative": 9}


def rows(n, seed, signal=1.5, shift=-2.0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 3))
    return x, np.where(rng.random(n) < 1 / (1 + np.exp(-signal * x[:, 0] - shift)), "fraud", "ok")


def tune(model=None, signal=1.5, shift=-2.0, **options):
    train, val, test = (rows(1500, seed, signal, shift) for seed in range(3))
    data = Data(train, val=val, test=test, positive="fraud")
    return autoreg.tune(model or LogisticRegression(), data, n_trials=2, n_jobs=1, **options)


def figures(result, x, y):
    flags, truth = result.predict(x) == "fraud", y == "fraud"
    return truth[flags].mean(), flags[truth].mean(), flags.mean()


def cost(truth, said):
    return np.mean(9 * ((truth == "fraud") & (said == "ok")) + ((truth == "ok") & (said == "fraud")))


@pytest.mark.parametrize(
    ("floors", "metric"),
    [
        ({"min_precision": 0.6}, "recall"),
        ({"min_recall": 0.9}, "precision"),
        ({"min_recall": 0.7, "min_precision": 0.3}, "F1"),
        ({"min_recall": 0.9, "metric": "roc_auc"}, "ROC AUC"),
    ],
)
def test_floors_hold_on_new_rows_and_the_figures_are_the_returned_models(floors, metric):
    result = tune(**floors)
    precision, recall, _ = figures(result, *rows(20_000, 9))
    assert precision >= floors.get("min_precision", 0) and recall >= floors.get("min_recall", 0)
    assert min(precision - floors.get("min_precision", 0), recall - floors.get("min_recall", 0)) < 0.08
    decision = result.scores.decision
    shown = decision.precision.value, decision.recall.value, decision.flagged
    assert shown == pytest.approx(figures(result, *rows(1500, 2)))
    assert result.scores.metric == metric


@pytest.mark.parametrize("options", [{"costs": COSTS}, {"metric": metrics.make_scorer(cost, greater_is_better=False)}])
def test_no_threshold_costs_less_and_the_guess_is_the_best_constant(options):
    result, (x, y) = tune(**options), rows(1500, 1)
    chances = result.predict_proba(x)[:, 0]
    assert cost(y, result.predict(x)) == min(cost(y, np.where(chances >= cut, "fraud", "ok")) for cut in chances)
    x, y = rows(1500, 2)
    assert result.score.value == pytest.approx(cost(y, result.predict(x)))
    assert result.scores.guess.value == pytest.approx(np.mean(y == "ok"))
    assert result.scores.decision.constant_flags_all and result.scores.meets(0.7)


def test_after_a_refit_each_line_of_the_decision_is_that_of_its_model():
    result, test = tune(metric="f1"), rows(1500, 2)
    for decision, model in ((result.scores.decision, result.before_refit), (result.scores.returned_decision, result)):
        assert decision.threshold == result.threshold
        assert (decision.precision.value, decision.recall.value, decision.flagged) == pytest.approx(
            figures(model, *test)
        )
    assert result.scores.decision != result.scores.returned_decision
    assert str(result).count("Returned (refitted)") == 2


def test_the_f1_threshold_suits_the_refitted_model_on_new_rows():
    data, (x, y) = Data(rows(6000, 0), positive="fraud"), rows(20_000, 9)
    result = autoreg.tune(LogisticRegression(), data, metric="f1", n_trials=2, n_jobs=1)
    precision, recall, _ = metrics.precision_recall_curve(y == "fraud", result.predict_proba(x)[:, 0])
    best = np.max(2 * precision * recall / (precision + recall + 1e-12))
    assert metrics.f1_score(y, result.predict(x), pos_label="fraud") > best - 0.02
    assert "The first is from before the refit" in " ".join(str(result).split())


@pytest.mark.parametrize("metric", ["recall", "precision"])
def test_a_metric_that_ignores_one_mistake_flags_as_many_rows_as_are_positive(metric):
    result = tune(metric=metric)
    assert result.scores.decision.flagged == pytest.approx(result.scores.decision.positives, abs=0.03)
    assert result.scores.meets(0.4) and not result.scores.meets(0.8)


def test_a_model_that_says_the_same_for_all_has_no_recall():
    result = tune(DecisionTreeClassifier(min_impurity_decrease=1.0), shift=1.0, metric="recall")
    assert result.score.value == 0


@pytest.mark.parametrize(
    ("options", "goal"),
    [({"min_recall": 0.8, "metric": "recall"}, 0.5), ({"costs": COSTS}, 2), ({"metric": "f1"}, 0.1)],
)
def test_no_goal_is_met_on_noise(options, goal):
    scores = tune(signal=0.0, **options).scores
    assert (scores.score.value >= goal) == scores.greater_is_better
    assert not scores.meets(goal) and "does not clearly beat flagging" in scores.decision.shortfall


def test_a_floor_out_of_reach_is_said_to_be_missed_and_is_saved(tmp_path):
    result = tune(signal=0.5, min_precision=0.95)
    assert "misses min_precision=0.95" in result.scores.decision.shortfall
    assert autoreg.load(result.save(tmp_path / "saved")).scores.decision == result.scores.decision


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_recall": 80}, "such as 0.8"),
        ({"costs": {"miss": 3}}, "false_negative"),
        ({"costs": {"fn": 3}}, "Give false_positive a higher cost"),
    ],
)
def test_bad_requirements_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        tune(**options)


def test_requirements_need_a_positive_class():
    x = rows(90, 0)[0]
    with pytest.raises(InputError, match="Leave them out"):
        autoreg.tune(Ridge(), (x, x[:, 0]), min_recall=0.5)
    with pytest.raises(InputError, match=r"Data\(positive="):
        autoreg.tune(LogisticRegression(), (x, np.arange(90) % 3), min_recall=0.5)
