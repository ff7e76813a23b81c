"""What a comparison tries: each regulariser, or a treatment of the user's own, at a few strengths."""

import itertools
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from autoreg.core.errors import InputError, did_you_mean
from autoreg.data.streams import Stream
from autoreg.experiments.arms import Arm
from autoreg.experiments.inputs import learner_on, reconstructions, transformed, why_no_autoencoder
from autoreg.learners.protocol import Learner
from autoreg.report.document import show
from autoreg.search.full_runs import fixed_settings
from autoreg.training.context import Context

NONE = "none"
REGULARIZERS = ("weight_decay", "l1", "dropout", "batch_norm", "input_noise", "augmentation", "autoencoder")
_STRENGTHS = 3
_RATES = (0.1, 0.3, 0.5)


class _LeftOut(Exception):
    """Why a regulariser cannot act here."""


class Treatments:
    """`arms` holds, for each treatment by name, one arm for each strength."""

    def __init__(self, context: Context, model: Any, names: Sequence[str] | None, own: Mapping[str, Any]) -> None:
        self.context, self.model, learner = context, model, context.learner
        self.learners: list[Learner] = [learner]
        """One for each version of the inputs."""
        self.left_out: dict[str, str] = {}
        parameters, fixed = learner.tunables.parameters, context.options.space
        self.free = {name: each for name, each in parameters.items() if name not in fixed}
        if learner.traits.has_epochs:
            known, arms_of = list(REGULARIZERS), self._built_in
            off = [name for name in self.free if name in ("weight_decay", "l1") or name.startswith("dropout_")]
        else:  # an estimator's regularisers are its own parameters
            known, arms_of, off = [name for name, each in self.free.items() if each.searched], self._strengths, []
        self.base = dict.fromkeys(off, 0.0) | fixed_settings(context)
        names = _checked(known if names is None else names, known, own)
        # The user's own come first, so that a mistake in one is reported before anything is pretrained.
        self.arms = {NONE: [Arm(NONE, self.base)]} | {name: self._own(name, given) for name, given in own.items()}
        for name in names:
            try:
                self.arms[name] = arms_of(name)
            except _LeftOut as reason:
                self.left_out[name] = str(reason)
        if len(self.arms) == 1:
            reasons = "".join(f" {name}: {reason}." for name, reason in self.left_out.items())
            raise InputError(f"There is nothing to compare.{reasons} Name other regularizers, or pass treatments.")

    def changes(self, arm: Arm) -> dict[str, Any]:
        return {name: value for name, value in arm.settings.items() if (name, value) not in self.base.items()}

    def combined(self, one: Arm, other: Arm) -> Arm | None:
        """Both at once. None if they set the same parameter, or both replace the inputs."""
        if (one.inputs and other.inputs) or self.changes(one).keys() & self.changes(other).keys():
            return None
        settings, seconds = one.settings | self.changes(other), one.preparing_seconds + other.preparing_seconds
        return Arm(f"{one.label}; {other.label}", settings, one.inputs or other.inputs, seconds)

    def _arm(self, changes: Mapping[str, Any]) -> Arm:
        return Arm(", ".join(f"{name}={show(value)}" for name, value in changes.items()), self.base | dict(changes))

    def _on_inputs(self, label: str, inputs: Any, seconds: float) -> Arm:
        self.learners.append(learner_on(self.context, self.model, inputs))
        return Arm(label, self.base, len(self.learners) - 1, seconds)

    def _own(self, name: str, given: Any) -> list[Arm]:
        try:
            if isinstance(given, Mapping) and given:
                strengths = [values if isinstance(values, list) else [values] for values in given.values()]
                if not all(strengths):
                    raise InputError("A list of strengths is empty. Give at least one value.")
                choices = (dict(zip(given, values, strict=True)) for values in itertools.product(*strengths))
                return [self._arm(fixed_settings(self.context, choice)) for choice in choices]
            if not callable(given) and not hasattr(given, "fit"):
                raise InputError(
                    f"It is {given!r:.60}. Pass a dict of parameters, a function of the inputs or a transformer."
                )
            if isinstance(self.context.problem.inputs, Stream):
                raise InputError("Only arrays and tables can be transformed. Pass the data as (x, y).")
            start = time.monotonic()
            inputs = transformed(self.context, given)
            return [self._on_inputs("transformed inputs", inputs, time.monotonic() - start)]
        except InputError as error:
            raise InputError(f"The treatment {name!r} cannot be used. {error}") from error

    def _built_in(self, name: str) -> list[Arm]:
        learner = self.context.learner
        if name == "dropout":
            kinds = [kind for kind in self.free if kind.startswith("dropout_") and kind != "dropout_input"]
            if not kinds:
                raise _LeftOut("there is no hidden layer whose dropout is free to set")
            # Dropping whole channels or a residual branch bites harder, so each kind goes up to its own highest rate.
            tops = {kind: max(self.free[kind].values) / _RATES[-1] for kind in kinds}
            return [self._arm({kind: round(rate * top, 2) for kind, top in tops.items()}) for rate in _RATES]
        if name == "autoencoder":
            if reason := why_no_autoencoder(self.context):
                raise _LeftOut(reason)
            if not (rebuilt := reconstructions(self.context)):
                raise _LeftOut("its pretraining gave no model in the time")
            return [self._on_inputs(f"code of {code:.0%}", inputs, seconds) for code, inputs, seconds in rebuilt]
        if name == "batch_norm" and name in self.free:
            try:
                if learner.tunables.n_parameters(self.base | {name: True}) == learner.tunables.n_parameters(self.base):
                    raise _LeftOut("the model has it already, or no hidden layer to take it")
            except ValueError as error:
                raise _LeftOut(error) from error
            return [self._arm({name: True})]
        if name == "augmentation":
            return self._strengths("augment" if "augment" in learner.tunables.parameters else "mixup")
        return self._strengths(name)

    def _strengths(self, name: str) -> list[Arm]:
        """A few values from the range that `tune` would search."""
        if name not in self.free:
            raise _LeftOut(self.context.learner.tunables.left_out.get(name, "space sets it"))
        values = [value for value in self.free[name].values if value != self.base.get(name, self.free[name].own)]
        if not values:
            raise _LeftOut("it has no other value to try")
        picks = np.unique(np.linspace(0, len(values) - 1, _STRENGTHS + (len(values) > 5)).round().astype(int))
        return [self._arm({name: values[pick]}) for pick in picks]


def _checked(names: Sequence[str], known: Sequence[str], own: Mapping[str, Any]) -> list[str]:
    names = [names] if isinstance(names, str) else names
    for name in names:
        if name != NONE and name not in known:
            raise InputError(f"There is no regulariser {name!r} for this model. {did_you_mean(name, known)}")
    if not isinstance(own, Mapping) or not all(isinstance(name, str) and name != NONE for name in own):
        raise InputError(f'treatments must be a dict whose keys are names other than "{NONE}", got {own!r:.60}.')
    return [name for name in dict.fromkeys(names) if name != NONE and name not in own]
