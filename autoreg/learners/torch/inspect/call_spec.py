"""How to call the user's model, and how to read what it returns."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from autoreg.core.target import Target
from autoreg.data.inputs import each
from autoreg.data.streams import split_batch
from autoreg.learners.torch.inspect.returned import find_output, first_output, step_result, total_of

Link = Literal["none", "softmax", "sigmoid"]
_HOST = torch.device("cpu")


class Labelled(NamedTuple):
    """The inputs of a model that takes the target too."""

    inputs: Any
    target: Any


def unlabelled(inputs: Any) -> Any:
    return inputs.inputs if isinstance(inputs, Labelled) else inputs


@dataclass(frozen=True)
class CallSpec:
    """Everything needed to get outputs (see `Target`) from a model and its inputs. It is plain data."""

    dtype: str = "float32"
    integers: Literal["long", "kept", "float"] = "long"
    """What the model needs integer inputs to be."""
    apart: bool = True
    """Whether several inputs go in as separate arguments, and not as one tuple or mapping."""
    keys: list[str] = field(default_factory=list)
    """The entries of a mapping that the model takes, if not all."""
    by_place: bool = False
    """Whether they go in by position, because its arguments have other names."""
    link: Link = "none"
    """What the model itself ends in. A log-softmax counts as none, since it gives valid logits."""
    classes_first: bool = False
    """Whether per-token outputs are (rows, classes, ...)."""
    n_logits: int = 1
    """The number of outputs for one row."""
    rows_at_once: int = 256
    """How many rows to predict in one pass."""
    shift: list[float] = field(default_factory=list)
    scale: list[float] = field(default_factory=list)
    """While training, the model learns (target - shift) / scale. Export folds both into its last layer."""
    draws: bool = False
    """Whether the model draws random numbers in eval mode too."""
    n_inputs: int = 0
    """How many of a batch's parts the model takes, if the rest are targets."""
    target_name: str = ""
    """The argument, or the entry of a whole batch, in which the model takes the target for its own loss."""
    needs_target: Literal["no", "shape", "values"] = "no"
    """What it needs of the target in order to predict."""
    column: bool = False
    """Whether a target of shape (N,) must be given as (N, 1)."""
    predicts: bool = True
    """False for a model that returns nothing with a row for each input, such as only its loss."""
    on_host: list[str] = field(default_factory=list)
    """The paths of the inputs that the model needs on the CPU, such as the lengths for `pack_padded_sequence`."""

    @property
    def float_type(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    def ways_to_call(self, model: nn.Module, inputs: Any) -> list["CallSpec"]:
        """Those that the model's signature allows, the likeliest first."""
        arguments = inspect.signature(model.forward).parameters
        takes_any = any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in arguments.values())
        apart, whole = replace(self, apart=True), replace(self, apart=False)
        required = [name for name, each in arguments.items() if each.default is each.empty]
        if type(inputs) is tuple:
            ways = [apart, whole] if takes_any or len(arguments) > 1 else [whole]
            return ways + [replace(apart, n_inputs=len(required))] * (0 < len(required) < len(inputs))
        if not isinstance(inputs, Mapping):
            return [whole]
        named = [key for key in inputs if key in arguments]
        tensors = [key for key, value in inputs.items() if isinstance(value, Tensor)]
        ways = [apart] if takes_any or len(named) == len(inputs) else []
        ways += [replace(apart, keys=named)] if 0 < len(named) < len(inputs) else []
        ways += [replace(apart, keys=tensors, by_place=True)] if not named and len(tensors) == len(required) else []
        return [whole, *ways] if not named else [*ways, whole]

    def arguments(self, inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if not self.apart or not (isinstance(inputs, Mapping) or type(inputs) is tuple):
            return (inputs,), {}
        if not isinstance(inputs, Mapping):
            return inputs[: self.n_inputs or None], {}
        taken = {key: inputs[key] for key in self.keys or inputs}
        return (tuple(taken.values()), {}) if self.by_place else ((), taken)

    def tensors(self, inputs: Any, device: torch.device) -> Any:
        """Inputs on the device, in the types that the model takes. Anything but arrays passes through."""
        if self.on_host and type(inputs) is not Labelled:
            free = replace(self, on_host=[])
            return map_paths(lambda path, part: free.tensors(part, _HOST if path in self.on_host else device), inputs)

        def convert(part: Any) -> Any:
            if isinstance(part, list):
                return [self.tensors(item, device) for item in part]
            if isinstance(part, np.ndarray):
                part = torch.from_numpy(np.require(part, requirements=["C", "W"]))
            if not isinstance(part, Tensor):
                return part
            if device.type != "cpu" and part.is_pinned():
                part = part.to(device, self.float_type if part.dtype == torch.float64 else None, non_blocking=True)
            if part.is_floating_point() or self.integers == "float":
                return part.to(device, self.float_type)
            return part.to(device, torch.int64 if self.integers == "long" and part.dtype != torch.bool else None)

        if isinstance(inputs, nn.utils.rnn.PackedSequence):  # its batch sizes must stay on the CPU
            return inputs._replace(data=convert(inputs.data)).to(device)  # type: ignore[arg-type]
        if isinstance(inputs, Labelled):
            return Labelled(self.tensors(inputs.inputs, device), self.target_tensors(inputs.target, device))
        return each(convert, inputs)

    def target_tensors(self, target: Any, device: torch.device) -> Any:
        """A batch's target on the device, in the form that the user gave it."""
        target = replace(self, integers="long", on_host=[]).tensors(target, device)
        return target[:, None] if self.column and isinstance(target, Tensor) and target.ndim == 1 else target

    def split(self, batch: Any, device: torch.device, *, own_step: bool) -> tuple[Any, Any]:
        """What to call the model, or the user's step, on; and the target."""
        if own_step:
            converted = self.tensors(batch, device)
            # The step may rely on the user's own kind of mapping, such as one with attributes.
            is_special = isinstance(batch, Mapping) and type(batch) is not dict
            return type(batch)(converted) if is_special else converted, None
        inputs, target = split_batch(batch)
        if target is None and isinstance(inputs, tuple | list) and len(inputs) == 1:  # as TensorDataset(x) gives
            inputs = inputs[0]
        if self.n_inputs and type(inputs) is tuple:
            inputs, target = inputs[: self.n_inputs], (*inputs[self.n_inputs :], target)
        inputs, target = self.tensors(inputs, device), self.target_tensors(target, device)
        return Labelled(inputs, target) if self.target_name else inputs, target

    def forward(self, model: Callable[..., Any], inputs: Any) -> Any:
        if isinstance(inputs, Tensor):
            return model(inputs)
        inputs, extra = (inputs.inputs, {self.target_name: inputs.target}) if type(inputs) is Labelled else (inputs, {})
        if isinstance(inputs, Mapping) and not self.apart:
            return model({**inputs, **extra} if extra else inputs)
        args, kwargs = self.arguments(inputs)
        return model(*args, **kwargs, **extra)

    def run(self, model: nn.Module, inputs: Any, step: Callable[..., Any] | None) -> tuple[Any, Any]:
        """All that the model returns, and the target if the user's `step` makes one. Then `inputs` is a whole batch."""
        return step_result(step(model, inputs)) if step else (self.forward(model, inputs), None)

    def predictions(self, model: nn.Module, inputs: Any, returned: Any) -> Tensor:
        """Those in what the model returned for `inputs`."""
        if not self.predicts:
            return total_of(returned)
        if type(inputs) is not Labelled:
            return first_output(returned)
        if (output := find_output(returned)) is None:  # given the target, it returns only its loss
            return first_output(self.forward(model, inputs.inputs))
        shape: tuple[int, ...] = getattr(inputs.target, "shape", ())
        is_flattened = len(shape) > 1 and output.ndim == 2 and len(output) == inputs.target.numel() != shape[0]
        return output.reshape(*shape, -1) if is_flattened else output

    def call(self, model: nn.Module, inputs: Any, step: Callable[..., Any] | None = None) -> Tensor:
        """The model's predictions. With the user's `step`, `inputs` is a whole batch."""
        return self.predictions(model, inputs, self.run(model, inputs, step)[0])

    def logits(self, output: Tensor, target: Target) -> Tensor:
        """A classifier's output as logits, with the classes last."""
        if target.kind == "tokens":
            output = output.movedim(1, -1) if self.classes_first else output
        elif output.ndim != 2:
            output = output.reshape(-1, self.n_logits)  # a model that squeezes a batch of one loses the rows' axis
        if self.link == "softmax":
            return output.clamp_min(1e-30).log()
        return output.logit(1e-7) if self.link == "sigmoid" else output

    def in_units(self, output: Tensor, target: Target) -> Tensor:
        """A regressor's output in the target's shape and units."""
        output = output.reshape(-1, *target.shape)
        if not self.scale:
            return output
        scale, shift = (output.new_tensor(each).view(target.shape) for each in (self.scale, self.shift))
        return output * scale + shift

    def outputs(self, output: Tensor, target: Target) -> np.ndarray:
        target = target.predicted
        # Double precision keeps small probabilities and large targets; per-token outputs are too big for it.
        output = output.detach().cpu().to(torch.float32 if target.kind in ("tokens", "custom") else torch.float64)
        if target.kind == "custom":
            return output.numpy()
        if target.kind == "regression":
            return self.in_units(output, target).numpy()
        logits = self.logits(output, target)
        if target.kind == "multilabel":
            return logits.sigmoid().reshape(-1, *target.shape).numpy()
        if logits.shape[-1] == 1:
            logits = torch.cat([torch.zeros_like(logits), logits], -1)
        return logits.softmax(-1).numpy()

    def raw(self, outputs: np.ndarray, target: Target) -> Tensor:
        """Model outputs that would give these `outputs`, for the user's own loss."""
        values = torch.tensor(outputs, device=_HOST)
        if target.kind == "classes" and self.n_logits == 1:
            values = values[:, 1:]
        if target.is_classification and self.link == "none":
            is_binary = target.kind == "multilabel" or self.n_logits == 1
            values = values.logit(1e-12) if is_binary else values.clamp_min(1e-30).log()
        return (values.movedim(-1, 1) if self.classes_first else values).to(self.float_type)


def map_paths(function: Callable[[str, Any], Any], inputs: Any, path: str = "") -> Any:
    """Apply `function` to each part and its path, such as "/0/lengths", keeping the structure."""
    if isinstance(inputs, Mapping):
        return {key: map_paths(function, part, f"{path}/{key}") for key, part in inputs.items()}
    if not isinstance(inputs, list | tuple) or isinstance(inputs, nn.utils.rnn.PackedSequence):
        return function(path, inputs)
    parts = [map_paths(function, part, f"{path}/{place}") for place, part in enumerate(inputs)]
    return inputs._make(parts) if hasattr(inputs, "_make") else type(inputs)(parts)


def copied(inputs: Any) -> Any:
    """For a model that may change its input in place."""
    return inputs.clone() if isinstance(inputs, Tensor) else tree_map_only(Tensor, Tensor.clone, inputs)


def join_outputs(batches: list[np.ndarray], length: int | None = None) -> np.ndarray:
    """One array from batches of outputs. Sequences are padded to `length`, or to the longest."""
    if batches[0].ndim < 3:
        return batches[0] if len(batches) == 1 else np.concatenate(batches)
    length = length or max(batch.shape[1] for batch in batches)
    joined = np.zeros((sum(map(len, batches)), length, *batches[0].shape[2:]), batches[0].dtype)
    for start, batch in zip(np.cumsum([0, *map(len, batches)]), batches, strict=False):
        joined[start : start + len(batch), : batch.shape[1]] = batch
    return joined


def is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


@dataclass(frozen=True)
class Form:
    """The shape of a call to the model, and of its result. It is plain data."""

    arguments: list[str]
    keywords: bool
    key: str | int | None
    """Where the predictions stand in the result, if it is not a bare tensor."""
    attribute: bool
    """Whether `key` names an attribute."""
    label_type: str
    label_shape: list[int]
    """Of the targets that the user's `step`, or a model with its own loss, is given. -1 is as long as the inputs."""
