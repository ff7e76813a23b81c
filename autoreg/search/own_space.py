"""What the options of a call mean for the user's own training code: its metric, its space, and what cannot apply."""

import re
from dataclasses import dataclass, replace

from optuna.distributions import json_to_distribution
from optuna.samplers import BaseSampler

from autoreg.core.errors import InputError
from autoreg.core.options import Options
from autoreg.learners.own.runner import Outcome
from autoreg.learners.own.settings import Discovery
from autoreg.learners.parameters import Parameter, Params
from autoreg.search.samplers import plan_space
from autoreg.search.space import Space

_APPLICABLE = {"timeout", "n_trials", "trainings", "metric", "direction", "goal", "trainer", "space", "max_parameters"}
_APPLICABLE |= {"sampler", "pruner", "storage", "study_name", "n_jobs", "device", "seed", "progress"}
_APPLICABLE |= {"prefer", "within"}
_LOWER_IS_BETTER = r"loss|error|perplexity|(?<![a-z])(err|ppl|nll|r?mse|mae|mape|wer|cer|fid)(?![a-z])"
_HIGHER_IS_BETTER = r"accuracy|precision|recall|reward|(?<![a-z])(acc|auc|auroc|f1|r2|m?iou|dice|bleu|mcc)(?![a-z])"


@dataclass(frozen=True)
class LoggedMetric:
    name: str
    sign: int
    """Multiplies a value into something to minimise."""

    @classmethod
    def of(cls, options: Options) -> "LoggedMetric":
        name = "val_loss" if options.metric is None else options.metric
        if not isinstance(name, str):
            raise InputError(f"metric must be a name that your code logs, such as 'val_acc'. Got {name!r:.60}.")
        if name.startswith("test_"):
            raise InputError(
                f"{name} cannot be the metric: a test score that chose the winner would no longer be one. Name a "
                "validation score. Names that start with test_ are reported beside it."
            )
        if options.direction:
            return cls(name, 1 if options.direction == "minimize" else -1)
        lower, higher = (bool(re.search(each, name.lower())) for each in (_LOWER_IS_BETTER, _HIGHER_IS_BETTER))
        if lower == higher or re.search(r"(?<![a-z])neg", name.lower()):
            raise InputError(f'Say which way {name} is better, with direction="minimize" or direction="maximize".')
        return cls(name, 1 if lower else -1)

    def objectives(self, outcome: Outcome) -> list[float]:
        return [self.sign * value for value in outcome.curve(self.name)]


def check_options(options: Options) -> None:
    """Refuse what autoreg can do only where it runs the training itself."""
    usual = Options(refit=options.refit)  # with either value, nothing is refitted
    for name, value in vars(options).items():
        if name not in _APPLICABLE and value != getattr(usual, name):
            raise InputError(
                f"{name}= does not apply to your own training code, which decides that for itself. Leave it out, or "
                "let autoreg do the training with tune(model, data)."
            )


def plan_own_space(discovery: Discovery, options: Options) -> tuple[Space, BaseSampler | None]:
    """What `prepare` can change and what the code suggests, as the user's `space` overrides them."""
    if not discovery.own:
        raise InputError(
            "There is nothing to tune. Call autoreg.prepare(model) before you make the optimiser, or autoreg.suggest "
            "for a setting of your own." + "".join(f" {name}: {why}." for name, why in discovery.left_out.items())
        )
    suggested = {name: Parameter(own, (own,)) for name, (own, _) in discovery.suggested.items()}
    ranges = {name: json_to_distribution(text) for name, (_, text) in discovery.suggested.items()}
    space, sampler = plan_space(
        discovery.parameters | suggested, discovery.left_out, replace(options, space=ranges | dict(options.space))
    )
    smallest = {name: axis.value(0) for name, axis in space.axes.items() if name in ("width", "depth")}
    if not any(fits(discovery, options, space.fixed | each) for each in ({}, smallest)):
        raise InputError(
            f"max_parameters is {options.max_parameters:,}, but the model has {discovery.n_parameters(space.fixed):,} "
            "parameters and the space holds none that small. Raise it, or build a smaller model."
        )
    return space, sampler


def fits(discovery: Discovery, options: Options, params: Params) -> bool:
    return options.max_parameters is None or (discovery.n_parameters(dict(params)) or 0) <= options.max_parameters


def admits_baseline(discovery: Discovery, options: Options, space: Space) -> bool:
    """Whether the user's own settings may win. They may lie outside a range in `suggest`, but not one in `space`."""
    named = options.space.keys() & space.own_params.keys()
    return fits(discovery, options, {}) and all(space.holds(name, space.own[name]) for name in named)
