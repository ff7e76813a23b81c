"""Stock scikit-learn pipelines for each kind of column.

They must load without autoreg, so every step is scikit-learn's own or wraps one function of NumPy or pandas.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.pipeline import FeatureUnion, Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder, StandardScaler

from autoreg.data.tables.columns import UNSPACED_LETTERS, Column

_NUMPY = (np.asarray, np.clip, np.interp, np.ravel, np.reshape)
_PANDAS = (pd.DataFrame, pd.array, pd.to_datetime, pd.to_numeric, pd.to_timedelta)
_TYPES = ("numpy.dtype", "sklearn.compose._column_transformer._RemainderColsList")  # the list is scikit-learn 1.6's
TRUSTED_TYPES = sorted([*_TYPES, *(f"{each.__module__}.{each.__name__}" for each in _NUMPY + _PANDAS)])
"""What skops must be told to trust to load an encoder. None of them runs code or touches a file."""

_TOKEN = rf"[^\W{UNSPACED_LETTERS}]+|\S"
_LONGEST_NAME = 200
_DAY = 86_400
_PERIODS = {"year": 365.2425 * _DAY, "week": 7 * _DAY, "day": _DAY}
_NAT = float(np.iinfo(np.int64).min)  # What NumPy makes of an empty date.
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def _apply(function: Callable[..., Any], **arguments: Any) -> FunctionTransformer:
    return FunctionTransformer(function, kw_args=arguments, feature_names_out="one-to-one")


def _cast(dtype: str) -> list[FunctionTransformer]:
    """Steps from a table to an array. pandas casts first, as it knows each column's own type."""
    return [_apply(pd.DataFrame, dtype=dtype), _apply(np.asarray)]


def _to_text(width: int) -> list[FunctionTransformer]:
    """Steps from columns of any types to an array of strings and NaN."""
    flat = [*_cast("object"), _apply(np.ravel), _apply(pd.array, dtype="str"), _apply(np.asarray, dtype="object")]
    return [*flat, _apply(np.reshape, shape=(-1, width))]


def outlier_bounds(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each column, ten times as far from the median as 95% of the values that differ from it.

    That is 20 standard deviations of a normal column, so only wild values are touched. Leaving out the values
    at the median keeps the few that matter in a column of mostly zeros.
    """
    centres, reaches = np.zeros(values.shape[1]), np.zeros(values.shape[1])
    for position, column in enumerate(values.T):
        column = np.sort(column[~np.isnan(column)])
        centres[position] = column[len(column) // 2]
        distances = np.sort(np.abs(column - centres[position]))
        distances = distances[distances > 0]
        reaches[position] = 10 * distances[int(0.95 * (len(distances) - 1))] if len(distances) else 0
    return centres - reaches, centres + reaches


def number_bounds(train: np.ndarray, held_out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The training rows' outlier bounds, widened for a column that moves out of its range in the held-out rows."""
    low, high = outlier_bounds(train)
    n_outside = ((held_out < np.nanmin(train, axis=0)) | (held_out > np.nanmax(train, axis=0))).sum(axis=0)
    # A column that is constant in training, such as a flag for something new, would otherwise stay so for the refit.
    if (moves := n_outside > np.where(low == high, 0, max(5, 0.02 * len(held_out)))).any():
        later_low, later_high = outlier_bounds(held_out[:, moves])
        low[moves], high[moves] = np.minimum(low[moves], later_low), np.maximum(high[moves], later_high)
    return low, high


def numbers(
    sample: pd.DataFrame, held_out: pd.DataFrame, *, scale: bool, zeroed: Collection[str] = (), from_text: bool = False
) -> Pipeline:
    """A column for each number, then one for each that had empty cells. With `from_text`, a single column."""
    steps = _cast("float64")
    if from_text:
        parse = [_apply(np.ravel), _apply(pd.to_numeric, errors="coerce"), _apply(np.asarray, dtype="float64")]
        steps = [*parse, _apply(np.reshape, shape=(-1, 1))]
    low, high = np.full((2, sample.shape[1]), [[-_FLOAT32_MAX], [_FLOAT32_MAX]])
    if scale:
        low, high = number_bounds(sample.to_numpy("float64"), held_out.to_numpy("float64"))
    low, high = (np.where(sample.columns.isin(zeroed), 0, bound) for bound in (low, high))
    steps.append(_apply(np.clip, a_min=low, a_max=high))
    if scale:
        steps.append(StandardScaler(copy=False))
    return make_pipeline(*steps, SimpleImputer(strategy="median", add_indicator=True, copy=False))


def categories(columns: Sequence[Column]) -> Pipeline:
    """A column for each level. Rare and unseen values are all zeros."""
    levels = [[*column.levels, np.nan] if column.has_empty else column.levels for column in columns]
    one_hot = OneHotEncoder(categories=levels, handle_unknown="ignore", sparse_output=False, dtype=np.float32)
    return make_pipeline(*_to_text(len(columns)), one_hot)


def level_means(levels: list[str], means: np.ndarray) -> Pipeline:
    """Looks up each cell's row of `means`, of shape (levels + 1, columns). The last is for unseen and empty cells."""
    # skops saves an array of one width as it is, but spends a kilobyte on each string among objects.
    names = np.array(levels, dtype=str if max(map(len, levels)) <= _LONGEST_NAME else object)
    codes = OrdinalEncoder(categories=[names], handle_unknown="use_encoded_value", unknown_value=len(levels))
    places = np.arange(len(means))
    tables = [(f"mean_{number}", _apply(np.interp, xp=places, fp=column)) for number, column in enumerate(means.T)]
    return make_pipeline(*_to_text(1), codes, FeatureUnion(tables))


def zeroing(names: Sequence[Hashable], zeroed: Collection[Hashable]) -> ColumnTransformer:
    """From a table to the same table with some columns zero. Those stay, since a pipeline may count columns."""
    parts = [
        (f"part_{number}", _apply(np.clip, a_min=0, a_max=0) if is_zeroed else "passthrough", list(run))
        for number, (is_zeroed, run) in enumerate(groupby(names, lambda name: name in zeroed))
    ]
    return ColumnTransformer(parts, verbose_feature_names_out=False).set_output(transform="pandas")


def times(sample: pd.Series, column: Column, *, from_periods: bool) -> Pipeline:
    """A date's trend, and a sine and cosine for each cycle that its training rows cover; a duration's length."""
    parse = _apply(pd.to_timedelta)
    if column.kind == "date":
        parse = _apply(pd.to_datetime, format="mixed", dayfirst=bool(column.day_first), utc=True, errors="coerce")
    steps = [*(_to_text(1) if from_periods else []), _apply(np.ravel), parse]
    steps += [_apply(np.asarray, dtype=f"{sample.dtype.kind}8[s]"), _apply(np.asarray, dtype="float64")]
    seconds = np.asarray(sample.dropna(), dtype=f"{sample.dtype.kind}8[s]").astype("float64")
    low, high = outlier_bounds(seconds[:, None])
    # Standardised even for trees: seconds since 1970 are too large for float32 to tell minutes apart.
    parts = [("trend", make_pipeline(_apply(np.clip, a_min=low, a_max=high), StandardScaler()))]
    for cycle, period in _PERIODS.items():
        if column.kind == "date" and np.ptp(seconds) >= 0.99 * period and np.ptp(seconds % period) > _DAY / 12:
            # A periodic look-up table is the one way to get a wave of any period from a single stock function.
            phase = np.arange(168) / 168
            for wave in (np.sin, np.cos):
                table = _apply(np.interp, xp=phase * period, fp=wave(2 * np.pi * phase), period=period)
                parts.append((f"{cycle}_{wave.__name__}", table))
    filled = make_pipeline(SimpleImputer(missing_values=_NAT, strategy="median"), FeatureUnion(parts))
    empty = MissingIndicator(missing_values=_NAT, error_on_new=False)
    both = FeatureUnion([("filled", filled), ("empty", empty)], verbose_feature_names_out=False)
    return make_pipeline(*steps, _apply(np.reshape, shape=(-1, 1)), both)


def words(max_terms: int) -> Pipeline:
    """TF-IDF of the commonest words."""
    return make_pipeline(
        *_to_text(1),
        SimpleImputer(strategy="constant", fill_value="", keep_empty_features=True),
        _apply(np.ravel),
        TfidfVectorizer(max_features=max_terms, token_pattern=_TOKEN, sublinear_tf=True, dtype=np.float32),
    )


def renaming(names: list[str]) -> list[FunctionTransformer]:
    """Steps that give a table's columns `names`, since scikit-learn takes only strings for names."""
    return [_apply(np.asarray, dtype="object"), _apply(pd.DataFrame, columns=names)]
