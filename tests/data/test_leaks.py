"""Rows that would make a random split score too well: near-copies and dates."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from sklearn import datasets
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor
from torch.utils.data import Dataset, Subset

import autoreg
from autoreg import Data, InputError
from autoreg.data.gather import gather
from autoreg.data.problem import prepare
from autoreg.data.splits import split_rows
from autoreg.data.targets import Hint

QUICK = {"n_trials": 1, "n_jobs": 1, "progress": False}


class AnyModel:
    own_step, ignore_index = False, -100

    def fit_preprocessor(self, frame, rows, supervision):
        return None

    def inspect(self, inputs, labels, rows, *, encoded):
        return inputs, labels, Hint("regression" if labels.dtype.kind == "f" else "classification")


def problem_of(*parts, **roles):
    with torch.random.fork_rng():
        return prepare(Data(*parts, **roles), AnyModel(), deadline=math.inf)


def by_hash(data):
    return split_rows(gather(data, deadline=math.inf, own_step=False, ignore_index=-100))


def windows(rng, length=24, stride=1, channels=()):
    """The labels are coin flips, one for each of 40 recordings."""
    x = sliding_window_view(rng.normal(size=(40, length + 15 * stride, *channels)).cumsum(1), length, axis=1)
    return np.concatenate(x[:, ::stride]), rng.integers(2, size=40).repeat(16)


def normalised_windows(rng):
    x, y = windows(rng, 32, 16)
    return (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True), y


def steps_first(rng):
    x, y = windows(rng, 20, 5, (3,))
    return x.transpose(0, 2, 1), y


def random_crops(rng):
    recording = rng.integers(30, size=900)
    crops = sliding_window_view(rng.normal(size=(30, 600)), 64, axis=1)
    return crops[recording, rng.integers(500, size=900)], recording % 2


def interpolated(rng, columns=10):
    x = rng.normal(size=(600, columns))
    nearest = np.argsort(((x[:60, None] - x[:60]) ** 2).sum(2))[:, 1:6]
    start = rng.integers(60, size=480)
    made = x[start] + rng.random((480, 1)) * (x[nearest[start, rng.integers(5, size=480)]] - x[start])
    return np.r_[x, made], np.r_[np.arange(600) < 60, np.ones(480, int)]


def interpolated_table(rng):
    x, y = interpolated(rng, 6)
    return pd.DataFrame(x.round(3) * 10.0 ** np.arange(6)).add_prefix("c").assign(ward="east"), y


def jittered(rng, copies=5, noise=0.1):
    x = rng.normal(size=(150, 12)).repeat(copies, 0)
    return x + noise * rng.normal(size=x.shape), rng.integers(2, size=150).repeat(copies)


def jittered_pairs_of_a_quantity(rng):
    return jittered(rng, 2, 0.2)[0], rng.normal(size=150).repeat(2)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("make", "named"),
    [
        *((make, "overlapping windows") for make in (windows, normalised_windows, steps_first, random_crops)),
        *((make, "between other rows") for make in (interpolated, interpolated_table)),
        *((make, "changed copies") for make in (jittered, jittered_pairs_of_a_quantity)),
    ],
)
def test_near_copies_stop_the_call_in_any_order(make, named, seed):
    x, y = make(rng := np.random.default_rng(seed))
    order = rng.permutation(len(y))
    with pytest.raises(InputError, match=f"{named}.*groups=.*time="):
        problem_of((x.iloc[order] if hasattr(x, "iloc") else x[order], y[order]))


def test_groups_give_the_true_score_and_a_group_for_each_row_overrules_the_check():
    rows, model = jittered(np.random.default_rng(0)), ExtraTreesClassifier(20)
    true, false = (
        autoreg.tune(model, Data(rows, groups=groups), metric="accuracy", **QUICK).score
        for groups in (np.arange(750) // 5, range(750))
    )
    assert true.low < 0.5 < true.high and false.value > 0.95


def ordinary():
    rng = np.random.default_rng(0)
    for load in (datasets.load_digits, datasets.load_iris, datasets.load_breast_cancer, datasets.load_wine):
        yield load(return_X_y=True)
    yield datasets.load_diabetes(return_X_y=True)
    yield datasets.make_blobs(1500, 10, centers=50, random_state=0)
    yield datasets.make_swiss_roll(1000, random_state=0)
    u, shop = rng.uniform(-3, 3, (1000, 1)), rng.integers(100, size=1000)
    for x in (
        u ** np.arange(1, 5),
        u * np.arange(1, 9),
        np.sin(u + np.arange(40) / 3),
        rng.integers(60, size=(1000, 3)),
    ):
        yield x, u[:, 0]
    yield np.c_[rng.normal(size=(100, 6))[shop], u], shop % 2
    yield (rng.integers(500, size=(1000, 1)) + np.arange(12)) % 500, shop % 2
    yield rng.normal(size=(200, 8)).repeat(5, 0), shop % 2


@pytest.mark.parametrize("rows", list(ordinary()))
def test_ordinary_rows_keep_their_split(rows):
    assert problem_of(rows).split.test.tolist() == by_hash(Data(rows)).test.tolist()


@pytest.mark.parametrize("copies", [1, 2, 6])
def test_copies_that_differ_only_in_a_row_number_stay_together(copies):
    x, y = jittered(np.random.default_rng(0), copies, noise=0)
    table = pd.DataFrame(x).add_prefix("c").assign(id=np.arange(len(x)), y=y)
    split = problem_of(table, target="y").split
    train, val, test = (set(rows // copies) for rows in (split.train, split.val, split.test))
    assert test and not (train & val or train & test or val & test)
    if copies == 1:
        assert split.test.tolist() == by_hash(Data(table, target="y")).test.tolist()


class Augmented(Dataset):
    def __init__(self, x, y, noise):
        self.x, self.y, self.noise = torch.as_tensor(x).float(), torch.as_tensor(y), noise

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return self.noise(self.x[index]), self.y[index]


def shuffled_cells(row):
    return row[torch.randperm(len(row))] + torch.randn_like(row)


def test_oversampled_rows_under_a_random_transform_follow_their_originals():
    rng = np.random.default_rng(0)
    dataset = Augmented(rng.normal(size=(300, 8)), np.arange(300) < 60, shuffled_cells)
    original = np.r_[np.arange(300), rng.integers(60, size=240)]
    before, after = problem_of(dataset), problem_of(Subset(dataset, original.tolist()))
    train, val, test = (
        set(original[after.places[rows]]) for rows in (after.split.train, after.split.val, after.split.test)
    )
    assert not (train & val or train & test or val & test)
    assert test == set(before.places[before.split.test]) and min(test) < 60


def test_copies_under_a_transform_with_its_own_generator_stop_the_call():
    rng = np.random.default_rng(0)
    dataset = Augmented(*jittered(rng, noise=0), lambda row: row + 0.1 * torch.tensor(rng.normal(size=12)))
    with pytest.raises(InputError, match="changed copies"):
        problem_of(dataset)


def test_a_dataset_that_draws_fresh_rows_for_each_class_scores_most_classes():
    y = np.arange(1200) % 40
    problem = problem_of(Augmented(np.eye(40)[y], y, lambda row: row + torch.randn(40)))
    assert len(set(problem.y[problem.split.test])) > 35


def daily(days=900):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"date": pd.date_range("2020-01-01", periods=days), "price": rng.normal(size=days)})
    return table.assign(y=table["price"] + np.arange(days) / 20 + rng.normal(size=days))


def test_a_table_in_date_order_gets_a_score_that_the_future_bears_out():
    table = daily()
    result = autoreg.tune(ExtraTreesRegressor(20), Data(table[:700], target="y"), **QUICK)
    future = np.sqrt(np.mean((result.predict(table[700:].drop(columns="y")) - table["y"][700:]) ** 2))
    assert 4 < future < result.score.high
    assert "time order" in result.record.split and "time=False" in " ".join(result.record.notes)


@pytest.mark.parametrize(
    "form",
    [
        lambda table: table[::-1],
        lambda table: table.assign(date=table["date"].dt.strftime("%d/%m/%Y")),
        lambda table: table.assign(date=table["date"].dt.date),
        lambda table: table.set_index("date"),
        lambda table: table.assign(date=table["date"].dt.strftime("%Y%m%d").astype(int)),
        lambda table: table.assign(date=(table["date"] - pd.Timestamp("1899-12-30")).dt.days),
        lambda table: table.assign(date=table["date"].map(pd.Timestamp.timestamp)).rename(columns={"date": "ts"}),
        lambda table: table.assign(date=table["date"].map(lambda each: each.value // 10**6)),
        lambda table: table.assign(shop=np.arange(900) % 3).sort_values(["shop", "date"]),
    ],
)
def test_the_latest_dates_are_scored_however_they_are_kept(form):
    problem = problem_of(form(daily()), target="y")
    assert sorted(problem.y[problem.split.test]) == sorted(daily()["y"][-135:])


@pytest.mark.parametrize("roles", [{}, {"groups": np.arange(900) % 50}])
def test_where_the_target_moves_with_a_date_that_cannot_order_the_split_the_user_is_asked(roles):
    table = daily() if roles else daily().sample(frac=1, random_state=0)
    with pytest.raises(InputError, match=r"time='date'.*time=False"):
        problem_of(table, target="y", **roles)
    assert problem_of(table, target="y", time="date", **roles).split.in_order


def test_a_date_that_is_an_attribute_stays_a_feature_and_leaves_the_split_alone():
    table = daily()
    unrelated = table.assign(date=table["date"].sample(frac=1, random_state=0).to_numpy())
    for problem in (
        problem_of(table, target="y", time=False),
        problem_of(table.rename(columns={"date": "date_of_birth"}), target="y"),
        problem_of(unrelated, target="y"),
    ):
        assert not problem.split.in_order and len(problem.columns) == 2
