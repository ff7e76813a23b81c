import numpy as np
import pytest

from autoreg.core.errors import InputError
from autoreg.data.targets import Hint, infer_target


def infer(values, outputs=None, *, task=None, positive=None, **hint):
    labels = np.repeat(np.array(values), 10, axis=0)
    return infer_target(labels, task, positive, Hint(shape=outputs, **hint))


@pytest.mark.parametrize(
    ("values", "outputs", "task"),
    [
        ([5, 7], (1,), "binary classification"),
        ([5, 7], (2,), "binary classification"),
        ([True, False], None, "binary classification"),
        (["a", "b", "c"], None, "classification, 3 classes"),
        ([0.5, 1.5, 2.5], (3,), "classification, 3 classes"),
        ([0, 1, 3], (5,), "classification, 5 classes"),
        (range(26), (26,), "classification, 26 classes"),
        (range(26), (1,), "regression"),
        ([0.1, 0.2, 0.7], None, "regression"),
        (range(1000, 3000, 7), None, "regression"),
        ([[0, 1, 1], [1, 0, 0]], (3,), "multi-label classification, 3 labels"),
        ([[0.5, 1], [2, 0]], None, "regression, 2 outputs"),
        ([[0, 3, -100], [2, 1, 1]], (3, 4), "per-token classification, 4 classes"),
        ([[0, 3, -100], [2, 1, 1]], (4, 3), "per-token classification, 4 classes"),
    ],
)
def test_the_task_comes_from_the_outputs_or_else_from_the_target(values, outputs, task):
    assert str(infer(values, outputs)) == task


@pytest.mark.parametrize(("values", "outputs"), [(range(26), None), ([1, 2, 3, 4, 5], (1,))])
def test_an_ambiguous_target_asks_for_the_task_and_then_takes_it(values, outputs):
    with pytest.raises(InputError, match='task="regression"'):
        infer(values, outputs)
    assert infer(values, outputs, task="regression").kind == "regression"


def test_outputs_that_do_not_fit_the_target_need_a_loss_of_ones_own():
    with pytest.raises(InputError, match="Give the last layer 1 output"):
        infer([0.1, 0.2, 0.7], (2,))
    assert infer([0.1, 0.2, 0.7], (2,), custom_loss=True).kind == "custom"


@pytest.mark.parametrize("values", [[7, 5], ["no", "maybe", "yes"], np.array(["b", "a"], object), [True, False]])
def test_labels_come_back_as_given(values):
    target, labels = infer(values), np.array(values)
    decoded = target.decode(np.eye(len(values))[target.encode(labels)])
    assert target.classes.tolist() == sorted(values)
    assert decoded.tolist() == list(values) and decoded.dtype == labels.dtype


@pytest.mark.parametrize("kind", [str, object])
def test_an_unknown_label_is_named(kind):
    with pytest.raises(InputError, match="'z' is not among"):
        infer(["a", "b"]).encode(np.array(["a", "z"], kind))


@pytest.mark.parametrize(
    ("values", "named", "positive"),
    [([0, 1, 1], None, 1), ([1, 1, 2], None, 1), (["ill", "ok", "ok"], None, "ill"), ([5, 7, 7], "7", 7)],
)
def test_the_positive_class_is_the_one_named_or_1_or_the_rarer(values, named, positive):
    target = infer(values, positive=named)
    assert target.classes[target.positive] == positive


def test_a_threshold_decides_the_positive_class_and_the_likeliest_other_takes_the_rest():
    target = infer(["a", "b", "c"], positive="b")
    outputs = np.array([[0.6, 0.3, 0.1], [0.1, 0.2, 0.7], [0.2, 0.5, 0.3]])
    assert target.decode(outputs, 0.25).tolist() == ["b", "c", "b"]
    assert target.decode(outputs, 0.6).tolist() == ["a", "c", "c"]


def test_a_label_at_even_odds_is_absent_as_in_scikit_learn():
    assert infer([[0, 1], [1, 0]]).decode(np.array([[0.5, 0.51]])).tolist() == [[0, 1]]
