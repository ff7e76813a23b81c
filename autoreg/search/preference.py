"""`prefer` and `within`: which finished trial to return, and which smaller settings to try next.

Numbers in and out: nothing here trains or reads a clock. A size is whatever the preference keeps low, be it
parameters, bytes or seconds.
"""

import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from itertools import islice, product
from numbers import Integral, Real
from typing import Any

import numpy as np

from autoreg.core.errors import InputError
from autoreg.core.options import Options
from autoreg.core.randomness import derive
from autoreg.learners.parameters import Parameter, Params
from autoreg.search.first_trials import fitted
from autoreg.search.space import Axis, Space

HELD_BACK = 0.5
"""The share of the search's budget that is kept for smaller models."""
_USUAL_WITHIN = 0.01
_SAME_SIZE = {"smallest": 1.01, "fastest": 1.1}
"""Sizes within this ratio count as equal, so that no loss is traded for a few bytes or for the luck of a timing."""
_DOUBT_BY_STEPS, _MOST_DOUBT = 0.5, 4
"""A failure counts as 1 against every shape below it, and as this much more against any that is as many steps down.
One failure may be luck, so a shape is given up only at the most."""
_FOR_EACH_STEP = {"dropout": 0.6, "lr_scale": 1.3}
"""Factors on other settings. A smaller network has fewer units to spare, and learns less at the user's own rate."""
_CUTS_DRAWN, _VALUES_OF_A_RANGE = 400, 7

_WIDTHS, _HALVINGS = ("width", "hidden_layer_sizes"), 4
_GROWS = re.compile(
    r"width|depth|hidden|units|layers|blocks|channels|filters|d_model|(^|_)(dim|rank)$"
    r"|n_estimators|iterations|max_leaf_nodes|num_leaves"
)
_SHRINKS = re.compile(r"min_(samples|child)_|ccp_alpha")
_BOOSTING_RATE = re.compile(r"(.*__)?learning_rate")
"""In an estimator, larger steps need fewer trees."""


@dataclass(frozen=True)
class SizedTrial:
    number: int
    params: dict[str, Any]
    objective: float
    size: float


@dataclass(frozen=True)
class Trade:
    """What a preference chose from, and what it gave up."""

    prefer: str
    within: float
    unit: str
    """Of the sizes."""
    sign: int
    """Multiplies an objective into the metric."""
    trials: list[SizedTrial]
    """Those that finished."""
    best: SizedTrial
    chosen: SizedTrial
    untuned: SizedTrial | None
    """The user's own settings, if they finished and could win."""

    @property
    def limit(self) -> float:
        """The worst objective that could be chosen."""
        return self.best.objective + self.within * loss_of(self.best.objective)

    def saves_on(self, other: SizedTrial | None) -> bool:
        """Whether the chosen model is clearly smaller than this one."""
        return other is not None and self.chosen.size * _SAME_SIZE[self.prefer] < other.size


def loss_of(objective: float) -> float:
    """What `within` is a share of. A score from a half to 1 that should be high, such as an accuracy, has its distance
    from 1 as its loss. Any other value has its own size."""
    return 1 + objective if -1 <= objective < -0.5 else abs(objective)


def with_smaller_sizes(parameters: Mapping[str, Parameter]) -> dict[str, Parameter]:
    """The usual ranges look for the best model, so they stop at a half or a quarter of the user's width, and leave
    the number of a forest's trees alone. A width with no smaller value is one that cannot be lowered."""
    found = dict(parameters)
    for name, each in parameters.items():
        is_width = name.rpartition("__")[2] in _WIDTHS and each.searched and each.values[0] < each.own
        if is_width or (name.endswith("n_estimators") and each.values):
            halves = [each.own / 2**times for times in range(1, _HALVINGS + 1)]
            halves = [math.ceil(half) for half in halves] if isinstance(each.own, Integral) else halves
            found[name] = replace(each, values=tuple(sorted({*halves, *each.values})), log=True, searched=True)
    return found


def size_ladders(space: Space, n_parameters: Callable[[dict[str, Any]], int | None] | None) -> dict[str, list[Any]]:
    """The searched settings that decide a model's size, each with its values from the smallest model to the largest.

    Counting parameters shows which those are. Where they cannot be counted, as in an estimator, the names do.
    """
    ladders = {}
    for name, axis in space.axes.items():
        shrinks = _SHRINKS.search(name.lower()) or (n_parameters is None and _BOOSTING_RATE.fullmatch(name))
        direction = -1 if shrinks else 1 if _GROWS.search(name.lower()) else 0
        if not (direction or axis.given) or len(values := _ordered_values(axis)) < 2:
            continue
        ends = [values[0], values[-1] if axis.given or space.own[name] == values[0] else space.own[name]]
        try:
            low, high = (n_parameters(space.fixed | {name: end}) if n_parameters else None for end in ends)
        except Exception:  # its trial will fail, and say why
            low = high = None
        if direction := direction if low is None or high is None else np.sign(high - low):
            ladders[name] = values[::direction]
    return ladders


def check_size_can_change(space: Space, ladders: Mapping[str, Any], options: Options) -> None:
    """For a network. A range of the user's may change its size or speed in a way that cannot be foreseen."""
    if not ladders and not any(axis.given for axis in space.axes.values()):
        why = f"width cannot act ({space.left_out['width']})" if "width" in space.left_out else "width is not searched"
        raise InputError(
            f'prefer="{options.prefer}" has nothing to choose from, since every trial would have the same shape: '
            f"{why}. Search a setting that changes the model's size, or leave prefer out."
        )


class Preference:
    """The finished trials of one search, with their sizes."""

    def __init__(self, options: Options, space: Space, ladders: dict[str, list[Any]], *, unit: str, sign: int) -> None:
        self.prefer, self.within = str(options.prefer), _USUAL_WITHIN if options.within is None else options.within
        self.space, self.ladders, self.unit, self.sign = space, ladders, unit, sign
        self.trials: dict[int, SizedTrial] = {}
        self.baseline = 0
        """The number of its trial, which is another once it has been retried."""
        self._proposed: list[dict[str, Any]] = []
        self._seed = options.seed

    def add(self, trial: SizedTrial) -> None:
        self.trials[trial.number] = trial

    def contenders(self) -> set[int]:
        """Those that may yet be chosen, from the best to the smallest. A better trial can only narrow the band."""
        found: list[SizedTrial] = []
        for each in self._in_band(self.trials):
            found += [each] * (not found or each.size < found[-1].size)
        return {each.number for each in found}

    def trade(self, among: Collection[int], usual: int | None = None) -> Trade:
        """The choice `among` some trials. Of equal sizes the best wins, or else the search's `usual` winner."""
        near = self._in_band(among)
        most = _SAME_SIZE[self.prefer] * min(each.size for each in near)
        chosen = min((each for each in near if each.size <= most), key=lambda each: each.number != usual)
        trials, untuned = list(self.trials.values()), self.trials.get(self.baseline)
        return Trade(self.prefer, self.within, self.unit, self.sign, trials, near[0], chosen, untuned)

    def propose(self, count: int) -> list[dict[str, Any]]:
        """Up to `count` settings that are smaller than the present choice.

        This is a bisection: they are spread over the shapes that the fewest trials speak against, so whether they
        succeed or fail, fewer shapes are left.
        """
        if not (self.trials and self.ladders):
            return []
        chosen, rng = self.trade(self.trials).chosen, np.random.default_rng(derive(self._seed, len(self.trials)))
        ranked = sorted(self.trials.values(), key=lambda each: (each is not chosen, each.objective, each.number))
        lenders = fitted(self.space, [each.params for each in ranked], rng, guesses=False)
        tried, top = [*(each.params for each in ranked), *self._proposed], self._shape(chosen.params)
        near = [each.params for each in self._in_band(self.trials)]
        # Other trials may have failed by their other settings, which says nothing of their shapes.
        failed = [top - self._shape(params) for params in self._proposed if params not in near]
        cuts = rng.integers(top + 1, size=(_CUTS_DRAWN, len(top)))
        cuts = cuts[cuts.any(1)]
        doubts = _doubts(cuts, failed, [top - self._shape(params) for params in near])
        found: list[dict[str, Any]] = []
        for level in np.unique(doubts[doubts < _MOST_DOUBT]):
            for cut in _spread(cuts[doubts == level], count - len(found)):
                # A shape that has failed gets the other settings of the next best trial.
                variants = (self._reshaped(lender, top - cut, lenders[0]) for lender in lenders)
                found += islice((params for params in variants if params not in tried + found), 1)
        self._proposed += found
        return found

    def _in_band(self, numbers: Collection[int]) -> list[SizedTrial]:
        """Best first."""
        ranked = sorted((self.trials[number] for number in numbers), key=lambda each: (each.objective, each.size))
        best = ranked[0].objective if ranked else math.inf
        return [each for each in ranked if each.objective <= best + self.within * loss_of(best)]

    def _shape(self, params: Params) -> np.ndarray:
        """For each ladder, how many of its values make a smaller model than these settings do."""
        places = []
        for name, values in self.ladders.items():
            direction = 1 if _extent(values[0]) < _extent(values[-1]) else -1
            places.append(sum(direction * _extent(value) < direction * _extent(params[name]) for value in values))
        return np.array(places)

    def _reshaped(self, lender: Params, shape: np.ndarray, chosen: Params) -> dict[str, Any]:
        params, top = dict(lender), self._shape(chosen)
        for (name, values), place, highest in zip(self.ladders.items(), shape, top, strict=True):
            params[name] = values[place] if place < highest else chosen[name]
        steps = max(0, int((self._shape(lender) - shape).sum()))
        for (name, axis), (start, factor) in product(self.space.axes.items(), _FOR_EACH_STEP.items()):
            if name.startswith(start) and not axis.given:
                params[name] = axis.value(axis.place(factor**steps * params[name]) or 0)
        return self.space.complete(params)


def _doubts(cuts: np.ndarray, failed: list[np.ndarray], no_smaller: list[np.ndarray]) -> np.ndarray:
    """How much speaks against each cut. A cut has, for each ladder, the steps down from the present choice."""
    doubts = np.zeros(len(cuts))
    for cut in filter(_is_cut, failed):
        doubts += (cuts >= cut).all(1) + _DOUBT_BY_STEPS * (cuts.sum(1) >= cut.sum())
    for cut in filter(_is_cut, no_smaller):
        doubts += (cuts <= cut).all(1)
    return doubts


def _is_cut(steps: np.ndarray) -> bool:
    return bool(steps.min() >= 0 and steps.any())


def _spread(cuts: np.ndarray, count: int) -> list[np.ndarray]:
    """Up to `count` of them, whose numbers of steps divide the range evenly."""
    _, firsts = np.unique(cuts.sum(1), return_index=True)
    return list(cuts[firsts[np.unique(np.arange(1, count + 1) * len(firsts) // (count + 1))]])


def _ordered_values(axis: Axis) -> list[Any]:
    """Empty unless they are sizes. Those of a range are spread by ratio, as sizes are."""
    values = axis.ladder
    if values is None:
        low, high = axis.distribution.low, axis.distribution.high
        spread = (np.geomspace if low > 0 else np.linspace)(low, high, _VALUES_OF_A_RANGE)
        values = tuple(dict.fromkeys(axis.value(axis.place(value) or 0) for value in spread.tolist()))
    return [] if any(math.isnan(_extent(value)) for value in values) else sorted(values, key=_extent)


def _extent(value: Any) -> float:
    """None sets no limit, and a list gives the sizes of layers."""
    if isinstance(value, list | tuple):
        return sum(map(_extent, value))
    return math.inf if value is None else float(value) if isinstance(value, Real) else math.nan
