"""What a few rows through the model show, before any training: its layers, its loss, and whether it is trained."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.special import bdtrc
from torch import Tensor, nn

from autoreg.core.device import CPU, Device, activations_at_once
from autoreg.core.errors import InputError
from autoreg.core.metrics import default_metric
from autoreg.core.options import Options, Training
from autoreg.core.randomness import random_state
from autoreg.data.inputs import Rows, as_array, each, leaves, thinned
from autoreg.data.problem import Problem
from autoreg.learners.torch.inspect.call_spec import CallSpec, Form, copied, is_float, unlabelled
from autoreg.learners.torch.inspect.criterion import Criterion
from autoreg.learners.torch.inspect.feed import Block, Feed
from autoreg.learners.torch.inspect.init import clone, in_mode, looks_pretrained, reset
from autoreg.learners.torch.inspect.losses import Loss, WholeLoss, is_usual
from autoreg.learners.torch.inspect.returned import output_key, total_of
from autoreg.learners.torch.inspect.trace import Trace, trace

PROBE_ROWS = 7
"""Odd, so that a model that takes another dimension for the rows is unlikely to pass."""


@dataclass(frozen=True)
class Example:
    """A few rows, to try a model on."""

    inputs: Any
    call_spec: CallSpec
    step: Callable[..., Any] | None
    shape: tuple[int, ...] = ()
    """Of the user's model's output for them."""

    def output(self, model: nn.Module) -> Tensor:
        device = next(model.parameters()).device
        return self.call_spec.call(model, copied(self.call_spec.tensors(self.inputs, device)), self.step)

    def total(self, model: nn.Module) -> Tensor:
        """One number that depends on all that the model returns."""
        inputs = copied(self.call_spec.tensors(self.inputs, next(model.parameters()).device))
        return total_of(self.call_spec.run(model, inputs, self.step)[0])

    def trace(self, model: nn.Module) -> Trace:
        with in_mode(model, training=True):
            return trace(model, lambda: self.output(model))


@dataclass(frozen=True)
class Probe:
    model: nn.Module
    example: Example
    trace: Trace
    loss: Loss
    form: Form
    pretrained: bool
    """Whether every trial must start from these weights."""
    suggests_training: bool
    spread: Any
    float_inputs: bool
    all_float: bool
    well_scaled: bool
    """Whether the inputs keep their detail in 16 bits."""
    block: Block
    y: np.ndarray
    """The example's rows, and their encoded targets."""

    @property
    def device(self) -> torch.device:
        """Where the model and the example are: on the CPU, if they work there."""
        return next(self.model.parameters()).device

    def sized_for(self, device: Device) -> "Probe":
        """With as many rows in a pass as suit this device."""
        call_spec = replace(self.loss.call_spec, rows_at_once=_rows_at_once(self.trace, len(self.y), device))
        return replace(self, loss=replace(self.loss, call_spec=call_spec))

    def rehearse(self, device: torch.device) -> None:
        """Take a gradient and a prediction on a copy. It raises if the model, loss or step fails on this device."""
        model, loss, example = clone(self.model).to(device), copy.deepcopy(self.loss), self.example
        inputs = copied(example.call_spec.tensors(example.inputs, device))
        with in_mode(model, training=True):
            returned, made = example.call_spec.run(model, inputs, example.step)
            if loss.whole:
                target = example.call_spec.target_tensors(self.block.target, device) if made is None else made
                value = loss.whole(returned, target, None, device)
            else:
                output = example.call_spec.predictions(model, inputs, returned)
                value = loss(output, loss.targets(_as_long_as(output, self.y, loss), device))
            value.backward()
        with in_mode(model, training=False), torch.no_grad():
            example.output(model)


def _rows_at_once(found: Trace, rows_traced: int, device: Device) -> int:
    return int(np.clip(activations_at_once(device) * rows_traced // found.largest_activation, 16, 4096))


def make_probe(
    model: nn.Module,
    criterion: Criterion,
    problem: Problem,
    options: Options,
    device: torch.device,
    *,
    own_weights: bool,
) -> Probe:
    training, target, train = options.training, problem.target.predicted, problem.split.train
    call_spec = criterion.call_spec
    feed = Feed(problem.inputs, call_spec, device, own_step=training.step is not None, resident=False)
    block = feed.sample(train[:PROBE_ROWS])
    example = Example(block.inputs, call_spec, training.step)
    if options.weights == "reset":
        reset(model)
    try:
        found = example.trace(model)
        with in_mode(model, training=False):
            first = example.output(model)
    except Exception as error:
        raise InputError(f"The model's forward pass fails in training mode: {type(error).__name__}: {error}") from error
    rows_at_once = _rows_at_once(found, len(block.rows), CPU)

    if not first.requires_grad:
        raise InputError(
            "The model's outputs have no gradient. Unfreeze a layer that they pass through, and remove any detach, "
            "argmax or no_grad from the end of the forward pass."
        )
    with in_mode(model, training=False), torch.no_grad():
        rows = thinned(train, min(rows_at_once, 256))
        sample, pads = feed.sample(rows), getattr(problem.inputs, "may_pad", False)
        spread = spread_of(unlabelled(sample.inputs), per_column=not pads)
        well_scaled = all(map(_well_scaled, leaves(unlabelled(sample.inputs))))
        before = random_state()
        output = call_spec.call(model, copied(sample.inputs), training.step)
        draws = random_state() != before
        form = _form(model, example)
    if not output.isfinite().all():
        raise InputError("The model's outputs are NaN or infinite before any training. Check its weights and inputs.")

    last_op = "softmax" if sums_to_one(output) and target.is_classification else found.output.op
    if last_op == "softmax" and (target.kind == "multilabel" or output[0].numel() == 1):
        raise InputError("The model ends in a softmax, which needs one label and an output for each class. Remove it.")
    call_spec = replace(
        call_spec,
        link=last_op if target.is_classification and last_op in ("softmax", "sigmoid") else "none",  # type: ignore[arg-type]
        classes_first=target.kind == "tokens" and _classes_first(output, target.n_outputs, found),
        n_logits=output[0].numel(),
        rows_at_once=rows_at_once,
        draws=draws,
    )
    suggests = own_weights and options.weights != "reset" and looks_pretrained(model)
    if options.weights == "auto" and own_weights and (problem.target.measurable or not problem.target.by_loss):
        outputs, is_linear = call_spec.outputs(output, target), found.output.depth < 2
        if evidence := _knows_the_rows(problem, sample.rows, outputs, suggests=suggests, is_linear=is_linear):
            if "val" not in problem.sizes:
                raise InputError(
                    f"The supplied weights already predict this data ({evidence}), so they may have seen the rows "
                    'that would be held out. Pass weights="reset" to train afresh, weights="keep" if they never saw '
                    "these rows, or Data(train, val=...) with rows that they have not seen."
                )
            suggests = True
    pretrained = suggests or options.weights == "keep"
    own = None if is_usual(training.loss, last_op, target) and target.kind != "custom" else copy.deepcopy(training.loss)
    whole = _whole_loss(criterion, problem, training)
    own = whole.function if whole and problem.target.by_loss else own
    shape = tuple(output.shape[1:])
    loss = Loss(problem.target, call_spec, shape, own, device=device, whole=whole, flat_target=criterion.flat_target)
    # A Poisson loss takes logarithms, and a whole loss has the target's units built in.
    if target.kind == "regression" and not isinstance(own, nn.PoissonNLLLoss) and whole is None:
        loss = _with_target_scale(loss, problem.y[train], model, found, output, fresh=not pretrained)
    if whole and problem.target.by_loss:
        _try_whole_loss(whole, model, example, block, problem.weight, device)
    else:
        _try_loss(loss, problem, sample.rows, sample.labels, output, criterion.whole_error)
    parts = leaves(unlabelled(block.inputs))
    floats = [is_float(part) for part in parts] if training.step is None else [False]
    mixes = all(floats) and all(len(part) == len(block.rows) for part in parts) and call_spec.needs_target != "values"
    example = replace(example, call_spec=loss.call_spec, shape=tuple(first.shape))
    facts = pretrained, suggests, spread, any(floats), mixes, well_scaled
    return Probe(model, example, found, loss, form, *facts, block, problem.y[block.rows])


def _whole_loss(criterion: Criterion, problem: Problem, training: Training) -> WholeLoss | None:
    if criterion.whole is None:
        return None
    size, split = training.batch_size or problem.batch_size or 64, problem.split
    function = copy.deepcopy(criterion.whole)
    return WholeLoss(function, criterion.summed, criterion.couples_rows, size, split.units, split.in_order)


def _classes_first(output: Tensor, n_classes: int, found: Trace) -> bool:
    """Where both axes have that length: a convolution puts the classes first, unless they were moved since."""
    if output.ndim > 2 and output.shape[1] == output.shape[-1]:
        return (found.output.kind == "conv") == output.is_contiguous()
    return output.shape[-1] != n_classes


def sums_to_one(output: Tensor) -> bool:
    are_shares = output.ndim > 1 and bool(output.min() >= 0)
    return are_shares and any(((output.sum(axis) - 1).abs() < 1e-4).all() for axis in {1, -1})


def _well_scaled(part: Any) -> bool:
    if not is_float(part):
        return True
    spread, centre = torch.std_mean(part, 0 if part.ndim == 2 else None, correction=0)
    return bool(((centre.abs() <= 8 * spread) | (spread == 0)).all())


def _form(model: nn.Module, example: Example) -> Form:
    inputs, call_spec = example.inputs, example.call_spec
    if example.step is not None:
        parts = tuple(inputs) if isinstance(inputs, list | tuple) else ()
        is_pair = len(parts) == 2 and isinstance(parts[1], Tensor)
        names = [f"x{i}" for i in range(len(leaves(parts[0] if is_pair else parts)))]
        labels = (str(as_array(parts[1]).dtype), list(parts[1].shape[1:])) if is_pair else ("", [])
        return Form(names, False, None, False, *labels)
    returned = call_spec.forward(model, copied(unlabelled(inputs) if call_spec.needs_target == "no" else inputs))
    key, labels = output_key(returned), ("", [])
    if call_spec.needs_target == "shape":
        target, like = inputs.target, getattr(leaves(inputs.inputs)[0], "shape", ())
        per_position = target.shape == like[: target.ndim]
        labels = str(as_array(target).dtype), [-1 if per_position else size for size in target.shape[1:]]
    args, kwargs = call_spec.arguments(unlabelled(inputs))
    arguments = list(kwargs) or [f"x{i}" for i in range(len(args))]
    return Form(arguments, bool(kwargs), key, isinstance(key, str) and not isinstance(returned, Mapping), *labels)


def _knows_the_rows(
    problem: Problem, rows: Rows, outputs: np.ndarray, *, suggests: bool, is_linear: bool
) -> str | None:
    """The evidence that the weights already predict these rows, if they do."""
    target, y = problem.target.predicted, problem.y[rows]
    if target.kind == "custom" or (is_linear and not suggests and not target.is_classification):
        return None  # a random line can fit a small regression by luck
    y = y[:, : outputs.shape[1]] if target.kind == "tokens" and target.shape else y
    guess = target.guess(y if target.kind == "tokens" else problem.y[problem.split.train])
    metric = default_metric(target)
    own, blind = metric.score(y, outputs), metric.score(y, np.broadcast_to(guess, outputs.shape))
    knows = own < (0.9 if suggests and len(rows) >= 64 else 0.4) * blind
    if suggests and target.kind == "classes":  # an overfitted model's loss can be high while its answers are right
        right = int((outputs.argmax(1) == y).sum())
        # A fresh head errs by whole classes, so it can beat chance by luck. Its loss then stays near a guess's.
        luck = guess.max() if own > 1.2 * blind else (1 + guess.max()) / 2
        knows |= bdtrc(right - 1, len(rows), luck) < 3e-5  # the probability of so many right answers
    return f"{metric.label} {own:.3g}, against {blind:.3g} for a guess" if knows else None


def head_of(model: nn.Module, found: Trace) -> nn.Linear | None:
    """The last layer, if it can take in a scale: it serves nothing else, and at most a ReLU follows it."""
    ends_in_linear = found.output.op == "linear" or found.output.rectified
    if found.head is None or not ends_in_linear or found.calls[found.head] != 1:
        return None
    head = model.get_submodule(found.head)
    if type(head) is not nn.Linear or not isinstance(head.weight, nn.Parameter) or not head.weight.requires_grad:
        return None
    return head if sum(p is head.weight for _, p in model.named_parameters(remove_duplicate=False)) == 1 else None


def _with_target_scale(
    loss: Loss, y: np.ndarray, model: nn.Module, found: Trace, output: Tensor, *, fresh: bool
) -> Loss:
    """Let the model learn targets of ordinary size, unless they are so already or its outputs are in their units."""
    head = head_of(model, found)
    head = head if head is not None and head.out_features in (1, loss.n_logits) else None
    axis = 0 if head is not None and head.out_features == loss.n_logits else None
    shift, scale = y.mean(axis), np.where(y.std(axis) > 0, y.std(axis), 1)
    if ((scale > 0.5) & (scale < 2) & (np.abs(shift) < scale)).all():
        return loss
    if head is not None and (head.bias is None or found.output.rectified):  # no shift could be folded in
        shift, scale = 0 * shift, np.hypot(shift, scale)
    unit = float(np.mean(scale**2)) if loss.own is None else 1.0
    in_units = not fresh and float((output.mean() - y.mean()).abs()) < y.std() < 10 * float(output.std())
    if head is None or in_units:
        return replace(loss, unit=unit)
    shift, scale = (np.broadcast_to(v, loss.target.shape).ravel().tolist() for v in (shift, scale))
    return replace(loss, unit=unit, call_spec=replace(loss.call_spec, shift=shift, scale=scale))


def _as_long_as(output: Tensor, y: np.ndarray, loss: Loss) -> np.ndarray:
    """Per-token targets are padded to the longest of all rows, and outputs only to the longest in their batch."""
    is_padded = loss.target.kind == "tokens" and loss.target.shape
    return y[:, : output.shape[2 if loss.call_spec.classes_first else 1]] if is_padded else y


def _try_loss(
    loss: Loss, problem: Problem, rows: Rows, labels: np.ndarray | None, output: Tensor, whole_error: str
) -> None:
    y = _as_long_as(output, problem.y[rows], loss)
    if labels is not None and not np.array_equal(loss.target.encode(labels).ravel(), y.ravel()):
        raise InputError(
            "The same rows get other targets each time they are read, so no score would repeat. Make the targets in "
            "the Dataset, not at random in the collate_fn, and pad them on the right. autoreg can search mixup for you."
        )
    weight = None if problem.weight is None else torch.from_numpy(problem.weight[rows]).to(output)
    try:
        value = loss(output.clone().requires_grad_(), loss.targets(y, output.device), weight)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"The loss fails on outputs of shape {list(output.shape)} and targets of shape {list(y.shape)}: "
            f"{type(error).__name__}: {error}. It must be a callable(output, target) that returns a tensor."
            + f" On the model's whole output it fails too: {whole_error}."
            * bool(whole_error)
        ) from error
    _check_value(value)


def _try_whole_loss(
    loss: WholeLoss, model: nn.Module, example: Example, block: Block, weight: Any, device: torch.device
) -> None:
    with in_mode(model, training=False):
        returned, made = example.call_spec.run(model, copied(block.inputs), example.step)
    weight = None if weight is None else example.call_spec.tensors(weight[block.rows], device)
    _check_value(loss(returned, block.target if made is None else made, weight, device))


def _check_value(value: Tensor) -> None:
    if not value.isfinite():
        raise InputError(f"The loss is {value.item()} before any training. Check that it suits the model's outputs.")
    if not value.requires_grad:
        raise InputError("The loss has no gradient. Compute it from the output with torch operations.")


def spread_of(inputs: Any, *, per_column: bool) -> Any:
    def spread(x: Any) -> Tensor | None:
        return None if not is_float(x) else x.std(0, correction=0) if per_column and x.ndim == 2 else x.std()

    return each(spread, inputs)
