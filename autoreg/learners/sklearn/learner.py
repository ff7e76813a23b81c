"""The scikit-learn learner: turns a configuration into an estimator, and a finished run into the user's own kind."""

import copy
import math
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution
from sklearn import config_context, get_config
from sklearn.base import clone
from threadpoolctl import threadpool_limits

from autoreg.core.metrics import resolve_metric
from autoreg.core.options import OFF, Options
from autoreg.core.randomness import derive
from autoreg.data.folds import Fold
from autoreg.data.inputs import Rows
from autoreg.data.problem import Problem
from autoreg.learners.identity import digest_of
from autoreg.learners.parameters import Parameter, Params
from autoreg.learners.protocol import Description, Extensions, Traits
from autoreg.learners.runs import Run, RunSpec, mean_curve
from autoreg.learners.sklearn.boosters import as_stopped, patience_of, without_stopping
from autoreg.learners.sklearn.catboost import is_catboost, settings_of
from autoreg.learners.sklearn.examples import Examples
from autoreg.learners.sklearn.fitted import FittedEstimator, as_outputs, respond, smoothed, vote
from autoreg.learners.sklearn.growth import OPEN_RUNGS, STEPWISE, growth_of
from autoreg.learners.sklearn.inspector import SklearnInspector
from autoreg.learners.sklearn.recipe import write_recipe
from autoreg.learners.sklearn.session import FEWEST_ROWS, Member, Session, State
from autoreg.learners.sklearn.size import size_for
from autoreg.learners.sklearn.spaces import BuiltInSpace, Facts, built_in_space, layer_sizes
from autoreg.learners.sklearn.structure import THREADS, innermost, named, put_together, take_apart
from autoreg.learners.sklearn.timing import Pace
from autoreg.learners.sklearn.trial_fit import TrialFit

_RELABELLED = (
    "XGBoost takes only the labels 0, 1, 2..., so result.model is a VotingClassifier that translates yours. "
    "The booster is result.model.estimators_[0]."
)
_AUTO_STOPPING_ROWS = 10_000
"""On more, HistGradientBoosting's early_stopping="auto" holds out rows of its own."""
_THREADED_FROM_ROWS = 30_000
"""From here, an ensemble of trees uses all cores well by itself, and would cost much to send between processes."""


@dataclass(frozen=True)
class SklearnTunables:
    parameters: Mapping[str, Parameter]
    left_out: Mapping[str, str]
    built_in: BuiltInSpace
    prefix: str
    stages: int

    def first_guesses(self, epochs: float) -> list[dict[str, Any]]:
        guesses = self.built_in.guesses(epochs / self.stages)
        return [{self.prefix + name: value for name, value in guess.items()} for guess in guesses]

    def n_parameters(self, params: Params) -> None:
        return None


class SklearnLearner:
    def __init__(self, estimator: Any, examples: Examples, trial_fit: TrialFit, train: Rows, options: Options) -> None:
        self.estimator, self.examples, self.trial_fit = estimator, examples, trial_fit
        self.seed, self.given, self.rows, self.threads = options.seed, set(options.space), len(train), 1
        self.config = get_config()  # it belongs to the calling thread, so a worker would not have it
        self.target = target = examples.target
        self.loss = resolve_metric("log_loss" if target.is_classification else "mse", target)
        self.prefix, core = innermost(estimator)
        swapped = any(self.prefix.startswith(f"{name}__") for name in self.given)
        steady = not swapped and not any(self.prefix + name in self.given for name in STEPWISE)
        self.growth = growth = growth_of(core) if steady and core is take_apart(estimator)[1] else None
        if growth:
            core.set_params(**{growth.count: growth.own_count(core)})
        self.own, self.stopping_off = settings_of(estimator), without_stopping(core)

        is_transformed = "regressor" in self.prefix.split("__")  # the estimator then sees a target of about unit size
        spread = 1.0 if is_transformed else float(np.std(examples.y[train], axis=0).mean()) or 1.0
        facts = Facts(self.rows, trial_fit.n_features, trial_fit.variance, spread)
        fixed = {
            name.removeprefix(self.prefix): value
            for name, value in options.space.items()
            if value is not OFF and not isinstance(value, BaseDistribution)
        }
        self.built_in = BuiltInSpace({}, [], {}) if swapped else built_in_space(core, facts, fixed)
        parameters = {name: Parameter(value, (), searched=False) for name, value in self.own.items()}
        parameters |= self._unless_given(self.built_in.parameters)
        if growth and not growth.overfits:  # more trees never hurt a forest, so only `prefer` searches their number
            trees = growth.own_count(core)
            parameters |= self._unless_given({growth.count: Parameter(trees, (trees,), searched=False)})
        left_out = self._unless_given(self.built_in.left_out)

        stages, state_bytes = 1 + sum(self.rows >= times * FEWEST_ROWS for times in (3, 9)), 200_000
        if growth:
            stages = OPEN_RUNGS if growth.overfits and self.prefix + growth.count not in self.given else 3
        if growth and not growth.overfits:  # a forest's tree has about a node for every two rows
            state_bytes += growth.own_count(core) * self.rows * (32 + 4 * target.n_outputs)
        in_workers = not (growth and growth.threaded and self.rows >= _THREADED_FROM_ROWS)
        is_coded = target.kind != "classes" or np.array_equal(np.asarray(target.classes), np.arange(target.n_outputs))
        self.relabels = examples.as_codes and not is_coded
        self.tunables = SklearnTunables(parameters, left_out, self.built_in, self.prefix, stages)
        self.extensions = Extensions(
            inspector=self._inspector,
            recipe=self._recipe,
            size=size_for(estimator, swapped=swapped),
            state_basis=self._versions,
        )
        self.traits = Traits(
            max_epochs=stages,
            seconds_per_epoch=trial_fit.likely_seconds(self.rows) / stages,
            seconds_per_row=trial_fit.seconds_per_row(self.rows),
            state_bytes=state_bytes,
            has_epochs=False,
            in_workers=in_workers,
            notes=[_RELABELLED] if self.relabels else [],
        )

    @contextmanager
    def scope(self, cores: int) -> Iterator[None]:
        before, self.threads = self.threads, cores
        try:
            with threadpool_limits(cores), config_context(**self.config):
                yield
        finally:
            self.threads = before
            self.examples.forget()

    def open(self, run: Run) -> Session:
        return Session(self, run)

    def outputs(self, run: Run, rows: Rows) -> np.ndarray:
        return self.member_outputs(run.state.best, rows)

    def refit(self, runs: Sequence[Run], rows: Rows, *, seconds: float, repeat: int) -> tuple[Run, int] | None:
        run, state = runs[0], runs[0].state
        best, params = state.best, {**run.spec.params, **self._settled(run)}
        more = len(rows) / best.rows
        if self.growth and best.iterations:
            count, last = self.prefix + self.growth.count, take_apart(self.configure(run))[1]
            wanted, affordable = self.growth.own_count(last), state.pace.amount_in(seconds / more - state.head_seconds)
            wanted = params[count] if patience_of(best.last) else wanted
            least = wanted if run.spec.plain or count in self.given else math.ceil(0.7 * best.iterations)
            if self.count_is_open(run):
                rung = int(np.nanargmin(mean_curve(runs)))
                chosen = best.iterations if rung + 1 == run.best_epoch else self.growth.count_at(last, rung)
                wanted = round(chosen * more**0.5)  # more rows bear more iterations
            if affordable < min(least, wanted):
                return None
            params[count] = int(min(wanted, affordable))
        elif state.pace.seconds_for(len(rows)) > seconds:
            return None
        # It is expected to end in time, so it gets a pace at which the session makes one fit of it.
        planned = State(pace=Pace(1, 0.0), inverse_temperature=best.inverse_temperature, smoothing=best.smoothing)
        return Run(RunSpec(params=params, fold=Fold(rows, rows[:0]), repeat=repeat, plain=True), planned), 1

    def export(self, runs: Sequence[Run]) -> FittedEstimator:
        first, models = runs[0].state.best, [self._as_users(run) for run in runs]
        classes = None if self.target.classes is None else self.target.classes[first.seen]
        model = vote(models, classes) if len(models) > 1 or self.relabels else models[0]
        return FittedEstimator(
            model, self.target, first.seen, first.inverse_temperature, first.smoothing, self.trial_fit.draws
        )

    def _settled(self, run: Run) -> dict[str, Any]:
        """Parameters whose values training settled, such as a number of iterations, as the run's model has them."""
        names = ["hidden_layer_sizes"] if "hidden_layer_sizes" in self.built_in.parameters else []
        core = innermost(run.state.best.last)[1]
        if self.growth:
            stopping = [*self.growth.own_stopping, *self.stopping_off]
            names += [self.growth.count, *(n for n in stopping if getattr(core, n) != self.own[self.prefix + n])]
        settings = {name: getattr(core, name) for name in names} | as_stopped(core)
        return {self.prefix + name: value for name, value in settings.items()}

    def describe(self, run: Run) -> Description:
        changes = {name: f"set_params({name}={value!r})" for name, value in self._changed(run).items()}
        return Description(changes, self._techniques(run), self._settled(run))

    def _recipe(self, runs: Sequence[Run]) -> str:
        changes = [self._changed(run) for run in runs]
        return write_recipe(changes, self._techniques(runs[0]), classifies=self.target.is_classification)

    def _changed(self, run: Run) -> dict[str, Any]:
        return {
            name: value
            for name, value in self._translated({**run.spec.params, **self._settled(run)}).items()
            if name in self.own
            and repr(value) != repr(self.own[name])
            and not np.array_equal([value], [self.own[name]])
        }

    def _techniques(self, run: Run) -> list[str]:
        best, factor = run.state.best, run.state.best.inverse_temperature
        counted = self.growth and self.prefix + self.growth.count in run.spec.params
        facts = {
            f"fitted on only {best.rows:,} rows, for lack of time": best.rows < len(run.spec.fold.train),
            "its solver did not converge, so scale the inputs or raise max_iter": not (best.converged or counted),
            f"its probabilities come from its margins times {factor or 1:.3g}": factor is not None,
            f"predict_proba spreads {best.smoothing:.2%} of the probability over all classes": best.smoothing > 0,
        }
        return [text for text, holds in facts.items() if holds]

    def _inspector(self, problem: Problem, options: Options) -> SklearnInspector:
        return SklearnInspector(self, options)

    def _versions(self) -> str:
        """A fitted estimator is whole only in the version of the library that made it."""
        libraries = "sklearn", type(innermost(self.estimator)[1]).__module__.partition(".")[0]
        return repr([getattr(sys.modules.get(name), "__version__", None) for name in libraries])

    def identity(self) -> dict[str, str]:
        # Parts are named by their class here, since their parameters are listed too.
        settings = {
            name: type(value) if hasattr(value, "get_params") else value
            for name, value in self.own.items()
            if name.rpartition("__")[2] not in ("n_jobs", "verbose", "random_state", "steps")
        }
        return {"model": digest_of([type(self.estimator), settings])}

    def configure(self, run: Run) -> Any:
        """An unfitted estimator for the run, on as many threads as this process may use."""
        estimator = clone(self.estimator).set_params(**clone(self._settings(run), safe=False))
        changes = dict.fromkeys(threaded := named(estimator, *THREADS), 1)
        if threaded:  # nested ones would multiply
            owner = max(threaded, key=lambda name: name.startswith(self.prefix)).rpartition("__")[0]
            changes |= {name: self.threads for name in threaded if name.rpartition("__")[0] == owner}
        if run.spec.repeat:
            seeds = named(estimator, "random_state").keys() - run.spec.params.keys()
            changes |= dict.fromkeys(seeds, derive(self.seed, run.spec.repeat) % 2**31)
        return estimator.set_params(**changes)

    def count_is_open(self, run: Run) -> bool:
        """Whether the validation rows choose the run's number of iterations."""
        if not (self.growth and self.growth.overfits) or run.spec.plain:
            return False
        return self.prefix + self.growth.count not in {*self.given, *run.spec.params}

    def member_outputs(self, member: Member, rows: Rows) -> np.ndarray:
        with warnings.catch_warnings(action="ignore"):
            said = respond(member.last, self.examples.features(member.head, rows), self.target)
        return smoothed(as_outputs(said, self.target, member.seen, member.inverse_temperature), member.smoothing)

    def _unless_given(self, of_core: Mapping[str, Any]) -> dict[str, Any]:
        return {self.prefix + name: each for name, each in of_core.items() if self.prefix + name not in self.given}

    def _translated(self, params: Params) -> dict[str, Any]:
        """A study holds plain values, so the built-in space gives a network's layers by the width of the first."""
        name = self.prefix + "hidden_layer_sizes"
        if name in self.given or not isinstance(params.get(name), int) or name not in self.own:
            return dict(params)
        return {**params, name: layer_sizes(self.own[name], params[name])}

    def _settings(self, run: Run) -> dict[str, Any]:
        settings = self._translated(run.spec.params)
        if is_catboost(innermost(self.estimator)[1]):  # it takes no None
            return {
                name: value for name, value in settings.items() if value is not None or not name.startswith(self.prefix)
            }
        if self.growth and self.count_is_open(run):
            for name, off in self.growth.own_stopping.items():
                own = self.own[self.prefix + name]
                stops = len(self.examples.y) > _AUTO_STOPPING_ROWS if own == "auto" else own != off
                if stops and self.prefix + name not in self.given:
                    settings[self.prefix + name] = off
        for name, off in self.stopping_off.items():
            if not len(run.spec.fold.val) or (self.count_is_open(run) and self.prefix + name not in self.given):
                settings[self.prefix + name] = off
        return settings

    def _as_users(self, run: Run) -> Any:
        best = run.state.best
        model = copy.deepcopy(put_together(self.estimator, best.head, best.last))
        own = {**self.own, **run.spec.params}
        core = innermost(model)[1]
        if is_catboost(core):  # which takes no settings once it is fitted
            return model
        core.set_params(**as_stopped(core))
        return model.set_params(**{name: own[name] for name in named(model, *THREADS) if name in own})
