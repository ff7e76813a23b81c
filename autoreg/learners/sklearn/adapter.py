"""Meet the user's estimator: copy it, find out what form of table it takes, and check that it fits the data."""

from contextlib import AbstractContextManager
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from sklearn.base import clone, is_classifier
from sklearn.utils import get_tags
from threadpoolctl import threadpool_limits

from autoreg.core.errors import InputError
from autoreg.core.options import OFF, Options, Training
from autoreg.data.inputs import Rows, check_finite, take
from autoreg.data.problem import Problem
from autoreg.data.tables.level_means import Supervision
from autoreg.data.targets import Hint
from autoreg.learners.protocol import Learner
from autoreg.learners.sklearn.boosters import aliases_of, patience_of
from autoreg.learners.sklearn.catboost import clonable, settings_of
from autoreg.learners.sklearn.examples import Examples
from autoreg.learners.sklearn.fitted import gives_margins
from autoreg.learners.sklearn.learner import SklearnLearner
from autoreg.learners.sklearn.spaces import is_made_of_trees
from autoreg.learners.sklearn.structure import innermost, kind_of, named, reads_text, take_apart
from autoreg.learners.sklearn.trial_fit import PROBE_ROWS, TrialFit, odd_rows, probe_rows, rows_of_few_classes, try_fit

_TIMING_SHARE = 0.05
"""Of the timeout, for a larger probe that foresees the cost of a fit better."""


class SklearnAdapter:
    own_step = False
    ignore_index = -100

    def __init__(self, model: Any, options: Options) -> None:
        if isinstance(model, type):
            raise InputError(f"model is the class {model.__name__}. Pass an instance: {model.__name__}().")
        self.name = type(innermost(model)[1]).__name__
        kind = get_tags(model).estimator_type if hasattr(model, "__sklearn_tags__") else None
        if kind not in ("classifier", "regressor"):
            raise InputError(
                f"{self.name} is neither a classifier nor a regressor. Pass one, or a Pipeline that ends in one. "
                "Your own class must inherit from ClassifierMixin or RegressorMixin, and then from BaseEstimator."
            )
        _refuse_torch_options(options, self.name)
        self.options, self.estimator = options, clone(clonable(model))
        unseeded = [name for name, value in named(self.estimator, "random_state").items() if value is None]
        self.estimator.set_params(**dict.fromkeys(unseeded, options.seed % 2**32))
        core = innermost(self.estimator)[1]
        if kind_of(core, ("LGBMModel",)) and not {"verbose", "verbosity"} & core.get_params().keys():
            core.set_params(verbose=-1)  # it would print several lines for every fit
        _check_space(self.estimator, options)

    def scope(self, cores: int) -> AbstractContextManager[Any]:
        return threadpool_limits(cores)

    def fit_preprocessor(self, frame: Any, rows: Rows, supervision: Supervision) -> Any:
        from autoreg.data.tables.encoding import encode, fit_encoder

        is_plain = all(dtype.kind in "biuf" for dtype in frame.dtypes) and not len(odd_rows(frame))
        sample = frame.iloc[probe_rows(frame, rows)]
        if is_plain or reads_text(self.estimator) or self._takes(sample):
            return None
        encoder = fit_encoder(frame, rows, supervision, scale=not is_made_of_trees(innermost(self.estimator)[1]))
        has_parts = any("__" in name for name in self.estimator.get_params())
        # Where encoding does not help a pipeline, the fault lies elsewhere: its error on the table itself tells more.
        return encoder if not has_parts or self._takes(encode(encoder, sample)) else None

    def inspect(self, inputs: Any, labels: np.ndarray, rows: Rows, *, encoded: bool) -> tuple[Any, np.ndarray, Hint]:
        if not hasattr(inputs, "shape"):
            raise InputError(
                f"{self.name} learns from one array or table in memory, not from a Dataset or several inputs. "
                "Pass (x, y), a DataFrame or the path of a table."
            )
        return inputs, labels, Hint("classification" if is_classifier(self.estimator) else "regression")

    def learner(self, problem: Problem) -> Learner:
        target, last = problem.target, take_apart(self.estimator)[1]
        if self.options.ensemble > 1 and (target.shape or gives_margins(last, target)):
            raise InputError(
                "scikit-learn's voting estimators cannot blend several outputs. Leave ensemble out."
                if target.shape
                else f"A blend averages probabilities, and this {self.name} has no predict_proba. "
                "Wrap it in CalibratedClassifierCV, or leave ensemble out."
            )
        examples = Examples(self.estimator, problem)
        trial_fit = self._probe(examples, problem.split.train)
        return SklearnLearner(self.estimator, examples, trial_fit, problem.split.train, self.options)

    def _takes(self, sample: Any) -> bool:
        """Whether the estimator can be fitted on these rows. Their labels are not known yet, so any will do."""
        estimator = clone(self.estimator).set_params(**dict.fromkeys(named(self.estimator, "class_weight")))
        labels: np.ndarray = np.arange(len(sample)) % 2 if is_classifier(estimator) else np.linspace(1, 2, len(sample))
        if not get_tags(take_apart(estimator)[1]).target_tags.single_output:
            labels = np.column_stack([labels, labels[::-1]])
        try:
            try_fit(estimator, sample, labels)
        except Exception:
            return False
        return True

    def _probe(self, examples: Examples, train: Rows) -> TrialFit:
        inputs, target, timeout = examples.inputs, examples.target, self.options.timeout
        classes = examples.y if target.kind == "classes" else None

        def on(size: int, among: Rows) -> TrialFit:
            rows = probe_rows(inputs, among, classes, size)
            x, y, weight = take(inputs, rows), examples.labels(rows), examples.weights(rows)
            trial_fit = try_fit(self.estimator, x, y, weight, timed=timeout is not None)
            return trial_fit if among is train else trial_fit.for_more_classes(target.n_outputs / len(np.unique(y)))

        more = min(len(train), 10 * PROBE_ROWS)
        few = train if classes is None else rows_of_few_classes(inputs, train, classes)
        # A step such as PCA(500) or a vectoriser's min_df may need more rows, or classes, than the first try has.
        first = min(PROBE_ROWS, more)
        for size, among in [(first, few), (more, train)][: 1 + (more > first)]:
            try:
                trial_fit = on(size, among)
            except Exception as error:
                failure = error
                continue
            if timeout and len(among) > more > size and trial_fit.seconds_to_repeat(more) < _TIMING_SHARE * timeout:
                # The first try sets the space, which must not depend on the clock.
                return replace(on(more, among), n_features=trial_fit.n_features, variance=trial_fit.variance)
            return trial_fit
        cause = f"{type(failure).__name__}: {failure}".strip().rstrip(".")
        if "NaN" in cause or "inf" in cause:
            check_finite(inputs, allow_nan="NaN" not in cause)
        if examples.weight is not None and "sample_weight" in cause:
            remedy = "Leave weight out, or choose an estimator whose fit takes sample_weight."
        elif any(map(patience_of, self.estimator.get_params().values())) and "early stopping" in cause:
            remedy = "A wrapper cannot give a booster rows to stop by. Set its number of trees, without early stopping."
        elif target.shape:
            remedy = "If it takes one output only, wrap it in MultiOutputRegressor or MultiOutputClassifier."
        else:
            remedy = "Check that model.fit(x, y) works on this data."
        raise InputError(f"{self.name} could not be fitted on a sample of the rows. {cause}. {remedy}") from failure


def _refuse_torch_options(options: Options, name: str) -> None:
    remedies = {
        "training": (options.training != Training(), "Set the estimator's own parameters, or name them in space."),
        "weights": (options.weights == "keep", "Every trial fits a fresh copy, so leave it out."),
        "max_parameters": (options.max_parameters is not None, "Limit the estimator's size through space."),
        "device": (str(options.device or "cpu") != "cpu", "Leave it out, and set the estimator's own if it has one."),
    }
    for option, (is_given, remedy) in remedies.items():
        if is_given:
            raise InputError(f"{option}= is for PyTorch models, and cannot apply to {name}. {remedy}")


def _check_space(estimator: Any, options: Options) -> None:
    """Refuse values that the estimator would refuse only once a trial fits it."""
    own = settings_of(estimator)
    for name, given in options.space.items():
        if name not in own or given is OFF:
            continue
        path, _, parameter = name.rpartition("__")
        owner = own[path] if path else estimator
        if alias := aliases_of(owner).get(parameter):
            raise InputError(f"space names {name!r}, but your model's {alias} overrides it. Name {alias} instead.")
        checks_itself = hasattr(owner, "_parameter_constraints") and not kind_of(owner, ("XGBModel", "LGBMModel"))
        takes_number = isinstance(own[name], Real) or (own[name] is None and not checks_itself)
        remedy = " To search several values, pass an Optuna distribution, such as CategoricalDistribution([...])."
        is_list = isinstance(given, list | range)
        if is_list and takes_number and all(isinstance(each, Real) for each in given):
            raise InputError(f"space gives {name}={given!r}, but it takes one number.{remedy}")
        if isinstance(given, CategoricalDistribution):
            values = given.choices
        else:
            values = (given.low, given.high) if isinstance(given, FloatDistribution | IntDistribution) else (given,)
        for value in values if checks_itself else ():
            try:
                clone(owner).set_params(**{parameter: value})._validate_params()
            except ValueError as error:
                raise InputError(f"space gives {name}={value!r}. {error}{remedy * is_list}") from error
