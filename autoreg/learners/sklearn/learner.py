"""The scikit-learn learner: turns a configuration into an estimator, and a finished run into the user's own kind."""

import copy
import hashlib
import math
import time
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import joblib
import numpy as np
from sklearn.base import clone
from threadpoolctl import threadpool_limits

from autoreg.data.hashing import mix
from autoreg.data.inputs import Rows, take
from autoreg.data.problem import Problem
from autoreg.data.splits import Fold
from autoreg.data.targets import Target
from autoreg.learners.identity import describe_code
from autoreg.learners.protocol import OwnLoss, Parameter, Params, Run, mean_curve
from autoreg.learners.sklearn.anatomy import as_taken, innermost, kind_of, named, put_together, take_apart
from autoreg.learners.sklearn.fitted import FittedEstimator, as_outputs, respond, vote
from autoreg.learners.sklearn.growth import OPEN_RUNGS, growth_of
from autoreg.learners.sklearn.probe import Probe
from autoreg.learners.sklearn.session import FEWEST_ROWS, Member, Session, State
from autoreg.learners.sklearn.spaces import Facts, built_in_space, layer_sizes
from autoreg.learners.sklearn.timing import Pace
from autoreg.metrics import resolve_metric
from autoreg.options import Options
from autoreg.randomness import derive

_HEADS_KEPT = 4
_THREADED_FROM_ROWS = 30_000
"""From here, an ensemble of trees uses all cores well by itself, and would cost much to send between processes."""


def needs_codes(estimator: Any) -> bool:
    """XGBoost takes only the labels 0, 1, 2 and so on."""
    return kind_of(innermost(estimator)[1], ("XGBModel",)) is not None


def labels_for(estimator: Any, target: Target, y: np.ndarray) -> np.ndarray:
    """Encoded targets as the user's own labels, wherever the estimator takes those."""
    if target.kind != "classes" or target.classes is None:
        return y.astype(int) if target.kind == "multilabel" else y
    return np.unique(y, return_inverse=True)[1] if needs_codes(estimator) else target.classes[y]


class SklearnLearner:
    has_epochs = calibrates = may_train_on = False
    own_loss: OwnLoss | None = None

    def __init__(self, estimator: Any, probe: Probe, problem: Problem, options: Options) -> None:
        self.estimator, self.probe, self.seed, self.given = estimator, probe, options.seed, set(options.space)
        self.inputs, self.y, self.weight = as_taken(estimator, problem.inputs), problem.y, problem.weight
        self.target, self.rows, self.threads = problem.target, len(problem.split.train), 1
        self.loss = resolve_metric("log_loss" if self.target.is_classification else "mse", self.target)
        self.prefix, core = innermost(estimator)
        self.growth = growth_of(core) if core is take_apart(estimator)[1] else None
        spread = float(np.std(self.y[problem.split.train], axis=0).mean()) or 1.0
        self.built_in = built_in_space(core, Facts(self.rows, probe.n_features, probe.variance, spread))
        self.own = estimator.get_params()
        self.parameters: Mapping[str, Parameter] = {
            name: Parameter(value, (), searched=False) for name, value in self.own.items()
        } | {self.prefix + name: each for name, each in self.built_in.parameters.items()}
        if (layers := self.prefix + "hidden_layer_sizes") in self.given & self.own.keys():
            self.parameters = {**self.parameters, layers: Parameter(self.own[layers], (), searched=False)}
        self.left_out: Mapping[str, str] = {}
        if self.growth:
            self.max_epochs = OPEN_RUNGS if self.count_is_open(Run(params={}, fold=problem.split.folds[0])) else 3
        else:
            self.max_epochs = 1 + sum(self.rows >= times * FEWEST_ROWS for times in (3, 9))
        is_forest = bool(self.growth and not self.growth.overfits)
        is_threaded = self.growth is not None and not kind_of(core, ("BaseGradientBoosting",))
        self.in_workers = not (is_threaded and self.growth.seamless and self.rows >= _THREADED_FROM_ROWS)  # type: ignore[union-attr]
        # A full tree has about a node for each row, of 64 bytes and a value for each output.
        trees = self.growth.own_count(core) if self.growth and is_forest else 0
        self.state_bytes = trees * self.rows * (64 + 8 * self.target.n_outputs) // 2 + 200_000
        classes = self.target.classes if self.target.kind == "classes" else None
        self.relabels = (
            needs_codes(estimator) and classes is not None and not np.array_equal(classes, np.arange(len(classes)))
        )
        self.notes: Sequence[str] = [
            "XGBoost takes only the labels 0, 1, 2..., so result.model is a VotingClassifier that translates yours. "
            "The booster is result.model.estimators_[0]."
        ] * self.relabels
        self._heads: OrderedDict[str, tuple[Any, Any, float]] = OrderedDict()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_heads": OrderedDict()}

    def first_guesses(self, epochs: float) -> list[dict[str, Any]]:
        guesses = self.built_in.guesses(epochs / self.max_epochs)
        return [{self.prefix + name: value for name, value in guess.items()} for guess in guesses]

    def n_parameters(self, params: Params) -> None:
        return None

    def seconds_per_row(self) -> float:
        return self.probe.seconds_per_row

    def seconds_per_epoch(self) -> float:
        return self.probe.likely_seconds(self.rows) / self.max_epochs

    @contextmanager
    def scope(self, cores: int) -> Iterator[None]:
        before, self.threads = self.threads, cores
        try:
            with threadpool_limits(cores):
                yield
        finally:
            self.threads = before
            self._heads.clear()

    def open(self, run: Run) -> Session:
        return Session(self, run)

    def outputs(self, run: Run, rows: Rows) -> np.ndarray:
        return self.member_outputs(run.state.best, rows)

    def refit(self, runs: Sequence[Run], rows: Rows, *, seconds: float, repeat: int) -> tuple[Run, int] | None:
        run, state = runs[0], runs[0].state
        best, params = state.best, {**run.params, **self.settled(run)}
        more = len(rows) / best.rows
        seconds = 0.9 * seconds - state.head_seconds * more
        if not best.iterations:
            fitting = state.pace.seconds_for(len(rows)) <= seconds
        else:
            assert self.growth is not None
            name, last = self.prefix + self.growth.count, take_apart(self.configure(run))[1]
            affordable = state.pace.amount_in(seconds / more)
            wanted = least = self.growth.own_count(last)
            if self.count_is_open(run):
                rung = int(np.nanargmin(mean_curve(runs)))
                least = best.iterations if rung + 1 == run.best_epoch else self.growth.count_at(last, rung)
                wanted, least = round(least * more**0.5), math.ceil(0.7 * least)  # more rows bear more iterations
            fitting = affordable >= least
            params = params | {name: int(min(wanted, affordable))}
        # It has been judged to fit in the time, so it is given a pace at which it is not broken up.
        planned = State(pace=Pace(1, 0.0), sharpness=best.sharpness)
        return (
            (Run(params=params, fold=Fold(rows, rows[:0]), repeat=repeat, plain=True, state=planned), 1)
            if fitting
            else None
        )

    def export(self, runs: Sequence[Run]) -> FittedEstimator:
        first, models = runs[0].state.best, [self._as_users(run) for run in runs]
        classes = None if self.target.classes is None else self.target.classes[first.seen]
        model = vote(models, classes) if len(models) > 1 or self.relabels else models[0]
        return FittedEstimator(model, self.target, first.seen, first.sharpness)

    def settled(self, run: Run) -> dict[str, Any]:
        """Parameters whose values the search does not hold as the run's model has them."""
        settings = self._settings(run)
        settled = {name: value for name, value in settings.items() if value is not run.params.get(name, self)}
        if self.growth:
            turned_off = (self.prefix + name for name in self.growth.own_stopping)
            settled |= {name: settings[name] for name in turned_off if name in settings}
            name = self.prefix + self.growth.count
            if name not in self.given or run.cut:
                settled[name] = getattr(run.state.best.last, self.growth.count)
        if (layers := self.prefix + "hidden_layer_sizes") in self.own:
            settled[layers] = settings.get(layers, self.own[layers])
        return settled

    def describe(self, params: Params) -> dict[str, str]:
        changed = {
            name: value
            for name, value in self._translated(params).items()
            if name in self.own and repr(value) != repr(self.own[name]) and not np.array_equal(value, self.own[name])
        }
        return {name: f"set_params({name}={value!r})" for name, value in changed.items()}

    def recipe(self, run: Run) -> list[str]:
        best = run.state.best
        facts = {
            f"fitted on only {best.rows:,} rows, for lack of time": best.rows < len(run.fold.train),
            "its solver stopped before converging, so scale the inputs or raise max_iter": not best.converged
            and not (self.growth and self.prefix + self.growth.count in run.params)
            and not best.iterations,
            f"probabilities are its margins times {best.sharpness or 1:.3g}, as logits": best.sharpness is not None,
        }
        return [text for text, holds in facts.items() if holds]

    def identity(self) -> dict[str, str]:
        # Parts are named by their class here, since their parameters are listed too.
        settings = {
            name: type(value) if hasattr(value, "get_params") else value
            for name, value in self.own.items()
            if name.rpartition("__")[2] not in ("n_jobs", "verbose", "random_state", "steps")
        }
        return {"model": hashlib.sha256(describe_code([type(self.estimator), settings]).encode()).hexdigest()}

    def configure(self, run: Run) -> Any:
        """An unfitted estimator for the run, on as many threads as this process may use."""
        estimator = clone(self.estimator).set_params(**clone(self._settings(run), safe=False))
        changes = dict.fromkeys(threaded := named(estimator, "n_jobs"), 1)
        if threaded:  # nested ones would multiply
            changes[max(threaded, key=lambda name: name.startswith(self.prefix))] = self.threads
        if run.repeat:
            seeds = named(estimator, "random_state").keys() - run.params.keys()
            changes |= dict.fromkeys(seeds, derive(self.seed, run.repeat) % 2**31)
        return estimator.set_params(**changes)

    def count_is_open(self, run: Run) -> bool:
        """Whether the validation rows choose the run's number of iterations."""
        if not (self.growth and self.growth.overfits) or run.plain:
            return False
        return self.prefix + self.growth.count not in {*self.given, *run.params}

    def prepared(self, head: Any, rows: Rows) -> tuple[Any, Any, float]:
        """A pipeline's transformers fitted on `rows`, what they make of those rows, and the seconds that takes.

        Most trials differ in the last step alone, so they share the work.
        """
        if head is None:
            return None, take(self.inputs, rows), 0.0
        key = f"{describe_code(head.get_params())} {joblib.hash(rows)}"
        if key not in self._heads:
            start, head = time.monotonic(), clone(head)
            features = head.fit_transform(take(self.inputs, rows), self.labels(rows))
            self._heads[key] = head, features, time.monotonic() - start
            if len(self._heads) > _HEADS_KEPT:
                self._heads.popitem(last=False)
        self._heads.move_to_end(key)
        head, features, seconds = self._heads[key]
        return head, copy.deepcopy(features), seconds  # a last step may work in place

    def labels(self, rows: Rows) -> np.ndarray:
        return labels_for(self.estimator, self.target, self.y[rows])

    def classes_in(self, rows: Rows) -> list[int]:
        return np.unique(self.y[rows]).tolist() if self.target.kind == "classes" else []

    def share_of(self, rows: Rows, size: int) -> Rows:
        """So many of `rows`, in their order, with each class in proportion. Larger shares hold the smaller."""
        if size >= len(rows):
            return rows
        shuffled = np.argsort(mix(rows))
        if self.target.kind == "classes":
            labels, place = self.y[rows[shuffled]], np.empty(len(rows))
            for label in np.unique(labels):
                members = labels == label
                place[members] = np.maximum(np.arange(members.sum()) - 4, 0) / members.sum()  # five of each come first
            shuffled = shuffled[np.argsort(place, kind="stable")]
        return rows[np.sort(shuffled[:size])]

    def member_outputs(self, member: Member, rows: Rows) -> np.ndarray:
        x = take(self.inputs, rows)
        with warnings.catch_warnings(action="ignore"):
            said = respond(member.last, member.head.transform(x) if member.head else x, self.target)
        return as_outputs(said, self.target, member.seen, member.sharpness)

    def _translated(self, params: Params) -> dict[str, Any]:
        """A study holds plain values, so the built-in space gives a network's layers by the width of the first."""
        name = self.prefix + "hidden_layer_sizes"
        if name in self.given or not isinstance(params.get(name), int) or name not in self.own:
            return dict(params)
        return {**params, name: layer_sizes(self.own[name], params[name])}

    def _settings(self, run: Run) -> dict[str, Any]:
        settings = self._translated(run.params)
        if self.growth and self.count_is_open(run):
            for name, off in self.growth.own_stopping.items():
                own = self.own[self.prefix + name]
                if (
                    own != off
                    and not (own == "auto" and len(self.y) <= 10_000)
                    and self.prefix + name not in self.given
                ):
                    settings[self.prefix + name] = off
        return settings

    def _as_users(self, run: Run) -> Any:
        best = run.state.best
        model = copy.deepcopy(put_together(self.estimator, best.head, best.last))
        own = {**self.own, **run.params}
        return model.set_params(**{name: own[name] for name in named(model, "n_jobs") if name in own})
