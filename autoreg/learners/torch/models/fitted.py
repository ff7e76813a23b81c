"""A trained PyTorch model, or a blend of several, apart from any data."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import fx, nn

from autoreg.core.device import working_on
from autoreg.core.errors import InputError
from autoreg.core.randomness import private_randomness
from autoreg.core.target import Target
from autoreg.data.datasets import batches_in_order
from autoreg.data.gather import is_dataset
from autoreg.data.inputs import (
    Selection,
    as_array,
    as_inputs,
    check_finite,
    count,
    densify,
    each,
    is_frame,
    leaves,
    take,
)
from autoreg.data.streams import split_batch
from autoreg.learners.torch.inspect.call_spec import CallSpec, Form, Labelled, copied, join_outputs
from autoreg.learners.torch.inspect.feed import Feed, in_order
from autoreg.learners.torch.inspect.init import in_mode


@dataclass(frozen=True)
class FittedNetwork:
    members: Sequence[nn.Module]
    structures: Sequence[dict[str, Any]]
    """For each member, the parameters that made it differ from the user's model."""
    call_spec: CallSpec
    target: Target
    form: Form
    step: Callable[..., Any] | None = None

    @cached_property
    def model(self) -> nn.Module:
        if len(self.members) == 1:
            return self.members[0]
        return (nn.ModuleList(self.members) if self.step else self._blend()).eval()

    def outputs(self, inputs: Any) -> np.ndarray:
        if not self.call_spec.predicts:
            raise InputError("This model returns no predictions with a row for each input. Call result.model yourself.")
        device = next(self.members[0].parameters()).device
        try:
            with ExitStack() as modes, torch.no_grad():
                modes.enter_context(working_on(device))
                if self.call_spec.draws or isinstance(inputs, Selection) or is_dataset(inputs):
                    modes.enter_context(private_randomness(0))
                for member in self.members:
                    modes.enter_context(in_mode(member, training=False))
                if isinstance(inputs, Selection):
                    feed = Feed(inputs.stream, self.call_spec, device, own_step=bool(self.step))
                    pieces = [(each.rows, self._outputs(each.inputs, device)) for each in feed.blocks(inputs.rows, 64)]
                    return in_order(pieces, inputs.rows, join_outputs)
                if not is_dataset(inputs):
                    return join_outputs([self._outputs(batch, device) for batch in self._batches(inputs)])
                pieces = [
                    (rows, self._outputs(self._inputs(batch), device)) for batch, rows in batches_in_order(inputs)
                ]
                return in_order(pieces, np.arange(sum(len(rows) for rows, _ in pieces)), join_outputs)
        except InputError:
            raise
        except (RuntimeError, IndexError, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"The model cannot take these inputs: {error}. Give them as it got them in training: after your "
                "transforms or tokenizer, and with the rows first (x[None] for one row)."
            ) from error

    def _outputs(self, batch: Any, device: torch.device) -> np.ndarray:
        call_spec, tensors = self.call_spec, self.call_spec.tensors(batch, device)

        def of(member: nn.Module) -> np.ndarray:
            return call_spec.outputs(call_spec.call(member, copied(tensors), self.step), self.target)

        return np.divide(sum(map(of, self.members)), len(self.members))

    def _inputs(self, batch: Any) -> Any:
        """What the model takes of a loader's batch."""
        if self.step:
            return batch
        if isinstance(batch, list) and len(batch) == len(self.form.arguments) and not self.form.keywords:
            return self._with_target(batch[0] if len(batch) == 1 else tuple(batch), None)  # there is no target
        return self._with_target(*split_batch(batch))

    def _with_target(self, inputs: Any, target: Any) -> Any:
        """Some models that compute their own loss must be given a target even to predict."""
        if self.call_spec.needs_target == "no":
            return inputs
        if target is None and self.call_spec.needs_target == "values":
            raise InputError(
                "This model's outputs depend on the targets, as a decoder's do. Pass rows that have them, or call "
                "result.model yourself, for example its generate method."
            )
        if target is None:
            like = leaves(inputs)[0].shape
            shape = [like[axis] if size < 0 else size for axis, size in enumerate(self.form.label_shape, 1)]
            target = np.zeros((like[0], *shape), self.form.label_type)
        return Labelled(inputs, target)

    def _batches(self, inputs: Any) -> Iterator[Any]:
        inputs = as_array(inputs) if is_frame(inputs) else as_inputs(inputs)
        inputs, target = split_batch(inputs) if isinstance(inputs, Mapping) and not self.step else (inputs, None)
        check_finite(inputs)
        for start in range(0, max(1, count(inputs)), self.call_spec.rows_at_once):
            rows = slice(start, start + self.call_spec.rows_at_once)
            batch = each(densify, take(inputs, rows))
            if not self.step:
                batch = self._with_target(batch, None if target is None else take(target, rows))
            elif self.form.label_type and len(leaves(batch)) == len(self.form.arguments):
                batch = batch, np.zeros((count(batch), *self.form.label_shape), self.form.label_type)
            elif self.form.arguments and isinstance(batch, np.ndarray):
                # The step would take its first row for the first part of a batch.
                raise InputError(
                    "Your step takes batches of several parts. Pass a Dataset like the one it learned from."
                )
            yield batch

    def _blend(self) -> nn.Module:
        """The mean of the members' predictions as a graph of torch's own operations, which runs without autoreg."""
        form, graph = self.form, fx.Graph()
        tracer = fx.proxy.GraphAppendingTracer(graph)
        given: list[Any] = [graph.placeholder(name) for name in form.arguments]
        args, kwargs = ((), dict(zip(form.arguments, given, strict=True))) if form.keywords else (tuple(given), {})
        members = {f"member_{i}": member for i, member in enumerate(self.members)}
        outputs: list[Any] = [fx.Proxy(graph.call_module(name, args, kwargs), tracer) for name in members]
        if form.key is not None:
            outputs = [getattr(output, str(form.key)) if form.attribute else output[form.key] for output in outputs]
        stacked = torch.stack(outputs)
        if not self.target.is_classification or self.call_spec.link != "none":
            blend = stacked.mean(0)
        elif self.target.kind == "multilabel" or self.call_spec.n_logits == 1:
            blend = stacked.sigmoid().mean(0).logit(1e-7)
        else:
            blend = stacked.log_softmax(2 if self.call_spec.classes_first else -1).logsumexp(0) - math.log(len(members))
        graph.output(blend.node)  # type: ignore[attr-defined]
        return fx.GraphModule(members, graph, "Blend")
