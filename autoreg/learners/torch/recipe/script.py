"""The script as a whole: the training loop, validation, and the blend of several members."""

import copy
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from autoreg.learners.source import Script, block, listed
from autoreg.learners.torch.inspect.probe import Probe, head_of
from autoreg.learners.torch.recipe.batches import Batches
from autoreg.learners.torch.recipe.member import Member
from autoreg.learners.torch.recipe.model import added_dropout_lines, call_rates, frozen_lines, rate_lines, shape_lines
from autoreg.learners.torch.recipe.updates import Updates
from autoreg.learners.torch.train.forward import Task

_ABOUT = """\
Train the tuned model with plain PyTorch: model = train(model, train_rows, val_rows).

Give it your untrained model, which is left unchanged. It returns the best epoch by validation loss, in eval mode.
"""
_PATIENCE = "# The winner's own patience. The result prints the least that would have sufficed on its curve."
_OWN_NAMES = ("train", "loader", "moved", "unpack", "encode", "criterion", "validate", "add_dropout", "Blend")
_MODULES = {"copy": copy, "math": math, "torch": torch, "nn": nn, "F": nn.functional, "data": torch.utils.data}
_BLEND = """\
class Blend(nn.Module):
    def __init__(self, members):
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, *args, **kwargs):
        outputs = torch.stack([member(*args, **kwargs){key} for member in self.members])
        return outputs{mean}"""


def write_recipe(probe: Probe, task: Task, members: Sequence[Member], *, calibrates: bool) -> str:
    script = Script(*_OWN_NAMES)
    for name, module in _MODULES.items():
        script.bind(name, module)
    (batches := Batches(script, probe, task)).define()
    calibrates &= any(each.run.spec.calibrate for each in members)
    script.define(_validate(batches, calibrates=calibrates))
    names = ["train"] if len(members) == 1 else [f"train_{number}" for number in range(len(members))]
    functions = [
        block(f"def {name}(model, train_rows, val_rows):", _train(batches, member, calibrates=calibrates))
        for name, member in zip(names, members, strict=True)
    ]
    return script.text(_ABOUT, *functions, *_blend(batches, names))


def _train(batches: Batches, member: Member, *, calibrates: bool) -> list[str]:
    script, settings, spec = batches.script, member.settings, member.run.spec
    updates, kept = Updates(script, member), "model" if member.plain else "average"
    for regularizer in settings.regularizers:
        script.define(regularizer.setup_code())
    names = {id(p): name for name, p in member.engine.model.named_parameters()}
    first_layers = listed([f"model.get_parameter({names[id(p)]!r})" for p in member.engine.weights.penalised])
    # An optimiser that goes over a batch again gets the accumulated batches as one.
    size = settings.batch_size * (settings.accumulation_steps if updates.takes_closure else 1)
    own = batches.task.loader if member.plain else None
    least = size if own and own.drop_last else 1 + member.engine.has_batch_norm if member.plain else max(2, size // 2)
    count = "len(batches)"
    if batches.task.feed.streams:
        count = f"sum(1 for _ in batches) if isinstance(batches.dataset, data.IterableDataset) else {count}"
    step = _step(batches, member, updates)
    epochs = (
        math.ceil(spec.anneal[1]) if spec.anneal else max(member.optimization.training.max_epochs, member.run.epochs)
    )
    epoch = [
        "model.train()",
        *(f"{member.reach(member.path_of(norm))}.eval()" for norm in member.engine.frozen_norms),
        block(f"for {'done, batch in enumerate(batches, 1)' if 'done' in str(step) else 'batch in batches'}:", step),
        f"val_loss{', factor' * calibrates} = validate({kept}, val_rows, device)",
        updates.after_validation(),
        *_early_stopping(member, kept, calibrates=calibrates),
    ]
    return [
        *shape_lines(script, member),
        *frozen_lines(member),
        *rate_lines(member),
        "average = copy.deepcopy(model)  # of the weights: it is this that is validated and returned"
        * (not member.plain),
        *added_dropout_lines(script, member),
        f"first_layers = {first_layers}" * ("first_layers" in str(step)),
        *updates.setup(),
        f"batches = loader(train_rows, {size}, shuffle={own.shuffle if own else True}, least={least})",
        f"n_batches = {count}" * ("n_batches" in str(step)),
        "steps, best_loss, last_gain = 0, math.inf, 0",
        "mark = math.inf" * bool(spec.min_delta),
        block(f"for epoch in range({epochs}):", epoch),
        _fold_into_head(batches, member, calibrates=calibrates),
        "return best.eval()",
    ]


def _step(batches: Batches, member: Member, updates: Updates) -> list[str]:
    """The body of the loop over batches."""
    settings, loss = member.settings, batches.probe.loss

    def code(effect: str) -> list[str]:
        return [each.code() for each in settings.with_effect(effect)]

    is_soft = any(each.soft_targets for each in settings.regularizers) and loss.target.kind == "classes"
    one_hot = f"y = F.one_hot(y, {loss.n_logits}).float()" * (is_soft and loss.n_logits > 1)
    before, call = batches.lines([one_hot, *code("on_targets")], code("on_batch"))
    options = {name: value for each in settings.regularizers for name, value in each.loss_options.items()}
    forward = [*call, f"loss = {batches.loss(**options)}", *code("penalty")]
    mixed = member.optimization.training.mixed_precision
    autocast = mixed and f"torch.autocast(device.type, torch.{mixed})"
    if contexts := ", ".join(filter(None, [autocast, call_rates(batches.script, member)])):
        forward = [block(f"with {contexts}:", forward)]
    gradients, together = [*updates.before_gradients(), *code("on_gradients")], settings.accumulation_steps
    if updates.takes_closure:
        closure = ["model.zero_grad()", *forward, updates.backward("loss"), *gradients, "return loss"]
        forward = [block(f"def closure({'y=y' * (batches.task.training.step is None)}):", closure)]
    else:
        wait = block(f"if done % {together} and done < n_batches:", ["continue"]) * (together > 1)
        forward += [updates.backward(f"(loss / {together})" if together > 1 else "loss"), wait, *gradients]
    weight = f"{settings.average_power + 1} / (steps + {settings.average_power})"
    average = block(
        "for mean, now in zip([*average.parameters(), *average.buffers()], [*model.parameters(), *model.buffers()]):",
        [f"mean.data = mean.data.lerp(now.data, {weight}) if now.is_floating_point() else now.data.clone()"],
    )
    return [*before, *forward, "steps += 1", *updates.step(), "model.zero_grad()", average * (not member.plain)]


def _early_stopping(member: Member, kept: str, *, calibrates: bool) -> list[str]:
    run, delta = member.run, member.run.spec.min_delta
    keep = [f"best_loss, best{', best_factor' * calibrates} = val_loss, copy.deepcopy({kept}){', factor' * calibrates}"]
    lines = [block("if val_loss < best_loss:", [*keep, "last_gain = epoch" * (not delta)])]
    if patience := run.spec.patience:
        if run.spec.lenient and run.val_objective:  # it may have outlasted its patience, and gained afterwards
            gains = np.unique(np.fmin.accumulate(run.val_objective), return_index=True)[1]
            patience = max(patience, int(np.diff([*sorted(gains), run.epochs - 1]).max()))
        lines.append(block(f"if val_loss < mark - {delta!r}:", ["mark, last_gain = val_loss, epoch"]) * bool(delta))
        lines.append(_PATIENCE)
        lines.append(block(f"if epoch - last_gain >= {patience}:", ["break"]))
    return lines


def _validate(batches: Batches, *, calibrates: bool) -> str:
    loss = batches.probe.loss
    size = loss.whole.batch_size if loss.whole and loss.target.by_loss else min(256, loss.call_spec.rows_at_once)
    before, call = batches.lines([], [])
    rows = "1" if loss.target.by_loss else "len(y)"
    value = batches.loss() + f" * {loss.unit!r}" * (loss.unit != 1)
    start, end = [], ["return float(total / count)"]
    if calibrates:
        start = [
            '"""The loss, and the factor on the logits that gives it. The factor is expected near 1."""',
            "factors = torch.linspace(-1, 1, 41, device=device).exp()",
        ]
        value = f"torch.stack([{batches.loss('factor * output')} for factor in factors])"
        end = [
            "best = (total + 8 * factors.log() ** 2).argmin()",
            "return float(total[best] / count), float(factors[best])",
        ]
    loop = [*before, *call, f"total += {rows} * {value}", f"count += {rows}"]
    body = [*start, "model.eval()", "total, count = 0, 0", block(f"for batch in loader(rows, {size}):", loop), *end]
    return block("@torch.no_grad()\ndef validate(model, rows, device):", body)


def _fold_into_head(batches: Batches, member: Member, *, calibrates: bool) -> str:
    """As `rescale`."""
    head = head_of(member.engine.model, member.engine.trace)
    if head is None or not (batches.probe.loss.call_spec.scale or (calibrates and member.run.spec.calibrate)):
        return ""
    lines = [f"head = best{member.reach(member.engine.trace.head).removeprefix('model')}"]
    if calibrates:
        lines += ["head.weight *= best_factor", "head.bias *= best_factor" * (head.bias is not None)]
        return block("with torch.no_grad():  # calibrate the probabilities", lines)
    lines.append(f"shift, scale = (head.weight.new_tensor(each[:{head.out_features}]) for each in (SHIFT, SCALE))")
    lines += ["head.weight *= scale[:, None]", "head.bias.mul_(scale).add_(shift)" * (head.bias is not None)]
    return block("with torch.no_grad():  # predict in the target's own units", lines)


def _blend(batches: Batches, names: list[str]) -> list[str]:
    if len(names) == 1:
        return []
    loss, mean = batches.probe.loss, ".mean(0)"
    if loss.target.is_classification and loss.call_spec.link == "none":
        is_binary = loss.target.kind == "multilabel" or loss.n_logits == 1
        axis = 2 if loss.call_spec.classes_first else -1
        mean = ".sigmoid().mean(0).logit(1e-7)" if is_binary else f".softmax({axis}).mean(0).log()"
    has_step = batches.task.training.step is not None
    members = f"[each(model, train_rows, val_rows) for each in ({', '.join(names)})]"
    train = block(
        "def train(model, train_rows, val_rows):",
        [f"return {'nn.ModuleList' if has_step else 'Blend'}({members}).eval()"],
    )
    return [train] if has_step else [_BLEND.format(key=batches.key, mean=mean), train]
