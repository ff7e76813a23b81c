import pickle
from collections import Counter
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import skops.io
from pandas.testing import assert_frame_equal

from autoreg.core.errors import InputError
from autoreg.data.folds import Fold, Split
from autoreg.data.tables import encoding
from autoreg.data.tables.branches import TRUSTED_TYPES
from autoreg.data.tables.encoding import (
    encode,
    match_columns,
    source_columns,
    text_columns,
)
from autoreg.data.tables.files import read_table
from autoreg.data.tables.level_means import Supervision

pytestmark = pytest.mark.filterwarnings("error")

N = 120
TRAIN = np.arange(100)


def fit_encoder(frame, rows, **options):
    split = Split((Fold(rows, rows[:0]),), rows[:0], rows, np.arange(len(frame)), "as given", in_order=True)
    return encoding.fit_encoder(frame, rows, Supervision(split, np.zeros(len(frame))), **options)


def fit(frame, **options):
    return fit_encoder(frame, np.arange(len(frame)), **options)


def by_name(encoder, frame):
    return pd.DataFrame(encode(encoder, frame), columns=encoder.get_feature_names_out())


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    gaps = np.arange(N) % 7 == 3
    days = pd.Series(pd.date_range("2021-01-20", periods=N, freq="5D"))
    return pd.DataFrame(
        {
            "age": rng.normal(40, 10, N),
            "rooms": pd.Series(rng.integers(1, 6, N), dtype="Int64").mask(gaps),
            "area": pd.Series(rng.random(N), dtype="float64[pyarrow]").mask(gaps),
            "cost": [Decimal(i) / 4 for i in range(N)],
            "typed": pd.Series(np.arange(N) / 8).astype("str").mask(gaps, "N/A"),
            "loose": pd.Series(np.arange(N) % 4, dtype=object).mask(gaps, pd.NA),
            "sold": rng.random(N) < 0.5,
            "lift": pd.Series(rng.random(N) < 0.5, dtype="boolean").mask(gaps),
            "colour": pd.Series(rng.choice(["red", "None", "blue"], N)).mask(gaps),
            "zip": rng.choice(["01", "02"], N),
            "grade": pd.Categorical(rng.choice([5, 7], N), categories=[5, 7, 9]),
            "tier": pd.Series(rng.choice([1, 2], N), dtype="category").mask(gaps),
            "mixed": pd.Series([1, "a", 2.5] * (N // 3), dtype=object),
            "day": days.mask(gaps),
            "written": days.dt.strftime("%d/%m/%Y").mask(gaps),
            "stamp": pd.date_range("2024-01-01", periods=N, freq="h", tz="Europe/Oslo"),
            "month": days.dt.to_period("M"),
            "wait": pd.Series(pd.to_timedelta(np.arange(N), unit="min")).mask(gaps),
            "review": pd.Series([" ".join(rng.choice(list("abcdefgh"), 6)) for _ in range(N)]).mask(gaps),
            "same": 1.0,
            "nothing": np.nan,
            "key": [f"k{i:04x}" for i in range(N)],
            "customer_id": rng.permutation(N),
            "price": rng.permutation(N) * 1000,
        }
    )


@pytest.fixture(scope="module")
def encoder(table):
    return fit_encoder(table, TRAIN)


def test_each_column_has_the_width_one_would_predict(table, encoder):
    numbers = {"age": 1, "rooms": 2, "area": 2, "cost": 1, "typed": 2, "loose": 2, "sold": 1, "lift": 2, "same": 1}
    others = {"price": 1, "colour": 4, "zip": 2, "grade": 2, "tier": 3, "mixed": 3, "review": 8}
    times = {"day": 6, "written": 6, "stamp": 3, "month": 5, "wait": 2}
    assert Counter(source_columns(encoder)) == numbers | others | times
    encoded = encode(encoder, table)
    assert encoded.dtype == np.float32 and encoded.flags.c_contiguous and np.isfinite(encoded).all()
    for source, name in zip(source_columns(encoder), encoder.get_feature_names_out(), strict=True):
        assert source in name or source == "review"
    assert [note.split("'")[1] for note in encoder.table_notes_] == ["nothing", "key", "customer_id"]


@pytest.mark.parametrize("names", ["text", "integers", "mixed"])
@pytest.mark.parametrize("scale", [True, False])
def test_the_saved_transformer_is_stock_and_agrees_with_encode(table, names, scale):
    renamed = {"text": {}, "integers": {name: 50 - i for i, name in enumerate(table)}, "mixed": {"age": 0}}[names]
    frame = table.rename(columns=renamed)
    before = frame.copy()
    encoder = fit_encoder(frame, TRAIN, scale=scale)
    expected = encode(encoder, frame)
    np.testing.assert_allclose(encoder.transform(frame), expected, rtol=1e-6, atol=1e-6)
    assert len(encoder.get_feature_names_out()) == expected.shape[1]
    assert b"autoreg" not in pickle.dumps(encoder)
    assert_frame_equal(frame, before)
    if scale:
        loaded = skops.io.loads(skops.io.dumps(encoder), trusted=TRUSTED_TYPES)
        np.testing.assert_array_equal(encode(loaded, frame), expected)


def test_only_training_rows_are_learnt_from():
    frame = pd.DataFrame({"x": [1, 3, np.nan, 5, np.nan], "c": ["a", "b", None, "new", "a"]})
    expected = [[-1, 0, 1, 0, 0], [1, 0, 0, 1, 0], [0, 1, 0, 0, 1], [3, 0, 0, 0, 0], [0, 1, 1, 0, 0]]
    np.testing.assert_array_equal(encode(fit_encoder(frame, np.arange(3)), frame), expected)


def test_a_frame_of_numbers_keeps_its_width_and_order_with_its_id_as_zeros():
    frame = pd.DataFrame({"id": np.arange(50), "same": 2.0, "flag": np.arange(50) % 2 == 0, "x": np.arange(50) ** 2})
    np.testing.assert_array_equal(encode(fit(frame, scale=False), frame), frame.assign(id=0).astype(float))
    encoder, values = fit(frame), frame.assign(id=0).astype(float)
    np.testing.assert_allclose(encode(encoder, frame), ((values - values.mean()) / values.std(ddof=0)).fillna(0), 1e-6)
    assert "Left out 'id'" in encoder.table_notes_[0]
    np.testing.assert_allclose(encoder.transform(frame), encode(encoder, frame.drop(columns="id")), atol=1e-6)


def test_a_wild_value_does_not_flatten_the_rest_and_rare_values_survive():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": [1e12, *rng.normal(size=999)], "rare": [0] * 997 + [10, 20, 30]})
    encoder = fit(frame)
    encoded = encode(encoder, frame)
    assert encoded[1:, 0].std() > 0.7 and 5 < encoded[0, 0] < 25
    assert len(np.unique(encoded[:, 1])) == 4
    assert encoder.table_notes_ == ["Capped extreme values of 'x'."]


def test_dates_give_a_trend_and_cycles(table, encoder):
    encoded = by_name(encoder, table)
    hours = table["stamp"].dt.tz_convert("UTC").dt.hour
    np.testing.assert_allclose(
        encoded.filter(regex="day_sin__stamp").squeeze(), np.sin(hours / 24 * 2 * np.pi), 0, 1e-6
    )
    trend = encoded.filter(regex="trend__stamp").squeeze()
    np.testing.assert_allclose(trend, (np.arange(N) - TRAIN.mean()) / TRAIN.std(), atol=1e-5)
    season = np.cos((table["day"].dt.day_of_year - 1) / 365 * 2 * np.pi).dropna()
    np.testing.assert_allclose(encoded.filter(regex="year_cos__day").squeeze()[season.index], season, atol=0.03)
    np.testing.assert_array_equal(encoded.filter(regex="_written$"), encoded.filter(regex="_day$"))


def test_columns_are_matched_by_name_and_coerced(table, encoder):
    expected = encode(encoder, table)
    other = table.drop(columns=["key", "nothing"]).assign(
        extra="x",
        zip=table["zip"].astype(float),
        colour=table["colour"].str.upper().fillna("N/A") + " ",
        grade=table["grade"].astype("str"),
        day=table["day"].dt.strftime("%b %d, %Y"),
        age=table["age"].astype("str"),
        sold=table["sold"].map({True: "Yes", False: "no"}),
        wait=table["wait"].astype("str"),
    )
    other = other.iloc[:, ::-1].rename(columns=str.upper)
    np.testing.assert_array_equal(encode(encoder, other), expected)
    # Alone, row 4's "09/02/2021" could be in September.
    np.testing.assert_array_equal(encode(encoder, other.iloc[[4]]), expected[[4]])
    assert encode(encoder, other.iloc[:0]).shape == (0, expected.shape[1])
    gaps = ["rooms", "area", "typed", "loose", "lift", "colour", "day", "written", "wait", "review"]
    for empty in (None, np.nan):
        np.testing.assert_array_equal(
            encode(encoder, table.iloc[[3]].assign(**dict.fromkeys(gaps, empty))), expected[[3]]
        )


def test_a_later_file_is_read_as_the_training_file_was(tmp_path):
    (tmp_path / "train.csv").write_text("code,day\n007,03/04/2024\nA1,25/04/2024\n7,26/04/2024\n")
    (tmp_path / "new.csv").write_text("day,code\n03/04/2024,007\n")
    train = read_table(tmp_path / "train.csv")
    encoder = fit(train)
    new = read_table(tmp_path / "new.csv", text_columns=text_columns(encoder))
    np.testing.assert_array_equal(encode(encoder, new), encode(encoder, train)[:1])


def test_text_without_spaces_is_not_taken_for_an_id():
    frame = pd.DataFrame({"review": [f"这个商品{'好坏'[i % 2]}极了{i}" for i in range(40)]})
    np.testing.assert_array_equal(by_name(fit(frame), frame)["text_0__好"] > 0, np.arange(40) % 2 == 0)


def test_many_levels_are_capped_by_frequency():
    frame = pd.DataFrame({"shop": [f"s{i}" for i in range(300)] + [f"s{i}" for i in range(200, 300)] * 2})
    encoder = fit(frame)
    np.testing.assert_array_equal(encode(encoder, frame)[:300, :-1].sum(axis=1), np.isin(range(300), range(200, 299)))
    assert encoder.table_notes_ == ["Encoded each of the 300 values of 'shop' by its mean target in other rows."]


def test_a_large_table_keeps_what_a_sample_would_miss():
    n = 200_000
    frame = pd.DataFrame({"x": np.arange(n, dtype=float), "sparse": np.nan, "c": "common"})
    frame.loc[5, ["x", "c"]] = [np.nan, "rare"]
    frame.loc[[7, 8], "sparse"] = [1000, 3000]
    encoder = fit(frame)
    encoded = encode(encoder, frame)
    assert source_columns(encoder) == ["x", "sparse", "x", "sparse", "c", "c"]
    assert encoded[[7, 8], 1].tolist() == [-1, 1] and encoded[5, 2:].tolist() == [1, 1, 0, 1]
    np.testing.assert_allclose(encoded[6:, 0], (np.arange(6, n) - n / 2) / np.arange(n).std(), atol=0.03)


def test_an_encoding_too_large_for_memory_names_the_column(monkeypatch):
    monkeypatch.setattr(encoding, "_memory_bytes", lambda: 500_000)
    frame = pd.DataFrame({"x": 1.0, "shop": [f"s{i % 90}" for i in range(1000)]})
    with pytest.raises(InputError, match="'shop' alone becomes 90 columns"):
        fit(frame)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pd.DataFrame({"x": [1, 2, -np.inf]}), "'x' has '-inf' in row 2"),
        (pd.DataFrame([[1, 2]] * 2, columns=["x", "x"]), "two columns named 'x'"),
        (pd.DataFrame({"x": [None, None]}), "no feature .* 'x'"),
        (pd.DataFrame({"x": ["31/01/2024", "2024-01-02", None]}), "'2024-01-02' in row 1, .* all one way"),
        (pd.DataFrame({"x": pd.period_range("2024", periods=3, freq="W")}), "to_timestamp"),
        (pd.DataFrame({"x": [[1], [2]]}), "several values"),
        (pd.DataFrame({"x": [*range(40), "12 kg", 5]}), "'12 kg' in row 40"),
        (pd.DataFrame({"x": [f"${i}" for i in range(40)]}), "number formatted as text"),
    ],
)
def test_bad_training_columns_are_named(frame, message):
    with pytest.raises(InputError, match=message):
        fit_encoder(frame, np.arange(len(frame) - 1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frame: frame.rename(columns={"age": "ages"}), "'age' is not in the table. Did you mean 'ages'"),
        (lambda frame: frame.assign(age="old"), "'age' has 'old' in row 0, which is not a number"),
        (lambda frame: frame.assign(age=np.inf), "'age' has 'inf' in row 0"),
        (lambda frame: frame.assign(day=5), "'day' has '5' in row 0, which is not a date"),
    ],
)
def test_bad_columns_at_prediction_are_named(table, encoder, change, message):
    with pytest.raises(InputError, match=message):
        encode(encoder, change(table))


def test_a_column_cannot_stand_in_for_its_namesake():
    frame = pd.DataFrame({"t": [1], " B": [2], 0: [3]})
    assert match_columns(frame, ["0", "b", "t"]).to_dict("list") == {"0": [3], "b": [2], "t": [1]}
    with pytest.raises(InputError, match="'T' is not in the table"):
        match_columns(frame, ["t", "T"])
