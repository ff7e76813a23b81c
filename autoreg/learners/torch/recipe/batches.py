"""The lines that load the user's rows, call the model on a batch, and compute its loss."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from autoreg.data.streams import LABEL_KEYS
from autoreg.learners.source import Script, block
from autoreg.learners.torch.inspect.call_spec import copied, unlabelled
from autoreg.learners.torch.inspect.criterion import OfFirstOutput
from autoreg.learners.torch.inspect.init import in_mode
from autoreg.learners.torch.inspect.losses import takes_one_class, task_of
from autoreg.learners.torch.inspect.probe import Probe
from autoreg.learners.torch.inspect.returned import Key, ReturnedLoss, output_key
from autoreg.learners.torch.train.forward import Task

_LOADER = '''\
def loader(rows, batch_size, shuffle=False, least=1):
    """`rows` is a Dataset, a DataLoader, or the arrays ({arrays}). A last batch needs `least` rows."""
    if isinstance(rows, tuple):
        rows = data.StackDataset({stacked})
    given = rows if isinstance(rows, data.DataLoader) else data.DataLoader(rows)
    if given.batch_size is None:  # it makes its own batches
        return given
    order = {{}}
    if not isinstance(given.dataset, data.IterableDataset):
        is_plain = type(given.sampler) is data.SequentialSampler
        order = {{"shuffle": shuffle}} if is_plain else {{"sampler": given.sampler}}
        order["drop_last"] = len(given.sampler) % batch_size < least < len(given.sampler)
    return data.DataLoader(given.dataset, batch_size, collate_fn=given.collate_fn, **order)'''
_ARRAY_LOADER = '''\
def loader(rows, batch_size, shuffle=False, least=1):
    """`rows` is a Dataset, or the arrays ({arrays}). A last batch needs `least` rows."""
    rows = data.StackDataset({stacked}) if isinstance(rows, tuple) else rows
    rows = list(rows) if isinstance(rows, data.IterableDataset) else rows
    return data.DataLoader(rows, batch_size, shuffle, drop_last=len(rows) % batch_size < least < len(rows))'''
_MOVED = """\
def moved(part, device):
    if hasattr(part, "items"):
        return {{key: moved(value, device) for key, value in part.items()}}
    if type(part) in (list, tuple):
        return [moved(each, device) for each in part]
    if torch.is_tensor(part):
        return part.to(device, torch.{dtype} if part.is_floating_point() else {integers})
    return part"""


@dataclass(frozen=True)
class Batches:
    """The same for every member of a blend."""

    script: Script
    probe: Probe
    task: Task

    def define(self) -> None:
        """`loader`, `unpack` and `criterion`, and what they need."""
        call_spec, is_tuple = self.probe.loss.call_spec, type(self._inputs) is tuple
        inner = "data.StackDataset(**rows[0])" if isinstance(self._inputs, Mapping) else "data.StackDataset(*rows[0])"
        is_nested = not self._has_step and (is_tuple or isinstance(self._inputs, Mapping))
        arrays = "inputs, targets" + ", weights with a mean of 1" * self.weighted
        loader = _ARRAY_LOADER if self.task.loader is None and not self.task.feed.streams else _LOADER
        unpack, criterion = self._unpack(), self._criterion()
        self.script.define(loader.format(arrays=arrays, stacked=f"{inner}, *rows[1:]" if is_nested else "*rows"))
        if "moved(" in unpack:
            self.script.define(_MOVED.format(dtype=call_spec.dtype, integers=self._integers))
        self.script.define(unpack)
        if self._has_step and (encoding := self._encoding()):
            self.script.define(block("def encode(y, device):", [*encoding, "return y"]))
        self.script.define(criterion)

    @property
    def weighted(self) -> bool:
        return self.task.weight is not None

    def lines(self, on_targets: list[str], on_batch: list[str]) -> tuple[list[str], list[str]]:
        """From `batch` to `output`: what comes before the call of the model, and the call with what follows it."""
        before = [f"{self._parts} = unpack(batch, device)"]
        if not self._has_step:
            return [*before, *on_targets, *on_batch], [f"output = {self._call()}{self.key}"]
        encode = "y = encode(y, device)" * bool(self._encoding())
        pick = f"output = output{self.key}" * bool(self.key)
        return before, ["output, y = STEP(model, x)", pick, encode, *on_targets]

    def loss(self, output: str = "output", **options: Any) -> str:
        keywords = "".join(f", {name}={value!r}" for name, value in options.items())
        return f"criterion({output}, y{', weight' * self.weighted}{keywords})"

    @cached_property
    def key(self) -> str:
        """What picks the predictions from all that the model returns, unless the loss takes it all."""
        loss, form = self.probe.loss, self.probe.form
        if loss.target.by_loss and not (loss.whole and isinstance(loss.whole.function, OfFirstOutput)):
            return ""
        if self._has_step or loss.target.by_loss:
            return self._pick(output_key(self._returned))
        return "" if form.key is None else f".{form.key}" if form.attribute else f"[{form.key!r}]"

    @cached_property
    def _returned(self) -> Any:
        probe = self.probe
        with in_mode(probe.model, training=False), torch.no_grad():
            return probe.loss.call_spec.run(probe.model, copied(probe.example.inputs), probe.example.step)[0]

    def _pick(self, key: Key) -> str:
        is_attribute = isinstance(key, str) and not isinstance(self._returned, Mapping)
        return "" if key is None else f".{key}" if is_attribute else f"[{key!r}]"

    @property
    def _has_step(self) -> bool:
        return self.task.training.step is not None

    @property
    def _inputs(self) -> Any:
        return unlabelled(self.probe.example.inputs)

    @property
    def _takes_labels(self) -> bool:
        loss = self.probe.loss
        return bool(loss.call_spec.target_name) and (loss.target.by_loss or loss.call_spec.needs_target != "no")

    @property
    def _parts(self) -> str:
        return ("x" if self._has_step else "x, y") + ", labels" * self._takes_labels + ", weight" * self.weighted

    @property
    def _integers(self) -> str:
        call_spec = self.probe.loss.call_spec
        return {"long": "None if part.dtype == torch.bool else torch.int64", "kept": "None"}.get(
            call_spec.integers, f"torch.{call_spec.dtype}"
        )

    def _call(self) -> str:
        call_spec, inputs = self.probe.loss.call_spec, self._inputs
        labels = f", {call_spec.target_name}=labels" * self._takes_labels
        if isinstance(inputs, Mapping) and not call_spec.apart:
            return f"model(dict(x{labels}))" if labels else "model(x)"
        if isinstance(inputs, Mapping):
            named = ", ".join(f"{key}=" * (not call_spec.by_place) + f"x[{key!r}]" for key in call_spec.keys)
            return f"model({named or '**x'}{labels})"
        return f"model({'x' if type(inputs) is not tuple else '*x' if call_spec.apart else 'tuple(x)'}{labels})"

    def _unpack(self) -> str:
        call_spec, inputs, by_loss = self.probe.loss.call_spec, self._inputs, self.probe.loss.target.by_loss
        lines = ["*batch, weight = batch\nweight = weight.to(device, torch.float32)" * self.weighted]
        if self._has_step:
            self.script.constant("STEP", self.task.training.step, "your Training(step=...)")
            lines.append("x = moved(batch, device)")
            return block("def unpack(batch, device):", [*lines, f"return {self._parts}"])
        if by_loss and self.probe.block.target is None:
            lines.append("x, y = batch[0] if isinstance(batch, list) and len(batch) == 1 else batch, None")
        elif isinstance(inputs, Mapping):
            key = f"next(key for key in {LABEL_KEYS} if key in batch)"
            lines += [f'if hasattr(batch, "items"):\n    batch = dict(batch)\n    batch = batch, batch.pop({key})']
            lines.append("x, y = batch")
        elif type(inputs) is tuple:
            lines.append("x, y = batch if len(batch) == 2 else (batch[:-1], batch[-1])")
        else:
            lines.append("x, y = batch")
        if call_spec.n_inputs:
            lines.append(f"x, y = x[:{call_spec.n_inputs}], [*x[{call_spec.n_inputs}:], y]")
        lines.append(f"x = x.to(device, {inputs.dtype})" if isinstance(inputs, Tensor) else "x = moved(x, device)")
        if by_loss or self._takes_labels:
            name = " = ".join(["y"] * by_loss + ["labels"] * self._takes_labels)
            lines.append(f"{name} = moved(y, device){'.reshape(len(y), -1)' * call_spec.column}")
        return block("def unpack(batch, device):", [*lines, *self._encoding(), f"return {self._parts}"])

    def _encoding(self) -> list[str]:
        """As `Loss.targets`."""
        loss, script = self.probe.loss, self.script
        target, floats = loss.target, f"y = y.to(device, torch.{loss.call_spec.dtype})"
        if target.by_loss:
            return []
        if target.kind == "tokens":
            shift = f"y = F.pad(y[:, 1:], (0, 1), value={target.ignore_index})  # each position predicts the next"
            return ["y = y.to(device, torch.int64)", shift * target.shift]
        if target.kind == "custom":
            return [f"y = y.to(device, torch.{loss.call_spec.dtype} if y.is_floating_point() else None)"]
        if target.kind == "regression" and loss.call_spec.scale:
            script.define(f"SHIFT, SCALE = {loss.call_spec.shift}, {loss.call_spec.scale}  # of the target")
            standardised = "y = (y.reshape(len(y), -1) - y.new_tensor(SHIFT)) / y.new_tensor(SCALE)"
            return [floats, standardised * (loss.own is None)]
        if target.kind != "classes" or target.classes is None:
            return [floats]
        classes, index = target.classes.tolist(), "y = y.to(device, torch.int64)"
        if classes == list(range(len(classes))):
            return [f"{index}\ny = y.argmax(1) if y[0].numel() > 1 else y.flatten()" if loss.n_logits > 1 else floats]
        if loss.n_logits == 1 and loss.own is not None and classes == [-1, 1] and not task_of(loss.own):
            return [floats]
        script.constant("CLASSES", classes, "your labels, in order")
        labels = "y" if isinstance(classes[0], str) else "y.flatten().tolist()"
        return [
            f"y = torch.tensor([CLASSES.index(label) for label in {labels}])",
            index if loss.n_logits > 1 else floats,
        ]

    def _criterion(self) -> str:
        """As `Loss.__call__`."""
        loss = self.probe.loss
        is_tokens = loss.target.kind == "tokens" and loss.own is None
        lines, value = self._own_loss() if loss.own is not None else self._usual_loss()
        if self.weighted:
            value = f"({value}.reshape(len(weight), -1).{'sum' if is_tokens else 'mean'}(1) * weight)"
            value += f".sum() / (y != {loss.target.ignore_index}).sum()" if is_tokens else ".mean()"
        elif loss.own is not None:
            value += ".mean()"
        head = f"def criterion(output, y{', weight' * self.weighted}{', **options' * is_tokens}):"
        return block(head, [*lines, f"return {value}"])

    def _usual_loss(self) -> tuple[list[str], str]:
        loss, reduction = self.probe.loss, ', reduction="none"' * self.weighted
        call_spec, target = loss.call_spec, loss.target
        if target.kind == "regression":
            unit = f".div({loss.unit!r})" * (not call_spec.scale and loss.unit != 1)
            return [], f"F.mse_loss(output.float().reshape(y.shape), y.float(){reduction}){unit}"
        link = {"softmax": ".clamp_min(1e-30).log()", "sigmoid": ".logit(1e-7)"}.get(call_spec.link, "")
        if target.kind == "tokens":
            logits = f"logits = output{'.movedim(1, -1)' * call_spec.classes_first}{link}.flatten(0, -2)"
            value = f"F.cross_entropy(logits, y.flatten(), ignore_index={target.ignore_index}{reduction}, **options)"
            return [logits], value
        if target.kind == "multilabel" or loss.n_logits == 1:
            return [], f"F.binary_cross_entropy_with_logits(output{link}.reshape(y.shape), y{reduction})"
        return [], f"F.cross_entropy(output{link}.reshape(len(y), -1), y{reduction})"

    def _own_loss(self) -> tuple[list[str], str]:
        loss, own = self.probe.loss, self.task.training.loss
        if loss.whole and isinstance(loss.whole.function, ReturnedLoss):
            return [], f"output{self._pick(loss.whole.function.key)}"
        self.script.constant("LOSS", own, "your Training(loss=...)")
        lines = ["LOSS.to(y.device)" * (isinstance(own, nn.Module) and bool(list(own.buffers())))]
        lines.append('LOSS.reduction = "none"' * (self.weighted and hasattr(own, "reduction")))
        if loss.target.by_loss:
            return lines, "LOSS(output, y)"
        if loss.call_spec.scale:
            lines.append("in_units = output.reshape(len(y), -1) * y.new_tensor(SCALE) + y.new_tensor(SHIFT)")
            lines.append("output = in_units.view_as(output)")
        if loss.target.kind == "tokens":
            lines.append("output = output.movedim(-1, 1)" * (takes_one_class(own) and not loss.call_spec.classes_first))
        elif not loss.flat_target:
            lines.append("y = y.view_as(output) if y.is_floating_point() and y.numel() == output.numel() else y")
        return lines, "LOSS(output, y)"
