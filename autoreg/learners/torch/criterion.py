"""Decide, from a few rows, which loss trains a model: the inferred one, the model's own, or the user's."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from autoreg.data.inputs import Rows, leaves
from autoreg.errors import InputError
from autoreg.learners.torch.alignment import NoBroadcasting, UsualLoss, gradient_of, is_same, usual_losses
from autoreg.learners.torch.calling import Convention, Labelled, copied
from autoreg.learners.torch.origin import in_mode
from autoreg.learners.torch.returned import ReturnedLoss, depends_on, find_output, first_output, loss_terms, tensors_in
from autoreg.randomness import private_randomness

LossFunction = Callable[[Any, Any], Tensor]
OWN_LOOP = "or tune your own training function, with autoreg.prepare and autoreg.log"
_WHOLE = "Training(loss=...), a function of (output, target) that is given all that the model returns"


@dataclass(frozen=True)
class Criterion:
    """How the model is trained. With the defaults, by a loss of its predictions alone."""

    convention: Convention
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
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class OfFirstOutput:
    loss: LossFunction

    def __call__(self, returned: Any, target: Any) -> Tensor:
        return self.loss(first_output(returned), target)


@dataclass(frozen=True)
class Pass:
    inputs: Any
    returned: Any
    target: Any
    output: Tensor | None
    """The predictions, with the rows first."""


@dataclass(frozen=True)
class Trial:
    """A model and a few rows to try it on."""

    model: nn.Module
    step: Callable[..., Any] | None
    read: Callable[[Rows], Any]
    """Makes a batch as the user's loader would."""
    rows: Rows
    ignore_index: int

    def run(self, convention: Convention, *, training: bool = False, blank: bool = False) -> Pass:
        """A pass that draws the same random numbers each time, and leaves the model's buffers as they were."""
        buffers = [(each, each.clone()) for each in self.model.buffers() if training]
        try:
            with private_randomness(0), in_mode(self.model, training=training):
                batch, cpu = copied(self.read(self.rows)), torch.device("cpu")
                inputs, target = convention.split(batch, cpu, own_step=self.step is not None)
                given = Labelled(inputs.inputs, torch.zeros_like(target)) if blank else inputs
                returned, made = convention.run(self.model, given, self.step)
                has_output = find_output(returned) is not None or convention.needs_target == "no"
                output = convention.predictions(self.model, given, returned) if has_output else None
        finally:
            for buffer, values in buffers:
                buffer.data.copy_(values)  # unseen by autograd, which may have saved the buffer
        inputs = inputs.inputs if isinstance(inputs, Labelled) else inputs
        has_rows = output is not None and convention.predicts
        return Pass(inputs, returned, made if self.step else target, output if has_rows else None)

    def loss(self, convention: Convention, function: LossFunction, *, training: bool = False) -> Tensor | None:
        """None if it fails, or broadcasts the target."""
        try:
            with NoBroadcasting(len(self.rows)) if convention.target_name else nullcontext():
                done = self.run(convention, training=training)
            with NoBroadcasting(len(self.rows)), private_randomness(0):
                value = function(done.returned, done.target)
        except Exception:
            return None
        return value if isinstance(value, Tensor) else None


def find_criterion(trial: Trial, convention: Convention, user_loss: LossFunction | None) -> Criterion:
    """`convention` is a way to call the model that works, with the target if the model takes it."""
    try:
        training = trial.run(convention, training=True)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"The model's forward pass fails in training mode: {type(error).__name__}: {error}") from error
    if user_loss is not None:
        return _users_criterion(trial, convention, user_loss, training)
    if (own := _own_loss(trial, convention, training)) is not None:
        return _models_criterion(trial, convention, own)
    if not isinstance(training.target, Tensor) and _has_several(training.target):
        raise InputError(f"A batch has several targets. Pass {_WHOLE}, and all the targets.")
    unused = [key for key, each in tensors_in(training.returned).items() if each.requires_grad][1:]
    note = f"Only the model's first output is in the loss. To train on the others too, pass {_WHOLE}."
    return Criterion(convention, notes=(note,) if unused else ())


def _own_loss(trial: Trial, convention: Convention, done: Pass) -> ReturnedLoss | None:
    """The loss among what the model returns. A term that is only a part of one is refused."""
    terms, output = loss_terms(done.returned), find_output(done.returned)
    totals = [key for key, each in terms.items() if all(depends_on(each, other) for other in terms.values())]
    totals = ["loss"] if "loss" in terms else totals
    on_output = {key for key, each in terms.items() if output is None or depends_on(each, output)}
    knows_target = convention.target_name or trial.step or done.target is None or _is_an_input(done)
    if totals and (convention.target_name or output is None or (knows_target and totals[0] in on_output)):
        return ReturnedLoss(totals[0])
    if terms and (knows_target or len(on_output) < len(terms)):
        raise InputError(
            f"The model returns what look like terms of a loss (at {', '.join(map(repr, terms))}), and training "
            f"without them would not be your training. Return the total under the key 'loss', or pass {_WHOLE}."
        )
    return None


def _models_criterion(trial: Trial, convention: Convention, own: ReturnedLoss) -> Criterion:
    convention = _fitted_to(trial, convention, own) or convention
    done = trial.run(convention)
    if own.key not in loss_terms(done.returned):
        raise InputError(
            "The model returns its loss only in training mode, so held-out rows cannot be scored by it. Return it "
            f"whenever the targets are given, {OWN_LOOP}."
        )
    same = _same_loss(trial, convention, own, done)
    usual = same or _similar_loss(trial, own, done)
    without_target = replace(convention, target_name="")
    if usual and usual.shift and convention.needs_target == "no" and _is_shifted_already(done, usual):
        note = "The labels are the next tokens already, so the model's own loss, which shifts them again, is not used."
        return Criterion(without_target, notes=(note,))
    # A few rows cannot show which tokens the model ignores, so it keeps computing a loss over tokens itself.
    per_token = done.target is not None and same is not None and same.class_axis is not None and done.target.ndim > 1
    if same and convention.needs_target == "no" and not (per_token and find_output(done.returned) is not None):
        return Criterion(without_target, usual=same)
    criterion = Criterion(convention, own, usual, opaque=same is None)
    return criterion if same else _with_averaging(trial, criterion, own)


def _users_criterion(trial: Trial, convention: Convention, loss: LossFunction, training: Pass) -> Criterion:
    if isinstance(loss, nn.Module) and any(each.requires_grad for each in loss.parameters()):
        raise InputError(
            "Your loss has trainable parameters, which would not be trained. If they are meant to stay fixed, call "
            f"loss.requires_grad_(False). Otherwise let the model hold them and return its loss, {OWN_LOOP}."
        )
    first, is_bare = OfFirstOutput(loss), isinstance(training.returned, Tensor) and not _has_several(training.target)
    whole = None if is_bare else _fitted_to(trial, convention, loss)
    if whole is not None and (_has_several(training.target) or not _are_equal(trial, whole, loss, first)):
        if trial.loss(whole, loss) is None:
            raise InputError(
                "Your loss fails on what the model returns in eval mode, so held-out rows cannot be scored by it. Let "
                f"it take that output too, {OWN_LOOP}."
            )
        usual = _similar_loss(trial, loss, trial.run(whole))
        return _with_averaging(trial, Criterion(whole, loss, usual, opaque=True), loss)
    if _has_several(training.target) or training.output is None:
        _explain_failure(loss, training)

    # The loss is one of the predictions alone. Later it gets its target encoded, so it need not work on this one.
    plain = replace(convention, target_name="") if convention.needs_target == "no" else convention
    criterion = Criterion(plain, summed=getattr(loss, "reduction", None) == "sum")
    if getattr(training.target, "ndim", 0) > 1:
        _check_who_shifts(trial, convention, loss)
    if (fitted := _fitted_to(trial, plain, first)) is None:
        return criterion
    usual = _similar_loss(trial, first, trial.run(fitted))
    if usual is not None and usual.shift:
        return _with_averaging(trial, Criterion(fitted, first, usual, opaque=True), first)
    is_flat = getattr(training.target, "ndim", 0) == 1 and training.output.shape[1:] == (1,)
    needs_flat = is_flat and trial.loss(replace(fitted, column=True), first, training=True) is None
    summed = _with_averaging(trial, Criterion(fitted), first).summed
    return replace(criterion, summed=summed, flat_target=needs_flat)


def _fitted_to(trial: Trial, convention: Convention, loss: LossFunction) -> Convention | None:
    """The way to call under which the loss works. A target of shape (N, 1) has lost its last axis by now."""
    ways = (convention, replace(convention, column=True))
    return next((way for way in ways if trial.loss(way, loss, training=True) is not None), None)


def _are_equal(trial: Trial, convention: Convention, one: LossFunction, other: LossFunction) -> bool:
    for training in (True, False):
        first, second = (trial.loss(convention, loss, training=training) for loss in (one, other))
        if first is None or second is None or not torch.equal(first, second):
            return False
    return True


def _explain_failure(loss: LossFunction, done: Pass) -> None:
    if done.target is None:
        raise InputError("The batches have no target for your loss. Make each item (x, y), or (x, x) to rebuild x.")
    remedy = "It must take all that the model returns and all the targets, and return a tensor."
    try:
        with NoBroadcasting(len(leaves(done.inputs)[0])):
            value = loss(done.returned, done.target)
    except Exception as error:
        raise InputError(f"The loss fails: {type(error).__name__}: {error}. {remedy}") from error
    raise InputError(f"The loss returned {type(value).__name__}. {remedy}")


def _check_who_shifts(trial: Trial, convention: Convention, loss: LossFunction) -> None:
    """A language model that is given its inputs as labels, under a loss that does not shift them, learns to copy."""
    done = trial.run(convention)
    if not (type(loss).__module__.startswith("torch.") or loss is nn.functional.cross_entropy):
        return
    own = ReturnedLoss("loss" if "loss" in (terms := loss_terms(done.returned)) else next(iter(terms), None))
    usual = _similar_loss(trial, own, done) if terms else None
    if usual is not None and usual.shift and not _is_shifted_already(done, usual):
        raise InputError(
            "The model's own loss shifts the labels by one token and yours does not, so the model would learn to copy "
            "its input. Leave out Training(loss=...), or shift the labels in your loss."
        )


def _same_loss(trial: Trial, convention: Convention, own: LossFunction, done: Pass) -> UsualLoss | None:
    """The usual loss that equals the model's own, in both modes."""

    def equals(usual: UsualLoss, each: Pass) -> bool:
        assert each.output is not None
        value, output = own(each.returned, each.target), find_output(each.returned)
        weights = [weight for weight in trial.model.parameters() if weight.requires_grad]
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
    return same if equals(same, trial.run(convention, training=True)) else None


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

    def n_counted(usual: UsualLoss) -> int:
        return int((usual.labels(done.target) != usual.ignore_index).sum())

    # Of those that differ only in what they ignore, take the one that counts as many positions as the loss does.
    if similar and similar[0].class_axis:
        counted = int((gradient != 0).any(similar[0].class_axis).sum())
        similar.sort(key=lambda each: abs(n_counted(each) - counted))
    return next(iter(similar), None)


def _with_averaging(trial: Trial, criterion: Criterion, loss: LossFunction) -> Criterion:
    """Compare the loss of a batch with those of its halves."""
    halves = [replace(trial, rows=trial.rows[start::2]) for start in (0, 1)]
    values = [each.loss(criterion.convention, loss) for each in (trial, *halves)]
    if any(value is None for value in values):
        return replace(criterion, couples_rows=True)
    both, first, second = (value.mean().item() for value in values)  # type: ignore[union-attr]
    if abs(both - first - second) < 0.15 * abs(both):
        return replace(criterion, summed=True)
    # A mean lies between the halves' means, however it weighs them. Sampling, as in a VAE, may move it a little.
    slack = 0.05 * abs(both)
    return replace(criterion, couples_rows=not min(first, second) - slack <= both <= max(first, second) + slack)


def _has_several(target: Any) -> bool:
    return not isinstance(target, Tensor) and bool(tensors_in(target) or isinstance(target, dict))


def _tensor_inputs(done: Pass, shape: torch.Size) -> list[Tensor]:
    return [part for part in leaves(done.inputs) if isinstance(part, Tensor) and part.shape == shape]


def _is_an_input(done: Pass) -> bool:
    target = done.target
    return isinstance(target, Tensor) and any((part == target).all() for part in _tensor_inputs(done, target.shape))


def _is_shifted_already(done: Pass, usual: UsualLoss) -> bool:
    """Whether each label is the next input token."""
    y = done.target[:, :-1]

    def share(ids: Tensor) -> float:
        return float((ids == y)[y != usual.ignore_index].float().mean())

    return any(share(ids[:, 1:]) > max(0.9, share(ids[:, :-1])) for ids in _tensor_inputs(done, done.target.shape))
