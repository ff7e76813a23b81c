"""The default way to choose settings: known good ones first, then small changes to the best so far.

Trials are few, noisy and mostly cut short, so good priors beat a fitted model of them. A proposal costs the same after
two thousand trials as after twenty.
"""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from autoreg.learners.parameters import Params
from autoreg.search.space import Space

_ELITE = 6
_TRIES = 60


class DefaultSampler:
    def __init__(self, space: Space, seed: int, fits: Callable[[Params], bool]) -> None:
        self.space, self.fits, self.rng = space, fits, np.random.default_rng(seed)
        self.waiting: deque[dict[str, Any]] = deque()
        self.donors: list[dict[str, Any]] = []
        self.elite: list[tuple[float, dict[str, Any]]] = []
        self.seen: set[str] = set()

    def queue(self, settings: Iterable[Params], *, guesses: bool) -> None:
        """Try these first. Guesses know nothing of the user's own ranges, so those are covered evenly instead."""
        settings = list(settings)
        # Each run of eight guesses takes each eighth of a range once.
        strata = {name: self.rng.permutation(8) for name, axis in self.space.axes.items() if axis.given and guesses}
        for number, each in enumerate(settings):
            params = {}
            for name, axis in self.space.axes.items():
                value = each.get(name, self.space.own[name])
                if name in strata and not (number == 0 and axis.holds(value)):
                    value = self._at(name, (strata[name][number % 8] + self.rng.random()) / 8)
                elif value == self.space.own[name] and axis.holds(value):
                    value = self.space.own[name]
                elif guesses or not axis.holds(value):
                    place = axis.place(value)
                    value = self._at(name, self.rng.random()) if place is None else axis.value(place)
                params[name] = value
            self.waiting.append(params)
            self.donors.append(params)

    def propose(self) -> dict[str, Any] | None:
        """Settings not tried yet, or None if there seem to be none."""
        for attempt in range(len(self.waiting) + _TRIES):
            params = self.waiting.popleft() if self.waiting else self._varied(boldness=1 + attempt / 10)
            if self._key(params) not in self.seen and self.fits(params):
                self.seen.add(self._key(params))
                return params
        return None

    def learn(self, params: Params, objective: float) -> None:
        if self.space.axes.keys() <= params.keys():
            self.seen.add(self._key(params))
            if np.isfinite(objective):
                entry = objective, {name: params[name] for name in self.space.axes}
                self.elite = sorted([*self.elite, entry], key=lambda pair: pair[0])[:_ELITE]

    def _varied(self, boldness: float) -> dict[str, Any]:
        rng, axes = self.rng, self.space.axes
        parents = [params for _, params in self.elite] or self.donors or [self.space.own]
        params = parents[min(rng.geometric(0.4), len(parents)) - 1]
        others = parents + self.donors
        donor = others[rng.integers(len(others))] if rng.random() < 0.4 else params
        params = {name: (donor if rng.random() < 0.4 else params)[name] for name in axes}
        for name in rng.permutation(list(axes))[: 1 + rng.poisson(1.5 * boldness)].tolist():
            axis = axes[name]
            place = axis.place(params[name])
            if place is None or rng.random() < 0.06 * boldness:
                params[name] = self._at(name, rng.random())
            else:
                steps = rng.choice((-1, 1)) * (1 + rng.exponential(0.4 if axis.step > 0.1 else 1.2))
                params[name] = axis.value(place + steps * axis.step)
        return {
            name: value if axes[name].holds(value) else self._at(name, rng.random()) for name, value in params.items()
        }

    def _at(self, name: str, share: float) -> Any:
        """The value at this share of a range, with the ends of a list as likely as the rest."""
        axis = self.space.axes[name]
        return axis.ladder[int(share * len(axis.ladder))] if axis.ladder else axis.value(share)

    def _key(self, params: Params) -> str:
        return repr([params[name] for name in self.space.axes])
