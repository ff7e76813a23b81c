import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autoreg import Data
from autoreg.core.errors import InputError
from autoreg.data.gather import gather
from autoreg.data.hashing import row_keys
from autoreg.data.splits import split_rows, with_every_class

seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)
seeds = st.integers(0, 2**32 - 1)


def gathered(data):
    return gather(data, deadline=math.inf, own_step=False, ignore_index=-100)


def split_of(*parts, **roles):
    data = Data(*parts, **roles)
    return split_rows(gathered(data), data.gap)


def rows(n, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(n, 3)), rng.normal(size=n)


def choosing(split):
    return set(np.concatenate([part for fold in split.folds for part in fold]).tolist())


def assert_together(split, units):
    for fold in split.folds:
        train, val, test = (set(units[part].tolist()) for part in (*fold, split.test))
        assert train and val and test
        assert not (train & val or train & test or val & test)


def test_the_parts_have_their_shares_and_the_folds_cover_all_but_the_test_rows():
    split = split_of(rows(10_000))
    assert len(split.test) == pytest.approx(1500, abs=120)
    assert [len(fold.val) for fold in split.folds] == pytest.approx([(10_000 - len(split.test)) / 5] * 5, abs=1)
    assert sorted(np.concatenate([split.test, *(fold.val for fold in split.folds)])) == list(range(10_000))
    assert_together(split, np.arange(10_000))
    assert len(split.refit) == 10_000


def test_large_data_holds_out_a_bounded_number_of_rows():
    split = split_of(rows(300_000))
    assert len(split.test) == pytest.approx(20_000, rel=0.03)
    assert [len(fold.val) for fold in split.folds] == [20_000]


def test_a_row_keeps_its_side_whatever_the_order_the_labels_or_the_precision():
    x, y = rows(500)
    order = np.random.default_rng(1).permutation(500)
    assert set(order[split_of((x[order].astype(np.float32), y)).test]) == set(split_of((x, y)).test)


@seeded
@given(seeds, st.integers(12, 300), st.integers(1, 300), st.sampled_from([None, "id", "groups"]))
def test_rows_that_chose_settings_are_never_scored_as_data_grows(seed, before, added, role):
    rng, n = np.random.default_rng(seed), before + added
    x, y = rows(n, seed)
    copies = np.flatnonzero(rng.random(n) < 0.1)
    x[copies] = x[rng.integers(0, copies + 1)]
    values = np.arange(n) + seed if role == "id" else rng.integers(0, 1 + n, n)
    small, large = (split_of((x[:k], y[:k]), **({role: values[:k]} if role else {})) for k in (before, n))
    assert not choosing(small) & set(large.test.tolist())
    assert_together(large, x[:, 0])
    if role:
        assert_together(large, values)


def test_the_first_duplicate_in_a_small_table_moves_no_other_row():
    x, y = rows(25)
    grown = split_of((np.r_[x, x[:1]], np.r_[y, 0]))
    assert set(grown.test) - {25} == set(split_of((x, y)).test)


@pytest.mark.parametrize("values", [[True, False], [3, 4], ["a", "b"], list(pd.date_range("2024-01-01", periods=2))])
def test_an_empty_cell_that_changes_a_columns_type_moves_no_other_row(values):
    before, after = pd.DataFrame({"c": values}), pd.DataFrame({"c": [*values, None]})
    keys = row_keys(after)
    assert row_keys(before).tolist() == keys[:2].tolist()
    assert len(set(keys)) == 3


def test_an_id_keeps_its_row_in_place_when_the_cells_or_the_file_type_change(tmp_path):
    table = pd.DataFrame({"key": np.arange(300), "a": rows(300)[1], "y": rows(300, 1)[1]})
    table.assign(a=table["a"] + 1).to_csv(tmp_path / "edited.csv", index=False)
    first, second = (split_of(each, target="y", id="key") for each in (table, tmp_path / "edited.csv"))
    assert first.test.tolist() == second.test.tolist()


def test_many_copies_under_different_ids_stay_together_and_leave_rows_to_score():
    x = np.repeat(rows(200)[0], 10, axis=0)
    split = split_of((x, rows(2000)[1]), id=np.arange(2000))
    assert_together(split, x[:, 0])
    assert 200 <= len(split.test) <= 400


def test_a_handful_of_patterns_is_spread_over_every_part():
    x = np.random.default_rng(0).integers(0, 2, (400, 2))
    split = split_of((x, x[:, 0] ^ x[:, 1]))
    assert [len(np.unique(x[part], axis=0)) for part in (split.train, split.val, split.test)] == [4, 4, 4]


@seeded
@given(seeds, st.integers(20, 200))
def test_classes_of_one_or_two_rows_reach_training_in_every_fold(seed, n):
    x, y = rows(n, seed)[0], np.r_[1, 2, 2, 3, np.zeros(n - 4, int)]
    split = with_every_class(split_of((x, y)), y, n_movable=n)
    for fold in split.folds:
        assert set(y[fold.train]) >= {0, 1, 2, 3} - set(y[split.test] if len(split.test) == 1 else ())
        assert sorted(np.r_[fold.train, fold.val, split.test]) == list(range(n))


def test_given_test_rows_are_never_trained_on_even_for_a_class_of_their_own():
    x, y = rows(120)[0], np.r_[np.arange(119) % 2, 2]
    split = with_every_class(split_of((x[:100], y[:100]), test=(x[100:], y[100:])), y, n_movable=100)
    assert split.test.tolist() == list(range(100, 120))
    assert choosing(split) == set(split.refit.tolist()) == set(range(100))


def test_without_test_the_score_comes_from_half_of_val():
    split = split_of(rows(100), rows(400, 1))
    assert split.train.tolist() == list(range(100))
    assert sorted(np.r_[split.val, split.test]) == list(range(100, 500))
    assert len(split.test) == pytest.approx(200, abs=30)


@pytest.mark.parametrize(("gap", "days"), [(0, 0), (3, 3), ("7D", 7), (np.timedelta64(2, "D"), 2)])
def test_time_scores_the_latest_rows_and_leaves_the_gap_before_each_block(gap, days):
    day = np.random.default_rng(0).permutation(np.repeat(np.arange(200), 2))
    split = split_of(rows(400), time=np.datetime64("2024-01-01") + day, gap=gap)
    assert set(day[split.test]) == set(range(170, 200))
    assert day[split.val].max() == 169 - days
    assert split.gap_steps == days
    for fold in split.folds:
        assert day[fold.val].min() - day[fold.train].max() == days + 1


def test_the_gap_also_parts_the_rows_that_the_user_held_out():
    table = pd.DataFrame({"t": np.arange(200), "a": rows(200)[1], "y": rows(200, 1)[1]})
    split = split_of(table[:100], table[100:150], table[150:], target="y", time="t", gap=5)
    assert (split.train.max(), split.val.min(), split.val.max(), split.test.min()) == (94, 100, 144, 150)
    halved = split_of(table[:100], table[100:], target="y", time="t")
    assert halved.test.tolist() == list(range(150, 200))


@seeded
@given(st.integers(30, 300), st.integers(1, 300), st.integers(0, 3))
def test_later_rows_never_make_a_choosing_row_a_scoring_one(before, added, gap):
    small, large = (split_of(rows(n), time=np.arange(n), gap=gap) for n in (before, before + added))
    assert max(choosing(small)) < large.test.min()


@pytest.mark.parametrize("gap", [3.0, "3", "soon", -1, "-2D"])
def test_a_gap_that_is_neither_steps_nor_a_duration_is_refused(gap):
    with pytest.raises(InputError, match="gap"):
        split_of(rows(100), time=np.datetime64("2024-01-01") + np.arange(100), gap=gap)


def test_weights_for_train_alone_leave_the_other_rows_an_average_weight():
    weight = gathered(Data(rows(10), rows(5, 1), weight=np.tile([1000, 3000], 5))).roles["weight"]
    assert weight.tolist() == [0.5, 1.5] * 5 + [1] * 5
