"""The branch of the encoder that looks up mean targets for a column of many levels."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from sklearn.pipeline import Pipeline

from autoreg.data.tables import branches
from autoreg.data.tables.columns import MAX_LEVELS, Column, commonest_levels, level_codes, spelt
from autoreg.data.tables.level_means import Supervision

PREFIX = "means"
"""Of the names of such branches."""


def with_room_for_means(column: Column, table: pd.DataFrame, supervision: Supervision) -> Column:
    """A category of many levels is `MAX_LEVELS` columns wide, its mean targets included.

    Only levels of the training rows get a column. Any other would be learned by the refit, and then count a second
    time through its mean.
    """
    if column.kind != "category" or column.n_levels <= MAX_LEVELS:
        return column
    counts = spelt(table[column.name].iloc[supervision.split.train]).value_counts(sort=False)
    levels = commonest_levels(counts, MAX_LEVELS - supervision.targets.shape[1])
    return replace(column, levels=levels or column.levels[:1])


def mean_branches(
    table: pd.DataFrame, columns: Sequence[Column], supervision: Supervision
) -> list[tuple[str, Pipeline, list[str]]]:
    found, split = [], supervision.split
    for position, column in enumerate(columns):
        if column.n_levels > MAX_LEVELS and supervision.targets.shape[1]:
            values = spelt(table[column.name])
            levels = sorted(values.iloc[split.refit].dropna().unique().tolist())
            means = supervision.means(level_codes(values, levels), len(levels), split.train)
            found.append((f"{PREFIX}_{position}", branches.level_means(levels, means), [column.name]))
    return found


def refit(branch: Pipeline, values: pd.Series, supervision: Supervision, block: np.ndarray) -> None:
    """Give the training rows of `block`, the branch's output, means from other rows, and the branch those of all."""
    codes = level_codes(values, levels := levels_of(branch))
    for sources, rows in supervision.cross_fitting():
        block[rows] = supervision.means(codes, len(levels), sources)[codes[rows]]
    means = supervision.means(codes, len(levels), supervision.split.refit)
    for (_, step), column in zip(branch[-1].transformer_list, means.T, strict=True):
        step.kw_args["fp"] = column.copy()


def levels_of(branch: Pipeline) -> list[str]:
    return list(branch[-2].categories_[0].tolist())


def means_of(branch: Pipeline) -> np.ndarray:
    return np.column_stack([step.kw_args["fp"] for _, step in branch[-1].transformer_list])
