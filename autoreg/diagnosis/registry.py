"""Every diagnosis, and how its rules are called.

A rule is a pure function that returns a `Hypothesis`, several, or None. Its parameters name the evidence that it needs,
as pytest's name their fixtures: any attribute of `evidence.Evidence` or of a subclass. Where a call cannot supply one
that has no default, the rule is skipped.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from autoreg.diagnosis import curve_rules, data_rules, fit_rules, label_rules, loop_rules, model_rules, search_rules
from autoreg.diagnosis.hypothesis import Hypothesis

Rule = Callable[..., Hypothesis | Iterable[Hypothesis | None] | None]
Checked = tuple[str, Hypothesis | None]
"""A code, with what one of its rules found, if anything."""


class Diagnosis(NamedTuple):
    code: str
    rules: Sequence[Rule]
    explains: Sequence[str] = ()
    """The codes that are only its symptoms, where it is a warning or an error."""


SETTINGS = ("unstable", "conflicting_regularizers", "over_regularized", "undertrained", "underfitting")
_MISSED = ("class_imbalance", "never_predicted")
_WEAK_FIT = ("unstable", "undertrained", "underfitting", "overconfident", "label_noise", *_MISSED)
_HELD_BACK = (*_WEAK_FIT, "over_regularized")
_POOR_FIT = (*SETTINGS, "dead_units", "no_signal", *_MISSED, "overconfident", "needs_more_data")
_GAP = ("overfitting", "overconfident", "needs_more_data")
_BROKEN = (*_POOR_FIT, "label_noise", "overfitting", "batchnorm_mismatch")

_LISTED = (
    Diagnosis("leakage", [data_rules.shared_rows, data_rules.leaking_column]),
    Diagnosis("stale_gradients", [loop_rules.stale_gradients], _BROKEN),
    Diagnosis("wrong_mode", [loop_rules.wrong_mode], ["unstable"]),
    Diagnosis("stuck_schedule", [loop_rules.stuck_schedule], ["undertrained", "underfitting"]),
    Diagnosis("output_loss_mismatch", [model_rules.loss_mismatch, model_rules.bounded_output], _BROKEN),
    Diagnosis("batch_dependence", [model_rules.batch_dependence], _BROKEN),
    Diagnosis("untrained_parameters", [model_rules.untrained_parameters], _BROKEN),
    Diagnosis("random_in_eval", [model_rules.random_in_eval], (*_POOR_FIT, "label_noise", "overfitting")),
    Diagnosis("left_in_train_mode", [model_rules.left_in_train_mode]),
    Diagnosis("unscaled_data", [data_rules.unscaled_inputs, data_rules.unscaled_target], _BROKEN),
    Diagnosis(
        "batchnorm_mismatch",
        [model_rules.supplied_statistics, model_rules.trained_statistics],
        (*_POOR_FIT, *_GAP, "label_noise"),
    ),
    Diagnosis("split_shift", [data_rules.split_shift], (*_GAP, "no_signal", "underfitting", "never_predicted")),
    Diagnosis("dead_units", [model_rules.dead_from_start, model_rules.died_in_training], _POOR_FIT),
    Diagnosis("no_signal", [fit_rules.no_signal], (*SETTINGS, *_GAP, "label_noise", "never_predicted")),
    Diagnosis("unstable", [fit_rules.unstable, fit_rules.no_predictions, curve_rules.unstable], _HELD_BACK),
    Diagnosis(
        "conflicting_regularizers", [model_rules.dropout_shifts_statistics, fit_rules.dropout_conflicts], _WEAK_FIT
    ),
    Diagnosis("over_regularized", [fit_rules.over_regularized, fit_rules.estimator_over_regularized], _HELD_BACK),
    Diagnosis("undertrained", [fit_rules.undertrained, curve_rules.undertrained], _HELD_BACK),
    Diagnosis(
        "underfitting",
        [fit_rules.too_small, fit_rules.linear_model, fit_rules.beaten_by_reference, curve_rules.underfitting],
        _HELD_BACK,
    ),
    Diagnosis("label_noise", [label_rules.label_noise], ["overconfident"]),
    Diagnosis(
        "overfitting", [fit_rules.overfitting, fit_rules.estimator_overfits, curve_rules.overfitting], ["overconfident"]
    ),
    Diagnosis("class_imbalance", [data_rules.class_imbalance], ["never_predicted"]),
    Diagnosis("never_predicted", [data_rules.never_predicted]),
    Diagnosis("overconfident", [model_rules.supplied_confidence, fit_rules.overconfident], ["overconfident"]),
    Diagnosis("needs_more_data", [fit_rules.needs_more_data]),
    Diagnosis("search_boundary", [search_rules.search_boundary]),
    Diagnosis("no_gain", [search_rules.no_gain]),
)
"""From causes to symptoms, which is the order of the findings."""
DIAGNOSES = {each.code: each for each in _LISTED}
OPPOSITES = [
    *({"overfitting", code} for code in ("underfitting", "over_regularized", "undertrained")),
    *({"needs_more_data", code} for code in ("underfitting", "over_regularized", "no_signal")),
    {"search_boundary", "no_signal"},
]
"""Codes whose advice conflicts. Only the one that ranks higher is kept."""


def all_rules() -> list[tuple[str, Rule]]:
    return [(code, rule) for code, each in DIAGNOSES.items() for rule in each.rules]


@cache
def needs(rule: Rule) -> dict[str, bool]:
    """The evidence that it asks for, and whether each piece is required."""
    return {name: each.default is each.empty for name, each in inspect.signature(rule).parameters.items()}


def apply_rules(evidence: Any, rules: list[tuple[str, Rule]] | None = None) -> Iterator[Checked]:
    offered = set(dir(evidence))
    for code, rule in all_rules() if rules is None else rules:
        arguments = {}
        for name, required in needs(rule).items():
            if name in offered and (value := getattr(evidence, name)) is not None:
                arguments[name] = value
            elif required:
                break
        else:
            found = rule(**arguments)
            hypotheses = list(found) if isinstance(found, Iterable) else [found]
            yield from ((code, each) for each in hypotheses or [None])
