"""Run a model and a loss on a few rows, as the user's own loop would, to see what they do."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from autoreg.core.device import gradients_in_eval_mode, is_misplaced
from autoreg.core.errors import InputError
from autoreg.core.randomness import private_randomness
from autoreg.data.inputs import Rows
from autoreg.learners.torch.inspect.alignment import NoBroadcasting
from autoreg.learners.torch.inspect.call_spec import CallSpec, Labelled, copied, unlabelled
from autoreg.learners.torch.inspect.init import in_mode
from autoreg.learners.torch.inspect.returned import find_output

LossFunction = Callable[[Any, Any], Tensor]


class Misplaced(InputError):
    """The user's code needs a tensor on another device. This must not pass for a wrong way to call it."""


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
    seed: int
    given: nn.Module | None
    """The user's own model, of which `model` is a copy."""
    device: torch.device

    def run(self, call_spec: CallSpec, *, training: bool = False, blank: bool = False) -> Pass:
        """A pass that draws the same random numbers each time, and leaves the model's buffers as they were."""
        buffers = [(each, each.clone()) for each in self.model.buffers() if training]
        try:
            with (
                private_randomness(self.seed),
                in_mode(self.model, training=training),
                gradients_in_eval_mode(self.device),
            ):
                batch = copied(self.read(self.rows))
                inputs, target = call_spec.split(batch, self.device, own_step=self.step is not None)
                given = Labelled(inputs.inputs, torch.zeros_like(target)) if blank else inputs
                returned, made = call_spec.run(self.model, given, self.step)
                has_output = find_output(returned) is not None or call_spec.needs_target == "no"
                output = call_spec.predictions(self.model, given, returned) if has_output else None
        except Exception as error:
            self._check_devices(error)
            raise
        finally:
            for buffer, values in buffers:
                buffer.data.copy_(values)  # unseen by autograd, which may have saved the buffer
        has_rows = output is not None and call_spec.predicts
        return Pass(unlabelled(inputs), returned, made if self.step else target, output if has_rows else None)

    def loss(
        self, call_spec: CallSpec, function: LossFunction, *, training: bool = False, strict: bool = False
    ) -> Tensor | None:
        """None if it fails. With `strict`, also if it broadcasts a target against a column."""
        check = NoBroadcasting(len(self.rows)) if strict else nullcontext()
        try:
            with private_randomness(self.seed), warnings.catch_warnings(action="ignore"):
                with check if call_spec.target_name else nullcontext():
                    done = self.run(call_spec, training=training)
                with check:
                    value = function(done.returned, done.target)
        except Misplaced:
            raise
        except Exception as error:
            self._check_devices(error)
            return None
        return value if isinstance(value, Tensor) else None

    def _check_devices(self, error: Exception) -> None:
        if isinstance(error, RuntimeError | TypeError | ValueError) and is_misplaced(error, self.device):
            raise Misplaced(
                f"With its weights and inputs on {self.device}, your model, loss or step fails: "
                f"{type(error).__name__}: {error}\n"
                "Make its own tensors on the device of its inputs, or pass the device= that they are on."
            ) from error
