"""autoreg's own sampler: the settings that promise most for their cost, by a model of the trials so far.

Each trial is either a short look, which is chosen for what it will teach, or a full run, which is chosen to win. The
model's trust in early points decides which, and the last of the budget always goes on a full run.
"""

import math
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from autoreg.learners.parameters import Params
from autoreg.search.priors import Prior, Symptoms, is_ordered
from autoreg.search.space import Space
from autoreg.search.stopping import Forecast, expected_gain, gain_for_cost
from autoreg.search.surrogate import Observation, Surrogate, prior_scales

_CANDIDATES, _ROUNDS, _PARENTS = 100, 4, 5
_VALUES_OF_A_RANGE = 24
_REFIT_GROWTH = 1.2
"""The model's scales are fitted again when the trials have grown so much."""
_CURIOSITY, _CAUTION = 2.0, 0.75
"""A look is chosen as if the model were so many times less sure, since a wrong look costs little. A full run is
chosen as if it were surer, since settings far from good ones are more often terrible than excellent."""
_MOST_LOOKING = 1.5
"""After looks that cost so many trainings comes a full run, since only that shows whether they can be trusted."""
_LEAST_TRUST, _LONGEST_LOOK = 0.5, 0.35
"""A look must end at a point that is so well correlated with the last, and within this share of a training."""
_TIME_MARGIN = 1.05


class Plan(NamedTuple):
    params: dict[str, Any]
    forecast: Forecast
    """For `should_stop`."""


class _Pool(NamedTuple):
    """Candidates, with one entry for each in the last dimension."""

    choices: np.ndarray
    x: np.ndarray
    mean: np.ndarray
    moves: np.ndarray
    costs: np.ndarray
    """These two have a row for each length of look, and a last one for a full run."""


class _Verdict(NamedTuple):
    scores: np.ndarray
    reserve: float
    full_gain: float
    bar: float
    look_rate: float | None


class ModelSampler:
    """Tell it the user's own run first, and then every trial that ends, in this call or an earlier one."""

    def __init__(
        self,
        space: Space,
        symptoms: Symptoms,
        *,
        seed: int,
        timed: bool,
        fits: Callable[[Params], bool] = lambda params: True,
    ) -> None:
        """If `timed`, the budget and what trials spend are in seconds. Otherwise they are in points of a curve."""
        self.space, self.timed, self.fits, self.rng = space, timed, fits, np.random.default_rng(seed)
        self.prior = Prior(space, symptoms)
        self.trials: list[Observation] = []
        self._x = np.zeros((0, len(self.prior.beliefs)))
        self._scales, self._fitted_at = prior_scales(self.prior)[0], 1
        self._done: set[str] = set()
        self._looked: set[str] = set()

    def learn(self, trial: Observation) -> None:
        self._x = np.vstack([self._x, self.prior.row(trial.params)])
        self.trials.append(trial)
        key = self._key(trial.params)
        if trial.finished or key in self._looked or not math.isfinite(trial.best):
            self._done.add(key)
        self._looked.add(key)

    def propose(self, left: float = math.inf, running: Sequence[Params] = ()) -> Plan | None:
        """The next trial, or None if no untried one can finish in what is `left`.

        Under no budget, or one of trials, a look would save nothing, so every trial is meant to finish.
        """
        if not self.space.axes or not any(math.isfinite(each.best) for each in self.trials):
            return None
        model = self._model()
        last = len(model.curves.checks) - 1
        trusted = model.trust() >= _LEAST_TRUST
        looks = np.flatnonzero(trusted & (model.curves.checks <= _LONGEST_LOOK * model.curves.checks[-1]))
        depths = np.array([*looks[::2], last])
        ranked = model.outlook(self._x, depths[-1:])[0].argsort()[:_PARENTS]
        values, parents = self._values([self.trials[number].params for number in ranked])
        sizes, pools = np.array([len(each) for each in values.values()]), []
        busy = np.array([self.prior.row(each) for each in running]).reshape(-1, self._x.shape[1])
        for number in range(_ROUNDS):
            choices = np.vstack([parents, self._varied(parents, sizes, boldness=1 / (number + 1))])
            x = self.prior.columns(values, choices)
            costs = self._costs(x, model.curves.checks[depths])
            pools.append(_Pool(choices.T, x.T, *model.outlook(x, depths), costs))
            pool = _Pool(*(np.concatenate(parts, axis=-1) for parts in zip(*pools, strict=True)))
            verdict = self._judge(pool, left)
            scores = verdict.scores * (1 - model.posterior.likeness(pool.x.T, busy)).prod(1)
            order = np.argsort(-scores, kind="stable")
            parents = pool.choices.T[order[:_PARENTS]]
        taken = self._done | {self._key(each) for each in running}
        taken |= self._looked if verdict.look_rate is not None else set()
        for index in order[pool.costs[-1, order] <= left]:
            params = {name: values[name][each] for name, each in zip(values, pool.choices[:, index], strict=True)}
            if self._key(params) not in taken and self.fits(params):
                return Plan(params, self._forecast(model, pool.x[:, index], verdict))
        return None

    def full_cost(self) -> float:
        """Of a run like the user's own."""
        return float(self._costs(self._x[:1], np.array([self._length()]))[0, 0])

    def _length(self) -> int:
        """The points in a full curve. A loop that stops by itself may run longer with better settings."""
        return max(1, *(len(each.curve) for each in self.trials if each.finished or each is self.trials[0]))

    def _model(self) -> Surrogate:
        refit = len(self.trials) >= _REFIT_GROWTH * self._fitted_at
        model = Surrogate(self.prior, self.trials, self._x, self._length(), self._scales, refit=refit)
        if refit:
            self._scales, self._fitted_at = model.posterior.scales, len(self.trials)
        return model

    def _judge(self, pool: _Pool, left: float) -> _Verdict:
        """Choose between a look and a full run, and score the candidates for it."""
        full_cost = pool.costs[-1]
        gains = expected_gain(pool.mean, _CAUTION * pool.moves[-1], 0.0) * (full_cost <= left)
        # A dearer run matters only as far as it takes the place of others.
        scores = gains / full_cost if math.isinf(left) else gains * np.sqrt(left // full_cost)
        best, bar = int(scores.argmax()), min(0.0, float(pool.mean.min()))
        reserve = float(full_cost[best])
        full_run = _Verdict(scores, reserve, float(gains[best]), bar, None)
        leaves_room = pool.costs[:-1] <= left - reserve
        if math.isinf(left) or not leaves_room.any():
            return full_run

        def look_rates(curiosity: float) -> np.ndarray:
            learning = expected_gain(pool.mean, curiosity * pool.moves[:-1], bar) * leaves_room
            return gain_for_cost(learning, pool.costs[:-1]).max(0)

        look_rate = float(look_rates(1).max())
        full_rate = gain_for_cost(expected_gain(pool.mean, pool.moves[-1], bar), full_cost).max()
        looking = sum(each.spent for each in takewhile(lambda each: not each.finished, reversed(self.trials)))
        # With room for just one more full run, what it leaves over can only go on looks.
        if left >= 2 * reserve and (full_rate >= look_rate or looking >= _MOST_LOOKING * reserve):
            return full_run
        return full_run._replace(scores=look_rates(_CURIOSITY), look_rate=max(look_rate, full_rate))

    def _forecast(self, model: Surrogate, x: np.ndarray, verdict: _Verdict) -> Forecast:
        mean, covariance = model.whole_curve(x)
        return Forecast(
            curves=model.curves,
            mean=mean,
            covariance=covariance,
            costs=self._costs(x[None], model.curves.checks)[:, 0],
            reserve=verdict.reserve,
            full_gain=verdict.full_gain,
            bar=verdict.bar,
            look_rate=verdict.look_rate,
        )

    def _costs(self, x: np.ndarray, checks: np.ndarray) -> np.ndarray:
        """What these settings would spend until each check, with the shape (len(checks), len(x))."""
        lengths = [len(each.curve) for each in self.trials if each.finished and each.curve] or checks[-1:]
        points = np.minimum(checks, np.mean(lengths))
        if not self.timed:
            return np.tile(points[:, None], len(x))
        timed = [number for number, each in enumerate(self.trials) if each.curve and each.spent > 0]
        logs = np.log([(len(self.trials[number].curve), self.trials[number].spent) for number in timed]).reshape(-1, 2)
        return _TIME_MARGIN * predict_seconds(self._x[timed], logs, self.prior.by_column("costs"), x, points)

    def _values(self, parents: Sequence[Params]) -> tuple[dict[str, list[Any]], np.ndarray]:
        """For each axis, the values to choose from this time; and where each parent's lie among them."""
        values, places = {}, []
        for name, axis in self.space.axes.items():
            shares = (np.arange(-1, _VALUES_OF_A_RANGE + 1) + self.rng.random()) / _VALUES_OF_A_RANGE
            listed = axis.ladder or [axis.value(share) for share in shares.tolist()]
            theirs = [
                each[name] if axis.holds(each[name]) else axis.value(axis.place(each[name]) or 0) for each in parents
            ]
            distinct = {repr(value): value for value in (*theirs, *listed)}
            keys = (
                sorted(distinct, key=lambda key: axis.place(distinct[key]) or 0) if is_ordered(axis) else list(distinct)
            )
            values[name] = [distinct[key] for key in keys]
            places.append([keys.index(repr(value)) for value in theirs])
        return values, np.array(places).T

    def _varied(self, parents: np.ndarray, sizes: np.ndarray, boldness: float) -> np.ndarray:
        chosen = parents[self.rng.integers(len(parents), size=_CANDIDATES)]
        moves = self.rng.normal(0, 0.4 * boldness * sizes + 0.5, chosen.shape)
        moves *= self.rng.random(chosen.shape) < max(0.8 * boldness, 1 / len(sizes))
        return np.clip(chosen + np.round(moves).astype(int), 0, sizes - 1)

    def _key(self, params: Params) -> str:
        return repr([params[name] for name in self.space.axes])


def predict_seconds(
    known: np.ndarray, logs: np.ndarray, slopes: np.ndarray, x: np.ndarray, points: np.ndarray
) -> np.ndarray:
    """A ridge regression of log seconds on the settings and on the log of the points, around the expected `slopes`.

    `logs` has the log of the points and of the seconds of each `known` trial. A power of the points below 1 stands for
    the time that a trial takes to start.
    """
    design = np.column_stack([np.ones(len(known)), logs[:, 0], known])
    centre, penalty = np.array([0, 1, *slopes]), np.diag([1e-6, 0.3, *np.full(len(slopes), 0.3)])
    weights = centre + np.linalg.solve(design.T @ design + penalty, design.T @ (logs[:, 1] - design @ centre))
    return np.exp(weights[0] + weights[1] * np.log(points)[:, None] + x @ weights[2:])
