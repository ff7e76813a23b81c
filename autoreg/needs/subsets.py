"""Nested subsets of the training rows that respect classes, groups and time."""

import math

import numpy as np

from autoreg.data.inputs import Rows
from autoreg.data.problem import Problem

N_SIZES = 5
_FEWEST_ROWS = 12


def subset_shares(problem: Problem, affordable: float) -> list[float]:
    """Shares of the training rows, ascending and even on a log scale, with five at or below the share `affordable`."""
    rows, target = len(problem.split.train), problem.target
    fewest = min(0.25, max(_FEWEST_ROWS, 2 * target.n_outputs * (target.kind == "classes")) / rows)
    smallest = max(fewest, 2.0 ** (math.floor(math.log2(affordable)) + 1 - N_SIZES))
    return np.geomspace(smallest, 1, max(N_SIZES, 1 + round(-math.log2(smallest)))).tolist()


def nested_subsets(problem: Problem, rows: Rows, shares: list[float], rng: np.random.Generator) -> list[Rows]:
    """For each share, about that much of `rows`. Each subset holds the one before, and no group or time is split."""
    _, unit = np.unique(problem.split.units[rows], return_inverse=True)
    if problem.split.in_order:
        rank = unit.max() - unit  # less data is a shorter history, which ends where the held-out rows begin
    else:
        labels = problem.y[rows] if problem.target.kind == "classes" else np.zeros(len(rows), int)
        rank = _stratified_order(unit, labels, rng)[unit]
    ranks = np.sort(rank)
    return [rows[rank <= ranks[max(0, round(share * len(rows)) - 1)]] for share in shares]


def _stratified_order(unit: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A random order of the units in which every class comes early, and then keeps its share."""
    _, labels, counts = np.unique(labels, return_inverse=True, return_counts=True)
    rarity = np.argsort(np.argsort(-counts))[labels]
    stratum = np.zeros(unit.max() + 1, int)
    np.maximum.at(stratum, unit, rarity)  # a group counts for its rarest class
    place = np.empty(len(stratum))
    for each in np.unique(stratum):
        members = rng.permutation(np.flatnonzero(stratum == each))
        place[members] = (np.arange(len(members)) + rng.random()) / len(members)
        place[members[0]] -= 1
    return np.argsort(np.argsort(place))
