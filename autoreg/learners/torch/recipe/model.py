"""The lines that turn the user's model into the tuned one: its shape, frozen layers and dropout."""

import inspect
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from typing import Any

from torch import nn

from autoreg.learners.source import Script, UnwritableError, block, can_write, constructor_arguments, listed
from autoreg.learners.torch.inspect.init import CONVOLUTIONS
from autoreg.learners.torch.models.factory import UNCHANGED
from autoreg.learners.torch.models.mlp import Mlp
from autoreg.learners.torch.recipe.member import Member, reach
from autoreg.learners.torch.regularizers.dropout import RewriteRates

_DEVICE = "device = next(model.parameters()).device"
_RAMPS = """\
with torch.no_grad():  # a frozen layer cuts each column into ramps, and PReLU learns a scale for each
    column, start, stop, height = torch.tensor(RAMPS, dtype=torch.float64).T
    model[0].weight.copy_(F.one_hot(column.long(), model[0].in_features) / (start - stop)[:, None])
    model[0].bias.copy_(start / (stop - start))
    model[2].weight.copy_(height)
model[0].requires_grad_(False)"""

_ADD_DROPOUT = '''\
def add_dropout(layer, rate, before=False, whole=None):
    """Drop some of a layer's outputs or inputs in training: single units, or whole "channels" or "tokens"."""

    def drop(x):
        if isinstance(x, tuple):  # a recurrent layer's outputs and states
            return x._replace(data=drop(x.data)) if hasattr(x, "batch_sizes") else tuple(map(drop, x))
        if x is None:
            return x
        shape = x.shape[:-1] + (1,) if whole == "tokens" and x.ndim > 2 else x.shape
        shape = x.shape[:2] + (1,) * (x.ndim - 2) if whole == "channels" else shape
        return x * F.dropout(x.new_ones(shape), rate, layer.training)

    if before:
        layer.register_forward_pre_hook(lambda _, args: (drop(args[0]), *args[1:]))
    else:
        layer.register_forward_hook(lambda _, args, output: drop(output))'''
_WHOLE = {"conv": ', whole="channels"', "embedding": ', whole="tokens"'}


def shape_lines(script: Script, member: Member) -> list[str]:
    factory, params = member.factory, member.run.spec.params
    builder, structure = factory.builder, factory.structure(params)
    if builder and isinstance(builder.make, Mlp):
        if ramps := [repr(tuple(map(float, ramp))) for ramp in builder.make.ramps]:
            script.define(f"RAMPS = {listed(ramps)}")
        lines = [f"model = {_layer(script, factory.build(params))}  # the argument may be None", _RAMPS * bool(ramps)]
        return [*lines, _DEVICE]
    lines, old = [_DEVICE, "model = copy.deepcopy(model)"], factory.template
    if not structure:
        return lines
    new = factory.build(params)
    arguments = {name: value for name, value in structure.items() if name in factory.arguments}
    if builder and arguments and (can_write(builder.make) or not all(map(_is_stock, new.modules()))):
        make = "type(model)" if builder.make is type(old) else script.constant("BUILD", builder.make, "your builder")
        # An argument that has no default is given even where it is as in the baseline.
        given = builder.sizes | {k: v for k, v in builder.arguments.items() if k not in builder.free} | arguments
        named = [script.constant(name.upper(), value, name) for name, value in given.items()]
        lines = [_DEVICE, f"model = {make}({', '.join(f'{k}={v}' for k, v in zip(given, named, strict=True))})"]
        old = new if structure.keys().isdisjoint(UNCHANGED.keys() - arguments.keys()) else builder(arguments)
    return [*lines, *_edits(script, old, new, "model"), "model.to(device)"]


def frozen_lines(member: Member) -> list[str]:
    learns = {name: p.requires_grad for name, p in member.engine.model.named_parameters()}
    own = {name: p.requires_grad for name, p in member.factory.template.named_parameters()}
    if all(learns[name] == own[name] for name in learns.keys() & own.keys()) or all(learns.values()):
        return []
    trainable = listed([repr(name) for name, each in learns.items() if each])
    return [
        f"trainable = {trainable}",
        block("for name, p in model.named_parameters():", ["p.requires_grad_(name in trainable)"]),
    ]


def rate_lines(member: Member) -> list[str]:
    """For the dropout that the model has."""
    layers = defaultdict(list)
    for site, rate in member.engine.plan.rates(member.settings.dropout):
        if site.attribute and rate != site.rate:
            layers[site.attribute, rate].append(member.reach(site.path))
    return [_for_each(each, f"{{}}.{attribute} = {rate!r}") for (attribute, rate), each in layers.items()]


def added_dropout_lines(script: Script, member: Member) -> list[str]:
    layers = defaultdict(list)
    for each in member.engine.plan.additions:
        if rate := member.settings.dropout.get(each.kind):
            script.define(_ADD_DROPOUT)
            call = f"add_dropout({{}}, {rate!r}{', before=True' * each.before}{_WHOLE.get(each.kind, '')})"
            layers[call].append(member.reach(each.path))
    return [_for_each(each, call) for call, each in layers.items()]


def call_rates(script: Script, member: Member) -> str:
    """The context that changes rates written into the model's own calls, if there are any."""
    changed = member.engine.plan.changed_calls(member.settings.dropout)
    return script.call(RewriteRates, changed) if changed else ""


def _for_each(layers: list[str], statement: str) -> str:
    if len(layers) == 1:
        return statement.format(layers[0])
    return block(f"for layer in {listed(layers)}:", [statement.format("layer")])


def _edits(script: Script, old: nn.Module, new: nn.Module, place: str) -> Iterator[str]:
    """Statements that make the module at `place`, which is like `old`, into one like `new`."""
    if repr(old) == repr(new):
        return
    if type(new) is nn.Sequential and (type(old) is not nn.Sequential or _layout(old) != _layout(new)):
        # Layers were added or removed. Those that stay keep their weights.
        spare = {reach(old, name): child for name, child in old.named_children()}
        spare, parts = spare if type(old) is nn.Sequential else {"model": old}, {}
        inner: list[str] = []
        for name, child in new._modules.items():
            assert child is not None
            if kept := next((path for path, each in spare.items() if _may_become(each, child)), None):
                inner += _edits(script, spare.pop(kept), child, place + reach(new, name).removeprefix("model"))
            parts[name] = place + kept.removeprefix("model") if kept else _layer(script, child)
        yield f"{place} = {_sequence(script, parts)}"
        yield from inner
    elif _kind(old) == _kind(new) and new._modules:
        for name, child in new.named_children():
            yield from _edits(script, old.get_submodule(name), child, place + reach(new, name).removeprefix("model"))
    else:
        yield f"{place} = {_layer(script, new)}"


def _kind(module: nn.Module | None) -> str:
    """By name, since a builder may define its classes anew in each call."""
    return type(module).__qualname__


def _layout(module: nn.Module) -> list[tuple[str, str]]:
    return [(name, _kind(child)) for name, child in module._modules.items()]


def _may_become(old: nn.Module, new: nn.Module) -> bool:
    if _is_stock(new) and not new._modules:
        return repr(old) == repr(new) and bool(list(new.parameters()))
    return _kind(old) == _kind(new)


def _is_stock(module: nn.Module) -> bool:
    is_plain = type(module) is nn.Sequential or not module._modules
    return is_plain and getattr(nn, type(module).__name__, None) is type(module)


def _sequence(script: Script, parts: dict[str, str]) -> str:
    if all(map(str.isdigit, parts)):
        return listed(list(parts.values()), "nn.Sequential(", ")")
    pairs = [f"({name!r}, {part})" for name, part in parts.items()]
    return listed(pairs, f"nn.Sequential({script.expression(OrderedDict)}([", "]))")


def _layer(script: Script, layer: Any) -> str:
    """A fresh layer like this one."""
    if type(layer) is nn.Sequential:
        return _sequence(script, {name: _layer(script, child) for name, child in layer._modules.items()})
    if not _is_stock(layer):
        raise UnwritableError(f"the layer {_kind(layer)} changes size, and is not one of torch.nn's")
    kind = nn.RNNBase if isinstance(layer, nn.RNNBase) else type(layer)
    defaults = {name: each.default for name, each in inspect.signature(kind).parameters.items()}
    arguments = {name: value for name, value in constructor_arguments(layer, kind).items() if name != "mode"}
    if isinstance(layer, nn.RNN):
        arguments["nonlinearity"] = layer.nonlinearity
    if "bias" in arguments and type(arguments["bias"]) is not bool:  # the attribute is the parameter, or None
        arguments["bias"] = arguments["bias"] is not None
    for name, value in arguments.items() if isinstance(layer, CONVOLUTIONS) else ():
        arguments[name] = value[0] if type(value) is tuple and len(set(value)) == 1 else value
    sizes = [arguments.pop(name) for name in list(arguments) if defaults.get(name) is inspect.Parameter.empty]
    options = {name: value for name, value in arguments.items() if value != defaults.get(name)}
    return script.call(type(layer), *sizes, **options)
