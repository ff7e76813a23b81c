"""Decide, from a few rows, which loss trains a model: the inferred one, the model's own, or the user's."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from autoreg.core.errors import InputError
from autoreg.data.inputs import leaves
from autoreg.learners.torch.inspect.alignment import UsualLoss, gradient_of, is_same, usual_losses
from autoreg.learners.torch.inspect.call_spec import CallSpec
from autoreg.learners.torch.inspect.returned import (
    ReturnedLoss,
    depends_on,
    find_output,
    first_output,
    loss_terms,
    tensors_in,
    weights_in,
)
from autoreg.learners.torch.trial_pass import LossFunction, Pass, Trial

_DRAWS = 8
_OWN_LOOP = "or tune your own training function, with autoreg.prepare and autoreg.log"
_WHOLE = "Training(loss=...), a function of (output, target) that is given all that the model returns"


@dataclass(frozen=True)
class Criterion:
    """How the model is trained. With the defaults, by a loss of its predictions alone."""

    call_spec: CallSpec
    whole: LossFunction | None = None
    """The loss of (all that the model returns, the batch's target)."""
    usual: UsualLoss | None = None
    """The usual loss that pulls the predictions towards the same labels, if one does."""
    opaque: bool = False
    """Whether `whole` differs from every usual loss, so that it alone can say how good a model is."""
    summed: bool = False
    """Whether the loss adds up its rows, and so grows with the batch."""
    couples_rows: bool = False
    """Whether a row's loss depends on the others in its batch."""
    flat_target: bool = False
    """Whether the user's loss needs a target of shape (N,) beside an output of shape (N, 1)."""
    whole_error: str = ""
    """Why the user's loss was not given the whole output, to be told if it fails on the first tensor too."""
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class OfFirstOutput:
    loss: LossFunction

    def __call__(self, returned: Any, target: Any) -> Tensor:
        return self.loss(first_output(returned), target)


def find_criterion(trial: Trial, call_spec: CallSpec, user_loss: LossFunction | None) -> Criterion:
    """`call_spec` is a way to call the model that works, with the target if the model takes it."""
    try:
        training = trial.run(call_spec, training=True)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"The model's forward pass fails in training mode: {type(error).__name__}: {error}") from error
    if training.output is not None:
        _check_gradient_stays(trial, training.output)
    if user_loss is not None:
        return _users_criterion(trial, call_spec, user_loss, training)
    if (own := _own_loss(trial, call_spec, training)) is not None:
        return _models_criterion(trial, call_spec, own)
    if not isinstance(training.target, Tensor) and _has_several(training.target):
        raise InputError(f"A batch has several targets. Pass {_WHOLE}, and all the targets.")
    unused = [key for key, each in tensors_in(training.returned).items() if each.requires_grad][1:]
    note = f"Only the model's first output is in the loss. To train on the others too, pass {_WHOLE}."
    return Criterion(call_spec, notes=(note,) if unused else ())


def _own_loss(trial: Trial, call_spec: CallSpec, done: Pass) -> ReturnedLoss | None:
    """The loss among what the model returns. A term that is only a part of one is refused."""
    terms, output = loss_terms(done.returned), find_output(done.returned)
    totals = [key for key, each in terms.items() if all(depends_on(each, other) for other in terms.values())]
    totals = ["loss"] if "loss" in terms else totals
    on_output = {key for key, each in terms.items() if output is None or weights_in(output) <= weights_in(each)}
    knows_target = call_spec.target_name or trial.step or done.target is None or _is_an_input(done)
    if totals and (call_spec.target_name or output is None or (knows_target and totals[0] in on_output)):
        return ReturnedLoss(totals[0])
    if terms and (knows_target or len(on_output) < len(terms)):
        raise InputError(
            f"The model returns what look like terms of a loss (at {', '.join(map(repr, terms))}), and training "
            f"without them would not be your training. Return the total under the key 'loss', or pass {_WHOLE}."
        )
    return None


def _models_criterion(trial: Trial, call_spec: CallSpec, own: ReturnedLoss) -> Criterion:
    call_spec = _fitted_to(trial, call_spec, own) or call_spec
    done = trial.run(call_spec)
    if own.key not in loss_terms(done.returned):
        raise InputError(
            "The model returns its loss only in training mode, so held-out rows cannot be scored by it. Return it "
            f"whenever the targets are given, {_OWN_LOOP}."
        )
    same = _same_loss(trial, call_spec, own, done)
    usual = same or _similar_loss(trial, own, done)
    without_target = replace(call_spec, target_name="")
    if usual and usual.shift and call_spec.needs_target == "no" and _is_shifted_already(done, usual):
        note = "The labels are the next tokens already, so the model's own loss, which shifts them again, is not used."
        return Criterion(without_target, notes=(note,))
    # A few rows cannot show which tokens the model ignores, so it keeps computing a loss over tokens itself.
    per_token = done.target is not None and same is not None and same.class_axis is not None and done.target.ndim > 1
    if same and call_spec.needs_target == "no" and not (per_token and find_output(done.returned) is not None):
        return Criterion(without_target, usual=same)
    criterion = Criterion(call_spec, own, usual, opaque=same is None)
    return criterion if same else _with_averaging(trial, criterion, own)


def _users_criterion(trial: Trial, call_spec: CallSpec, loss: LossFunction, training: Pass) -> Criterion:
    if isinstance(loss, nn.Module) and any(each.requires_grad for each in loss.parameters()):
        raise InputError(
            "Your loss has trainable parameters, which would not be trained. If they are meant to stay fixed, call "
            f"loss.requires_grad_(False). Otherwise let the model hold them and return its loss, {_OWN_LOOP}."
        )
    first, is_bare = OfFirstOutput(loss), isinstance(training.returned, Tensor) and not _has_several(training.target)
    whole = None if is_bare else _fitted_to(trial, call_spec, loss)
    for function in (first, loss):
        if (value := trial.loss(whole or call_spec, function, training=True)) is not None:
            _check_gradient_stays(trial, value)
    if whole is not None and (_has_several(training.target) or not _are_equal(trial, whole, loss, first)):
        if trial.loss(whole, loss) is None:
            raise InputError(
                "Your loss fails on what the model returns in eval mode, so held-out rows cannot be scored by it. Let "
                f"it take that output too, {_OWN_LOOP}."
            )
        usual = _similar_loss(trial, loss, trial.run(whole))
        return _with_averaging(trial, Criterion(whole, loss, usual, opaque=True), loss)
    if training.target is None:
        raise InputError("The batches have no target for your loss. Make each item (x, y), or (x, x) to rebuild x.")
    error = "" if is_bare or whole else _error_of(loss, training)
    if (
        _has_several(training.target)
        or training.output is None
        or (error and _takes_rows_for_outputs(trial, call_spec, first))
    ):
        raise InputError(
            f"The loss fails on what the model returns: {error}. It must take all the outputs and all the targets, "
            "and return a tensor."
        )

    # The loss is one of the predictions alone. Later it gets its target encoded, so it need not work on this one.
    plain = replace(call_spec, target_name="") if call_spec.needs_target == "no" else call_spec
    criterion = Criterion(plain, summed=getattr(loss, "reduction", None) == "sum", whole_error=error)
    if getattr(training.target, "ndim", 0) > 1:
        _check_who_shifts(trial, call_spec, loss)
    if (fitted := _fitted_to(trial, plain, first)) is None:
        return criterion
    usual = _similar_loss(trial, first, trial.run(fitted))
    if usual is not None and usual.shift:
        return _with_averaging(trial, Criterion(fitted, first, usual, opaque=True), first)
    is_flat = getattr(training.target, "ndim", 0) == 1 and training.output.shape[1:] == (1,)
    works = [trial.loss(replace(fitted, column=each), first, strict=True) is not None for each in (False, True)]
    needs_flat = is_flat and works == [True, False]
    summed = _with_averaging(trial, Criterion(fitted), first).summed
    return replace(criterion, summed=summed, flat_target=needs_flat)


def _fitted_to(trial: Trial, call_spec: CallSpec, loss: LossFunction) -> CallSpec | None:
    """The way to call under which the loss works. A target of shape (N, 1) has lost its last axis by now."""
    ways = (call_spec, replace(call_spec, column=True))
    for strict in (True, False):  # a loss over pairs of rows broadcasts on purpose
        for way in ways:
            if trial.loss(way, loss, training=True, strict=strict) is not None:
                return way
    return None


def _are_equal(trial: Trial, call_spec: CallSpec, one: LossFunction, other: LossFunction) -> bool:
    for training in (True, False):
        first, second = (trial.loss(call_spec, loss, training=training) for loss in (one, other))
        if first is None or second is None or not torch.equal(first, second):
            return False
    return True


def _error_of(loss: LossFunction, done: Pass) -> str:
    try:
        return f"it returned {type(loss(done.returned, done.target)).__name__}"
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def _takes_rows_for_outputs(trial: Trial, call_spec: CallSpec, first: OfFirstOutput) -> bool:
    """A loss that is meant for several outputs may run on one tensor by accident, as `output[0]` is then a row."""

    def gradient(returned: Any, target: Any) -> Tensor:
        output = first_output(returned)
        return gradient_of(first.loss(output, target), [output]).view(len(output), -1)[len(tensors_in(returned)) :]

    later_rows = trial.loss(call_spec, gradient, training=True)
    return later_rows is not None and len(later_rows) > 2 and not later_rows.any()


def _check_gradient_stays(trial: Trial, value: Tensor) -> None:
    if trial.given is not None and weights_in(value) & set(map(id, trial.given.parameters())):
        raise InputError(
            "Your loss or step uses your own model's parameters, but trials train copies of it. Use the `model` "
            "argument of Training(step=...), which may return a penalty among the outputs for your loss to add."
        )


def _check_who_shifts(trial: Trial, call_spec: CallSpec, loss: LossFunction) -> None:
    """A language model that is given its inputs as labels, under a loss that does not shift them, learns to copy."""
    done = trial.run(call_spec)
    if not (type(loss).__module__.startswith("torch.") or loss is nn.functional.cross_entropy):
        return
    own = ReturnedLoss("loss" if "loss" in (terms := loss_terms(done.returned)) else next(iter(terms), None))
    usual = _similar_loss(trial, own, done) if terms else None
    if usual is not None and usual.shift and not _is_shifted_already(done, usual):
        raise InputError(
            "The model's own loss shifts the labels by one token and yours does not, so the model would learn to copy "
            "its input. Leave out Training(loss=...), or shift the labels in your loss."
        )


def _same_loss(trial: Trial, call_spec: CallSpec, own: LossFunction, done: Pass) -> UsualLoss | None:
    """The usual loss that equals the model's own, in both modes."""

    def equals(usual: UsualLoss, each: Pass) -> bool:
        assert each.output is not None
        value, output = own(each.returned, each.target), find_output(each.returned)
        weights: list[Tensor] = [weight for weight in trial.model.parameters() if weight.requires_grad]
        sources = [output] if output is not None and depends_on(value, output) else weights
        return is_same(value, usual(each.output, each.target), sources)

    if done.output is None or not done.output.requires_grad:
        return None
    same = next(
        (each for each in usual_losses(done.output, done.target, trial.ignore_index) if equals(each, done)), None
    )
    # Cross-entropy after a softmax is not the loss that would be inferred for probabilities.
    if same is None or (
        same.class_axis and torch.allclose(done.output.sum(same.class_axis), torch.ones(()).to(done.output))
    ):
        return None
    return same if equals(same, trial.run(call_spec, training=True)) else None


def _similar_loss(trial: Trial, loss: LossFunction, done: Pass) -> UsualLoss | None:
    """The usual loss that pulls the predictions the same way."""
    if done.output is None:
        return None
    candidates = list(usual_losses(done.output, done.target, trial.ignore_index))
    try:
        value, output = loss(done.returned, done.target), find_output(done.returned)
    except Exception:  # it works only on the output of training mode
        return None
    if output is None or not depends_on(value, output):
        # There is no gradient to go by, but one class for each row can hardly be out of line.
        return next((each for each in candidates if each.class_axis and done.target.ndim == 1), None)
    gradient = gradient_of(value, [output]).view(done.output.shape)
    similar = [each for each in candidates if each.agrees_with(gradient, done.output, done.target)]
    # Of those that differ only in what they ignore, take the one that counts as many positions as the loss does.
    if similar and similar[0].class_axis:
        counted = int((gradient != 0).any(similar[0].class_axis).sum())
        similar.sort(key=lambda each: abs(each.n_counted(done.target) - counted))
    return next(iter(similar), None)


def _with_averaging(trial: Trial, criterion: Criterion, loss: LossFunction) -> Criterion:
    """Compare the loss of a batch with those of its halves."""
    call_spec, usual = criterion.call_spec, criterion.usual
    halves = [replace(trial, rows=trial.rows[start::2]) for start in (0, 1)]

    def value_of(part: Trial, n_draws: int) -> float:
        values = [replace(part, seed=part.seed + draw).loss(call_spec, loss) for draw in range(n_draws)]
        return sum(math.nan if value is None else value.mean().item() for value in values) / n_draws

    samples = value_of(trial, 1) != value_of(trial, 2)  # as a VAE does
    both, *parts = (value_of(part, _DRAWS if samples else 1) for part in (trial, *halves))
    if math.isnan(both + sum(parts)):
        return replace(criterion, couples_rows=True)
    if abs(both - sum(parts)) < (0.4 if samples else 0.15) * abs(both):
        return replace(criterion, summed=True)
    shares = [usual.n_counted(half.run(call_spec).target) if usual else len(half.rows) for half in halves]
    mean = sum(part * share for part, share in zip(parts, shares, strict=True)) / max(1, sum(shares))
    return replace(criterion, couples_rows=abs(both - mean) > (0.2 if samples else 1e-4) * abs(both))


def _has_several(target: Any) -> bool:
    return not isinstance(target, Tensor) and bool(tensors_in(target) or isinstance(target, dict))


def _tensor_inputs(done: Pass, shape: torch.Size) -> list[Tensor]:
    alike = (part for part in leaves(done.inputs) if isinstance(part, Tensor) and part.shape == shape)
    return [part.to(done.target.device) for part in alike]


def _is_an_input(done: Pass) -> bool:
    target = done.target
    return isinstance(target, Tensor) and any((part == target).all() for part in _tensor_inputs(done, target.shape))


def _is_shifted_already(done: Pass, usual: UsualLoss) -> bool:
    """Whether each label is the next input token."""
    y = done.target[:, :-1]

    def share(ids: Tensor) -> float:
        return float((ids == y)[y != usual.ignore_index].float().mean())

    return any(share(ids[:, 1:]) > max(0.9, share(ids[:, :-1])) for ids in _tensor_inputs(done, done.target.shape))
