"""How to call the user's model, and how to read what it returns."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from autoreg.data.inputs import each
from autoreg.data.targets import Target
from autoreg.errors import InputError

Link = Literal["none", "softmax", "sigmoid"]
_OUTPUT_KEYS = ("logits", "output", "out", "prediction", "predictions", "pred", "y_hat")


def output_key(returned: Any) -> str | int:
    """Where the predictions stand in a forward pass's result: a key, an attribute's name or an index."""
    if isinstance(getattr(returned, "logits", None), Tensor):
        return "logits"
    if isinstance(returned, Mapping):
        keys: list[Any] = [*(key for key in _OUTPUT_KEYS if key in returned), *returned]
    else:
        keys = list(range(len(returned))) if isinstance(returned, tuple | list) else []
    for key in keys:
        if isinstance(returned[key], Tensor) and returned[key].ndim > 0:
            return key
    raise InputError(
        f"The model returned {type(returned).__name__}, with no tensor of predictions in it. "
        "Pass Training(step=...), a function of (model, batch) that returns (output, target)."
    )


def first_output(returned: Any) -> Tensor:
    if isinstance(returned, Tensor):
        return returned
    key = output_key(returned)
    return returned[key] if isinstance(returned, Mapping) or isinstance(key, int) else getattr(returned, key)


def step_result(returned: Any) -> tuple[Tensor, Any]:
    if not isinstance(returned, tuple | list) or len(returned) != 2 or getattr(returned[0], "ndim", None) == 0:
        raise InputError(
            "Training(step=...) must return (output, target), not a loss. Pass that as Training(loss=...)."
        )
    return first_output(returned[0]), returned[1]


@dataclass(frozen=True)
class Convention:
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

    @property
    def float_type(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    def ways_to_call(self, model: nn.Module, inputs: Any) -> list["Convention"]:
        """Those that the model's signature allows, the likeliest first."""
        arguments = inspect.signature(model.forward).parameters
        takes_any = any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in arguments.values())
        apart, whole = replace(self, apart=True), replace(self, apart=False)
        if not isinstance(inputs, Mapping):
            return [apart, whole] if type(inputs) is tuple and (takes_any or len(arguments) > 1) else [whole]
        named = [key for key in inputs if key in arguments]
        required = [name for name, each in arguments.items() if each.default is each.empty]
        tensors = [key for key, value in inputs.items() if isinstance(value, Tensor)]
        ways = [apart] if takes_any or len(named) == len(inputs) else []
        ways += [replace(apart, keys=named)] if 0 < len(named) < len(inputs) else []
        ways += [replace(apart, keys=tensors, by_place=True)] if not named and len(tensors) == len(required) else []
        return [whole, *ways] if not named else [*ways, whole]

    def arguments(self, inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if not self.apart or not (isinstance(inputs, Mapping) or type(inputs) is tuple):
            return (inputs,), {}
        if not isinstance(inputs, Mapping):
            return inputs, {}
        taken = {key: inputs[key] for key in self.keys or inputs}
        return (tuple(taken.values()), {}) if self.by_place else ((), taken)

    def tensors(self, inputs: Any, device: torch.device) -> Any:
        """Inputs on the device, in the types that the model takes. Anything but arrays passes through."""

        def convert(part: Any) -> Any:
            if isinstance(part, list):
                return [self.tensors(item, device) for item in part]
            if isinstance(part, np.ndarray):
                part = torch.from_numpy(np.require(part, requirements=["C", "W"]))
            if not isinstance(part, Tensor):
                return part
            if part.is_floating_point() or self.integers == "float":
                return part.to(device, self.float_type)
            return part.to(device, torch.int64 if self.integers == "long" and part.dtype != torch.bool else None)

        if isinstance(inputs, nn.utils.rnn.PackedSequence):  # its batch sizes must stay on the CPU
            return inputs._replace(data=convert(inputs.data)).to(device)  # type: ignore[arg-type]
        return each(convert, inputs)

    def forward(self, model: Callable[..., Any], inputs: Any) -> Any:
        if isinstance(inputs, Tensor):
            return model(inputs)
        args, kwargs = self.arguments(inputs)
        return model(*args, **kwargs)

    def call(self, model: nn.Module, inputs: Any, step: Callable[..., Any] | None = None) -> Tensor:
        """The model's predictions. With the user's `step`, `inputs` is a whole batch."""
        return step_result(step(model, inputs))[0] if step else first_output(self.forward(model, inputs))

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
        return output * output.new_tensor(self.scale).view(target.shape) + output.new_tensor(self.shift).view(
            target.shape
        )

    def outputs(self, output: Tensor, target: Target) -> np.ndarray:
        # Double precision keeps small probabilities and large targets; per-token outputs are too big for it.
        output = output.detach().to("cpu", torch.float32 if target.kind in ("tokens", "custom") else torch.float64)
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
        values = torch.tensor(outputs)
        if target.kind == "classes" and self.n_logits == 1:
            values = values[:, 1:]
        if target.is_classification and self.link == "none":
            values = (
                values.logit(1e-12)
                if target.kind == "multilabel" or self.n_logits == 1
                else values.clamp_min(1e-30).log()
            )
        return (values.movedim(-1, 1) if self.classes_first else values).to(self.float_type)


def copied(inputs: Any) -> Any:
    """For a model that may change its input in place."""
    return tree_map_only(Tensor, Tensor.clone, inputs)


def join_outputs(batches: list[np.ndarray], length: int | None = None) -> np.ndarray:
    """One array from batches of outputs. Sequences are padded to `length`, or to the longest."""
    if batches[0].ndim < 3:
        return batches[0] if len(batches) == 1 else np.concatenate(batches)
    length = length or max(batch.shape[1] for batch in batches)
    joined = np.zeros((sum(map(len, batches)), length, *batches[0].shape[2:]), batches[0].dtype)
    for start, batch in zip(np.cumsum([0, *map(len, batches)]), batches, strict=False):
        joined[start : start + len(batch), : batch.shape[1]] = batch
    return joined
