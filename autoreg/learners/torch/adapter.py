"""Meet the user's network: copy it, find out how to call it, and check that it fits the data."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from autoreg.core.device import working_on
from autoreg.core.errors import InputError
from autoreg.core.options import Options
from autoreg.core.randomness import seed_all
from autoreg.data.datasets import join_labels
from autoreg.data.inputs import Rows, as_array, check_finite, densify, each, leaves, take
from autoreg.data.problem import Problem
from autoreg.data.streams import Stream, split_batch
from autoreg.data.tables.level_means import Supervision
from autoreg.data.targets import Hint, infer_target
from autoreg.learners.protocol import Learner
from autoreg.learners.torch.inspect.call_spec import CallSpec, copied
from autoreg.learners.torch.inspect.criterion import find_criterion
from autoreg.learners.torch.inspect.feed import Feed, in_order
from autoreg.learners.torch.inspect.first_call import CallFailed, find_call_spec
from autoreg.learners.torch.inspect.init import BatchNorm, clone, unwrapped
from autoreg.learners.torch.inspect.losses import takes_one_class, task_of
from autoreg.learners.torch.inspect.probe import PROBE_ROWS, Probe, make_probe, sums_to_one
from autoreg.learners.torch.inspect.returned import first_output, step_result
from autoreg.learners.torch.learner import TorchLearner, torch_scope
from autoreg.learners.torch.models.factory import Builder, to_working_type, working_copy
from autoreg.learners.torch.models.mlp import SAMPLE_ROWS, mlp
from autoreg.learners.torch.placement import CPU, FailsOnDevice, Placement, failure_on
from autoreg.learners.torch.trial_pass import Misplaced, Trial

_MOST_OUTPUTS_IN_A_ROW = 250_000
_TOKENISED = '(tokenizer(texts, padding=True, truncation=True, return_tensors="pt"), labels)'
_STEP = "Training(step=...), a function of (model, batch) that returns (output, target)"
_BUILDER_EXAMPLE = """
    def build(n_features, n_outputs):
        return nn.Sequential(nn.Linear(n_features, 128), nn.ReLU(), nn.Linear(128, n_outputs))

    autoreg.tune(build, data)"""


class TorchAdapter:
    def __init__(self, model: Any, options: Options) -> None:
        self.is_builtin = isinstance(model, str)
        # The built-in network is always fresh, and a reset would wipe the scales of its encoding.
        self.options = replace(options, weights="auto") if self.is_builtin else options
        self.training = options.training
        self.own_step = self.training.step is not None
        self.ignore_index = getattr(self.training.loss, "ignore_index", -100)
        self.given = model if isinstance(model, nn.Module) else None
        self.builder = None if self.given is not None else Builder.of(mlp if self.is_builtin else model, options.space)
        self.placement = Placement(options, self.given)
        self.encoded = False
        self.awaits_task = False
        """Whether the builder is still to be told the number of outputs."""

    @contextmanager
    def scope(self, cores: int) -> Iterator[None]:
        with torch_scope(cores), working_on(self.placement.first):
            yield

    def fit_preprocessor(self, frame: Any, rows: Rows, supervision: Supervision) -> Any:
        from autoreg.data.tables.encoding import fit_encoder

        return fit_encoder(frame, rows, supervision)

    def inspect(self, inputs: Any, labels: np.ndarray, rows: Rows, *, encoded: bool) -> tuple[Any, np.ndarray, Hint]:
        self.encoded = encoded
        self._inspected = inputs, labels, rows
        return self.placement.run(partial(self._inspect, *self._inspected))

    def _inspect(self, inputs: Any, labels: np.ndarray, rows: Rows) -> tuple[Any, np.ndarray, Hint]:
        if not isinstance(inputs, Stream):
            inputs = each(_numeric, inputs)
            check_finite(inputs)
            inputs = (
                Stream.of_arrays(inputs, _numeric(labels, "With Training(step=...), y")) if self.own_step else inputs
            )
        hint = Hint(task_of(self.training.loss), None, self.training.loss is not None, self.ignore_index)
        self.awaits_task = bool(self.builder and self.builder.needs("n_outputs"))
        if not self.awaits_task:
            output = self._meet(inputs, labels, rows, None)
        elif self.is_builtin and self.training.loss is None:
            return inputs, labels, hint
        else:  # it is built for the likeliest task, to see its loss
            try:
                output = self._meet(inputs, labels, rows, infer_target(labels, None, None, hint).n_outputs)
            except Misplaced:
                raise
            except InputError:  # raised again, unless the user's own `task` mends it
                return inputs, labels, hint
            if not (self.criterion.whole or self.call_spec.target_name):
                return inputs, labels, replace(hint, summed=self.criterion.summed)
            self.awaits_task = False
        criterion, usual = self.criterion, self.criterion.usual
        if not isinstance(inputs, Stream) and (criterion.whole or self.call_spec.target_name):
            inputs = Stream.of_arrays(inputs, _as_numbers(labels))
        hint = replace(hint, summed=criterion.summed)
        if criterion.opaque and usual is None:
            return inputs, labels, self._by_loss(replace(hint, aligned=False))

        if self.own_step:
            labels = self._step_targets(inputs, labels, rows)
        elif not isinstance(inputs, Stream) and _is_one_hot(labels, output):
            labels = labels.argmax(1) if takes_one_class(self.training.loss) or sums_to_one(output) else labels
        hint = replace(hint, shape=self._output_shape(inputs, labels, rows, output))
        if usual is None:
            return inputs, labels, hint
        if usual.class_axis and usual.ignore_index != self.ignore_index:  # batches were joined with the latter
            labels = np.where(labels == self.ignore_index, usual.ignore_index, labels)
        hint = replace(hint, task=usual.task, ignore_index=usual.ignore_index, shift=usual.shift)
        if criterion.whole is None:
            return inputs, labels, hint
        # A masked language model's labels are drawn anew for each batch, and a large vocabulary would fill the memory.
        needs_outputs = self.options.metric is not None or self.options.ensemble > 1 or self.options.incumbent
        is_small = needs_outputs or math.prod(hint.shape or ()) <= _MOST_OUTPUTS_IN_A_ROW
        measurable = bool(is_small) and (self.own_step or self._labels_repeat(inputs, labels, rows))
        if criterion.opaque or not measurable:
            hint = self._by_loss(replace(hint, measurable=measurable))
        return inputs, labels, hint

    def learner(self, problem: Problem) -> Learner:
        placement, inspect_again = self.placement, partial(self._inspect, *self._inspected)
        probe = placement.run(partial(self._probe, problem), inspect_again).sized_for(placement.first)
        if self.builder:
            afresh = self.options.weights == "reset"
            prepare = partial(working_copy, example=probe.example, device=probe.device, afresh=afresh)
            self.builder = replace(self.builder, prepare=prepare)
        home, dtype = self.home
        if placement.probed_on != CPU and failure_on(probe, home):  # its code names the device, so it must stay there
            home = probe.device
        given = None if self.given is None else unwrapped(self.given)
        notes = (*self.criterion.notes, *self._loader_notes(problem), *placement.notes)
        with working_on(placement.first):
            return TorchLearner(
                probe, self.builder, problem, self.options, placement.devices, (home, dtype), given, notes
            )

    def _probe(self, problem: Problem) -> Probe:
        if self.awaits_task:
            self._meet(problem.inputs, problem.y, problem.split.train, problem.target.n_outputs)
            if self.criterion.whole or self.call_spec.target_name:
                raise InputError(
                    "This model's loss decides what its outputs mean, so n_outputs cannot be inferred from the target. "
                    "Remove that argument from the builder."
                )
        if self.options.ensemble > 1 and self.call_spec.needs_target != "no":
            raise InputError("A model that needs the target in order to predict cannot be blended. Drop ensemble=.")
        probed_on, first = self.placement.probed_on, self.placement.first
        probe = make_probe(
            self.model, self.criterion, problem, self.options, probed_on, own_weights=not self.is_builtin
        )
        if first != CPU and (error := failure_on(probe, first)):
            raise FailsOnDevice(f"Training fails on {first}: {type(error).__name__}: {error}") from error
        return probe

    @property
    def call_spec(self) -> CallSpec:
        return self.criterion.call_spec

    def _loader_notes(self, problem: Problem) -> Iterator[str]:
        if (loader := problem.loader) is None:
            return
        if not loader.shuffle:
            yield "Your DataLoader does not shuffle, so neither does the baseline. The other trials do."
        size = self.training.batch_size or problem.batch_size
        leaves_one = size and len(problem.split.train) % size == 1 and not loader.drop_last
        if leaves_one and any(isinstance(module, BatchNorm) for module in self.model.modules()):
            yield "The last training batch would have one row, which BatchNorm cannot take, so it is not used alone."

    def _by_loss(self, hint: Hint) -> Hint:
        for name, is_given in {"ensemble": self.options.ensemble > 1, "incumbent": self.options.incumbent}.items():
            if is_given:
                raise InputError(
                    f"{name}= works on predictions, but this model's loss needs more than its predictions. "
                    f"Leave out {name}=."
                )
        return replace(hint, by_loss=True)

    def _output_shape(self, inputs: Any, labels: np.ndarray, rows: Rows, output: Tensor) -> tuple[int, ...]:
        """For one row. Sequences in a stream are padded batch by batch, and the labels to the longest of all."""
        if not (isinstance(inputs, Stream) and output.ndim == 3 and labels.ndim == 2):
            return tuple(output.shape[1:])
        classes_last = output.shape[1] == self._labels(inputs, _probe_rows(inputs, labels, rows)).shape[1]
        return (labels.shape[1], output.shape[2]) if classes_last else (output.shape[1], labels.shape[1])

    def _labels_repeat(self, stream: Stream, labels: np.ndarray, rows: Rows) -> bool:
        """Whether small batches have the labels that the first reading found."""
        blocks = Feed(stream, self.call_spec, CPU, own_step=False).blocks(rows[:32], 4)
        return labels.ndim == 1 or all(
            np.array_equal(as_array(block.target), labels[block.rows, : block.target.shape[1]]) for block in blocks
        )

    def _meet(self, inputs: Any, labels: np.ndarray, rows: Rows, n_outputs: int | None) -> Tensor:
        """Make the working copy, and find how to call it and its loss. Returns its output for a few rows."""
        seed_all(self.options.seed)
        if self.builder:
            self.builder = self._sized(self.builder, inputs, rows, n_outputs)
        rows = _probe_rows(inputs, labels, rows)
        self.model = unwrapped(self.builder({})) if self.builder else clone(unwrapped(self.given))  # type: ignore[arg-type]
        trainable = [p for p in self.model.parameters() if p.requires_grad]
        if not trainable:
            raise InputError(
                "The model has no trainable parameters. Unfreeze a layer, and keep layers in an nn.ModuleList, "
                "not a plain list."
            )
        if self.encoded and not self.own_step and getattr(self.model, "main_input_name", None) == "input_ids":
            raise InputError(f"{type(self.model).__name__} takes tokens, not a table. Pass {_TOKENISED}.")
        self.home = trainable[0].device, trainable[0].dtype
        device, loss = self.placement.probed_on, self.training.loss
        to_working_type(self.model, device)
        if isinstance(loss, nn.Module) and any(buffer.device != device for buffer in loss.buffers()):
            loss = copy.deepcopy(loss).to(device)

        read = partial(_batch, inputs, labels)
        trial = Trial(
            self.model, self.training.step, read, rows, self.ignore_index, self.options.seed, self.given, device
        )
        try:
            call_spec, notes = find_call_spec(trial, "float64" if self.home[1] == torch.float64 else "float32")
        except CallFailed as failure:
            raise self._failed(failure.__cause__, failure.inputs) from failure.__cause__
        criterion = find_criterion(trial, call_spec, loss)
        self.criterion = replace(criterion, notes=(*criterion.notes, *([] if self.training.loss else notes)))
        done = trial.run(self.call_spec)
        if done.target is None and not criterion.whole:
            raise InputError(
                "The batches have no target. Make each item (x, y) or a mapping with a 'labels' key, let the model "
                f"return its loss, or pass {_STEP}."
            )
        if done.output is None and not criterion.whole:
            raise InputError(
                f"For {len(rows)} rows the model gave an output of shape {tuple(first_output(done.returned).shape)}. "
                "Its first dimension must be the rows: check batch_first, and any view or reshape."
            )
        return torch.empty(0) if done.output is None else done.output.detach()

    def _sized(self, builder: Builder, inputs: Any, rows: Rows, n_outputs: int | None) -> Builder:
        feed = Feed(inputs, CallSpec(integers="float"), CPU, own_step=self.own_step)
        few = feed.sample(rows[:PROBE_ROWS]).inputs
        if self.is_builtin:
            if not torch.is_tensor(few) or few.ndim != 2 or self.own_step:
                raise InputError('"mlp" takes a table or a 2-D array of rows by features. Pass your own network.')
            most = SAMPLE_ROWS // (10 if feed.streams else 1)
            builder = replace(builder, make=mlp.fitted(feed.sample(rows[:: 1 + len(rows) // most]).inputs.numpy()))
        first = leaves(few)[0]
        sizes = {"n_features": first.shape[-1] if torch.is_tensor(first) else None, "n_outputs": n_outputs}
        return replace(builder, sizes={name: size for name, size in sizes.items() if builder.needs(name)})

    def _failed(self, error: BaseException | None, inputs: Any) -> InputError:
        shapes = each(
            lambda part: f"{part.dtype} {list(part.shape)}" if torch.is_tensor(part) else type(part).__name__, inputs
        )
        cause = f"The model's forward pass failed on a batch of {shapes}: {type(error).__name__}: {error}"
        if isinstance(error, NotImplementedError) and type(self.model).forward is nn.Module.forward:
            return InputError(f"{type(self.model).__name__} has no forward method. Give it one, or pass {_STEP}.")
        if isinstance(error, IndexError) and "index out of range in self" in str(error):
            return InputError(f"{cause}\nSome id is negative, or too large for its nn.Embedding. Enlarge the table.")
        if self.encoded:
            return InputError(
                f"{cause}\nThe table is {leaves(inputs)[0].shape[1]} columns wide once encoded. Give the model that "
                f"many inputs, or pass a builder and let autoreg size it:\n{_BUILDER_EXAMPLE}"
            )
        return InputError(
            f"{cause}\nCheck that the model takes inputs of this shape and type. If it needs a special call, pass "
            f"{_STEP}."
        )

    def _labels(self, stream: Stream, rows: Rows) -> np.ndarray:
        """The targets of one batch, as training would see them."""
        block = Feed(stream, self.call_spec, self.placement.probed_on, own_step=self.own_step).sample(rows)
        return self._step_target(block.inputs) if block.labels is None else block.labels

    def _step_target(self, batch: Any) -> np.ndarray:
        assert self.training.step is not None
        with torch.no_grad():
            return as_array(first_output(step_result(self.training.step(self.model, copied(batch)))[1]))

    def _step_targets(self, stream: Stream, labels: np.ndarray, rows: Rows) -> np.ndarray:
        """The targets that the user's step makes. Unless they are the batch's own labels, that takes a pass."""
        feed = Feed(stream, self.call_spec, self.placement.probed_on, own_step=True)
        model, self.model = self.model, clone(self.model).eval()
        try:
            batch = feed.sample(rows[:64]).inputs
            made, own = self._step_target(batch), split_batch(batch)[1]
            if not np.array_equal(made, self._step_target(batch), equal_nan=True):
                raise InputError(
                    "Your step makes other targets each time, so no score would repeat. Draw them in the Dataset."
                )
            if torch.is_tensor(own) and np.array_equal(as_array(own).ravel(), made.ravel()):
                return labels
            every = np.arange(len(labels))
            pieces = [(block.rows, self._step_target(block.inputs)) for block in feed.blocks(every, 64)]
        finally:
            self.model = model
        made = in_order(pieces, every, lambda batches: join_labels(batches, self.ignore_index))
        return made[:, 0] if made.shape[1:] == (1,) else made


def _probe_rows(inputs: Any, labels: np.ndarray, rows: Rows) -> Rows:
    """A few rows, with those that hold the extreme ids and labels.

    An embedding that is too small should fail now, and a label that the loss ignores should be met.
    """
    # The rows of a stream's batch come from one source.
    arrays = [labels[: inputs.sizes[0]]] if isinstance(inputs, Stream) else [*leaves(inputs), labels]
    ids = [array for array in arrays if array.dtype.kind in "iu"]
    extremes = [place // array[0].size for array in ids for place in (array.argmax(), array.argmin())]
    return np.array(list(dict.fromkeys([*extremes, *rows[:PROBE_ROWS]]))[:PROBE_ROWS])


def _batch(inputs: Any, labels: np.ndarray, rows: Rows) -> Any:
    """These rows as the user's loader would give them."""
    if not isinstance(inputs, Stream):
        return take(inputs, rows), torch.as_tensor(_as_numbers(labels[rows]), device=CPU)
    return next(inputs.read(rows, len(rows)))[0]


def _as_numbers(labels: np.ndarray) -> np.ndarray:
    """Text labels as the numbers of their classes."""
    return labels if labels.dtype.kind in "biuf" else np.unique(labels, return_inverse=True)[1]


def _is_one_hot(labels: np.ndarray, output: Tensor) -> bool:
    fits = labels.ndim == 2 and labels.shape[1:] == output.shape[1:] and labels.dtype.kind in "biuf"
    return bool(fits and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all())


def _numeric(array: Any, name: str = "x") -> np.ndarray:
    array = densify(array)
    if array.dtype.kind in "biuf":
        return array
    try:
        return array.astype(np.float32)
    except (ValueError, TypeError) as error:
        remedy = f"Pass a DataFrame to have text encoded or, for a language model, {_TOKENISED}."
        raise InputError(f"{name} must hold numbers ({error}). {remedy}") from error
