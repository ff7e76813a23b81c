"""autoreg's own sampler: the settings that promise most for their cost, by a model of the trials so far.

Each trial is either a short look, which is chosen for what it will teach, or a full run, which is chosen to win. The
model's trust in early points decides which, and the last of the budget always goes on a full run.
"""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from autoreg.learners.parameters import Params
from autoreg.search.gaussian_process import Scales, likeness
from autoreg.search.neighbours import Neighbours
from autoreg.search.priors import Prior, Symptoms
from autoreg.search.space import Space
from autoreg.search.stopping import Forecast, expected_gain, gain_for_cost
from autoreg.search.surrogate import Curves, Observation, Surrogate, prior_scales

_CANDIDATES, _ROUNDS, _PARENTS = 100, 4, 5
_BATCH_CANDIDATES = (150, 0.5), (200, 0.3)
"""How many, at each boldness."""
_HURRIED_PARENTS = 2
_SHORTEST_LOOK = 0.4
"""In seconds, under a timeout: fifty times what choosing a trial takes."""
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
    def __init__(
        self,
        space: Space,
        symptoms: Symptoms | None,
        *,
        seed: int,
        timed: bool = False,
        fits: Callable[[Params], bool] = lambda params: True,
    ) -> None:
        """With `symptoms`, it starts from the user's own run, which must be the first that it learns.

        If `timed`, a budget is in seconds. Otherwise it is in points of a curve.
        """
        self.space, self.timed, self.fits, self.rng = space, timed, fits, np.random.default_rng(seed)
        self.prior = Prior(space, symptoms)
        self.trials: list[Observation] = []
        self._rows = np.zeros((0, len(self.prior.beliefs)))
        self._scales, self._fitted_at = prior_scales(self.prior)[0], 1
        self._done: set[str] = set()
        self._tried: set[str] = set()

    def learn(self, trial: Observation, *, in_space: bool = True) -> None:
        """A trial that is not `in_space`, as the user's own may not be, leaves its searched values to be tried."""
        self.trials.append(trial)
        if not in_space:
            return
        key = self._key(trial.params)
        if trial.end is not None or key in self._tried:  # a short look may be run once more, to its end
            self._done.add(key)
        self._tried.add(key)

    def memory(self) -> dict[str, Any]:
        """What its trials alone do not determine, as JSON values, for the call that carries on after a kill."""
        scales = {name: np.asarray(each).tolist() for name, each in self._scales._asdict().items()}
        return {"rng": self.rng.bit_generator.state, "scales": scales, "fitted_at": self._fitted_at}

    def recall(self, memory: dict[str, Any]) -> None:
        self.rng.bit_generator.state, self._fitted_at = memory["rng"], memory["fitted_at"]
        self._scales = Scales(**memory["scales"] | {"relevance": np.array(memory["scales"]["relevance"])})

    @property
    def can_forecast(self) -> bool:
        return bool(self.space.axes) and any(math.isfinite(each.best) for each in self.trials)

    def is_new(self, params: Params, running: Sequence[Params]) -> bool:
        return (key := self._key(params)) not in self._tried and key not in map(self._key, running)

    def propose_many(
        self, count: int, running: Sequence[Params] = (), *, hurried: bool = False
    ) -> list[dict[str, Any]]:
        """Up to so many untried settings that differ from each other, for trials that start together.

        If `hurried`, no model is fitted, and they are drawn at random near the best so far.
        """
        if not self.space.axes:
            return [{}] * self.is_new({}, running)  # what the space fixes
        model = None if hurried else self._model()
        near = self._neighbours(model, running)
        rows = np.vstack([near.near(near.parents, size, boldness) for size, boldness in _BATCH_CANDIDATES])
        order = self._spread_out(model, self.prior.columns(near.values, rows), running) if model else range(len(rows))
        taken, chosen = self._tried | set(map(self._key, running)), list[dict[str, Any]]()
        for index in order:
            if self._key(params := near.params(rows[index])) not in taken and self.fits(params):
                taken.add(self._key(params))
                chosen.append(params)
            if len(chosen) >= count:
                break
        return chosen

    def _spread_out(self, model: Surrogate, x: np.ndarray, running: Sequence[Params]) -> Iterator[int]:
        """The candidates by their expected gain, less for being like one that runs or that came before."""
        mean, moves = model.outlook(x, np.array([-1]))
        gains = expected_gain(mean, _CAUTION * moves[-1], min(0.0, mean.min()))
        crowding, unseen = likeness(x, self.prior.rows(running), self._scales).max(1, initial=0), np.ones(len(x), bool)
        while unseen.any():
            yield (index := int(np.where(unseen, gains * np.sqrt(np.maximum(1 - crowding, 0)), -1).argmax()))
            unseen[index] = False
            crowding = np.maximum(crowding, likeness(x, x[index, None], self._scales)[:, 0])

    def propose(self, left: float = math.inf, running: Sequence[Params] = ()) -> Plan | None:
        """The next trial, or None if no untried one can finish in what is `left`.

        Under no budget, or one of trials, a look would save nothing, so every trial is meant to finish.
        """
        if (model := self._model()) is None:
            return None
        last = len(model.curves.checks) - 1
        trusted = model.trust() >= _LEAST_TRUST
        looks = np.flatnonzero(trusted & (model.curves.checks <= _LONGEST_LOOK * model.curves.checks[-1]))
        depths = np.array([*looks[::2], last])
        near, pools, busy = self._neighbours(model, running), [], self.prior.rows(running)
        parents = near.parents
        for number in range(_ROUNDS):
            choices = np.vstack([parents, near.near(parents, _CANDIDATES, boldness=1 / (number + 1))])
            x = self.prior.columns(near.values, choices)
            costs = self._costs(x, model.curves.checks[depths])
            pools.append(_Pool(choices.T, x.T, *model.outlook(x, depths), costs))
            pool = _Pool(*(np.concatenate(parts, axis=-1) for parts in zip(*pools, strict=True)))
            verdict = self._judge(pool, left)
            scores = verdict.scores * (1 - likeness(pool.x.T, busy, self._scales)).prod(1)
            order = np.argsort(-scores, kind="stable")
            parents = pool.choices.T[order[:_PARENTS]]
        taken = self._done | {self._key(each) for each in running}
        taken |= self._tried if verdict.look_rate is not None or math.isinf(left) else set()
        for index in order[pool.costs[-1, order] <= left]:
            params = near.params(pool.choices[:, index])
            if self._key(params) not in taken and self.fits(params):
                return Plan(params, self._forecast(model, pool.x[:, index], verdict))
        return None

    def expected_ends(self, settings: Sequence[Params]) -> np.ndarray:
        """Where runs with other seeds would end, on the scale of `Curves`. A trial's own luck has no part in this.

        The rate at which training becomes unstable differs by seed, so a rate just below a bad one counts as worse.
        """
        model = self._model()
        assert model is not None
        x = self.prior.rows(settings)
        here, higher = (model.outlook(each, np.array([-1]))[0] for each in (x, x + self.prior.by_column("margin")))
        return (here + np.maximum(here, higher)) / 2

    def full_cost(self) -> float:
        """Of a run like the user's own, or 0 if none is known."""
        if not self.trials:
            return 0.0
        return float(self._costs(self._x[:1], np.array([self._length()]))[0, 0])

    def _length(self) -> int:
        """The points in a full curve. A loop that stops by itself runs for longer with some settings."""
        finished = [len(each.curve) for each in self.trials if each.finished]
        return max(1, round(np.mean(finished or [max(len(each.curve) for each in self.trials)])))

    @property
    def _x(self) -> np.ndarray:
        """The trials' columns. They are made when first needed, so that a call with one bracket never pays for them."""
        if new := self.trials[len(self._rows) :]:
            self._rows = np.vstack([self._rows, self.prior.rows([each.params for each in new])])
        return self._rows

    def _model(self) -> Surrogate | None:
        if not self.can_forecast:
            return None
        refit = len(self.trials) >= _REFIT_GROWTH * self._fitted_at
        earliest = min(_LONGEST_LOOK, _SHORTEST_LOOK / self.full_cost()) if self.timed else 0.0
        curves = Curves(self.trials, self._length(), earliest)
        model = Surrogate(self.prior, self.trials, self._x, curves, self._scales, refit=refit)
        if refit:
            self._scales, self._fitted_at = model.posterior.scales, len(self.trials)
        return model

    def _neighbours(self, model: Surrogate | None, running: Sequence[Params]) -> Neighbours:
        if model:
            numbers = np.unique(model.posterior.points.trial)
            best = numbers[model.outlook(self._x[numbers], np.array([-1]))[0].argsort()[:_PARENTS]]
            parents = [self.trials[number].params for number in best]
        else:
            leaders = heapq.nsmallest(_HURRIED_PARENTS, self.trials, key=lambda each: each.best)
            parents = [each.params for each in leaders]
        return Neighbours(self.space, parents or running or [self.space.own], self.rng)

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
        looks = takewhile(lambda each: not each.finished, reversed(self.trials))
        looking = sum(each.seconds if self.timed else len(each.curve) for each in looks)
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
        if not self.timed:
            return np.tile(checks[:, None].astype(float), len(x))
        timed = [number for number, each in enumerate(self.trials) if each.curve and each.seconds > 0]
        logs = np.log([(len(self.trials[n].curve), self.trials[n].seconds) for n in timed]).reshape(-1, 2)
        return _TIME_MARGIN * predict_seconds(self._x[timed], logs, self.prior.by_column("costs"), x, checks)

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
