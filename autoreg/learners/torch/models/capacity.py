"""Make a model wider, deeper or shallower, or freeze its lower layers."""

import copy
import math
from dataclasses import dataclass
from typing import Any, TypeGuard

from torch import nn

from autoreg.learners.torch.inspect.init import CONVOLUTIONS, DENSE, BatchNorm, configs_of
from autoreg.learners.torch.inspect.trace import Trace

MAX_GROWN_PARAMETERS = 30_000_000
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.LayerNorm, nn.GroupNorm, nn.InstanceNorm2d)
_RECURRENT = (nn.LSTM, nn.GRU, nn.RNN)
_RESIZABLE = (*DENSE, *_NORMS, *_RECURRENT, nn.Embedding, nn.PReLU)
_KEEP_SHAPE = ("torch.nn.modules.activation", "torch.nn.modules.dropout")
_ACTIVATIONS: dict[str, type[nn.Module]] = {
    kind.__name__.lower(): kind
    for kind in (nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.ELU, nn.SELU, nn.Mish, nn.Softplus)
}
"""By the name of the function that each calls."""
_ACTIVATIONS["leaky_relu"] = nn.LeakyReLU


@dataclass(frozen=True)
class Chain:
    """The weighted layers in the order they run, each with the layer that feeds it. It is plain data."""

    feeds: dict[str, str | None]
    inner: list[str]
    """The layers that feed another and make none of the model's outputs, so that their size is free."""
    joined: list[str]
    """Those that cannot go without leaving part of a block behind."""
    activations: dict[str, str]
    """For each layer that feeds another, the last operation between them."""

    @classmethod
    def of(cls, model: nn.Module, trace: Trace) -> "Chain | None":
        """None unless all the weights sit, unshared, in layers whose sizes can be set."""
        layers = [model.get_submodule(path) for path in trace.layers]
        owned = [id(parameter) for layer in layers for parameter in layer.parameters(recurse=False)]
        plain = all(type(layer) in _RESIZABLE and not layer._forward_pre_hooks for layer in layers)
        used = {id(parameter) for name, parameter in model.named_parameters() if name not in trace.unused}
        if not plain or len(owned) != len(set(owned)) or not used <= set(owned) or not trace.head:
            return None
        # Attention keeps its sizes outside its layers, and a Hugging Face model in its config.
        if any(site.kind == "attention" for site in trace.sites) or configs_of(model):
            return None
        activations = {str(upstream.layer): upstream.op.rstrip("_") for upstream in trace.layers.values()}
        feeds = {path: upstream.layer for path, upstream in trace.layers.items()}
        return cls(feeds, sorted(trace.feeding - trace.heads), sorted(trace.joined), activations)

    def hidden(self, model: nn.Module) -> list[str]:
        sized = (*DENSE, *_RECURRENT, nn.Embedding)
        layers = {path: model.get_submodule(path) for path in self.feeds if path in self.inner}
        return [path for path, layer in layers.items() if isinstance(layer, sized) and not _is_frozen(layer)]

    def reshape(self, model: nn.Module, *, width: float = 1, depth: int = 0, batch_norm: bool = False) -> None:
        """Change `model` in place. Layers that change size get fresh weights."""
        hidden = self.hidden(model)
        if not hidden:
            raise ValueError("the model has no hidden layer")
        if width != 1:
            unit = size_unit(model)
            self._resize(model, {path: scaled(size_out(model.get_submodule(path)), width, unit) for path in hidden})
        last = model.get_submodule(hidden[-1])
        if depth and isinstance(last, _RECURRENT):
            if last.num_layers + depth < 1:
                raise ValueError("no recurrent layer would be left")
            model.set_submodule(hidden[-1], _rebuilt(last, last.input_size, last.hidden_size, last.num_layers + depth))
            depth = 0
        # Layers are taken by reference from here on, because insertions renumber a Sequential.
        normed = [
            model.get_submodule(feed)
            for path, feed in self.feeds.items()
            if feed and isinstance(model.get_submodule(path), BatchNorm)
        ]
        layers = self._shallower(model, hidden, -depth) if depth < 0 else [model.get_submodule(p) for p in hidden]
        if depth > 0:
            layers += _deepen(model, last, depth, _ACTIVATIONS.get(self.activations.get(hidden[-1], "")))
        for layer in layers if batch_norm else ():
            if layer not in normed:
                _add_batch_norm(model, layer)

    def _resize(self, model: nn.Module, wanted: dict[str, int]) -> None:
        """Give these layers so many outputs, and fit the layers that they feed."""
        sizes = {path: size_out(model.get_submodule(path)) for path in wanted}
        for path, feed in self.feeds.items():
            if path in wanted or feed in wanted:
                layer = model.get_submodule(path)
                if _is_frozen(layer):
                    raise ValueError(f"the frozen layer {path} would have to change size")
                # A flattened feature map is a multiple of the channels that feed it.
                size_in = _size_in(layer) * wanted[feed] // sizes[feed] if feed in sizes else _size_in(layer)
                model.set_submodule(path, _rebuilt(layer, size_in, wanted.get(path) or size_out(layer)))

    def _shallower(self, model: nn.Module, hidden: list[str], by: int) -> list[nn.Module]:
        """Remove the last hidden layers, each with its norms. Returns the others."""
        gone = hidden[-by:]
        if len(hidden) <= by or not all(isinstance(model.get_submodule(path), DENSE) for path in gone):
            raise ValueError("no hidden layer would be left")
        if joined := set(self.joined) & set(gone):
            raise ValueError(f"{min(joined)} is part of a block that joins several paths, and cannot go alone")
        self._resize(model, dict.fromkeys(gone, _size_in(model.get_submodule(gone[0]))))
        layers = [model.get_submodule(path) for path in hidden]
        fed = [model.get_submodule(path) for path, feed in self.feeds.items() if feed in gone]
        for layer in layers[-by:]:
            parent, name = _parent(model, layer)
            if _is_plain_sequence(parent):
                _splice(parent, _block(parent, layer), [])
            else:
                setattr(parent, name, nn.Identity())
        for norm in fed:
            if isinstance(norm, _NORMS) and norm in model.modules():
                setattr(*_parent(model, norm), nn.Identity())
        return layers[:-by]


def size_unit(model: nn.Module) -> int:
    """What hidden sizes must be multiples of, to divide among attention heads and groups of channels."""
    names = ("num_heads", "n_heads", "nhead", "num_attention_heads", "num_groups")
    counts = [n for m in model.modules() for name in names if type(n := vars(m).get(name)) is int and n]
    groups = [m.groups for m in model.modules() if isinstance(m, CONVOLUTIONS) and m.groups != m.in_channels]
    return math.lcm(*counts, *groups)


def scaled(size: int, width: float, unit: int) -> int:
    unit = math.gcd(size, unit)
    return unit * max(1, round(size * width / unit))


def _deepen(model: nn.Module, last: nn.Module, by: int, activation: type[nn.Module] | None) -> list[nn.Module]:
    """Add layers like `last` after it, and return them."""
    if not isinstance(last, DENSE):
        raise ValueError("the last hidden layer is neither linear, convolutional nor recurrent")
    added = [_rebuilt(last, size_out(last), size_out(last), keep_shape=True) for _ in range(by)]
    parent, name = _parent(model, last)
    after = list(parent)[_block(parent, last)][1:] if _is_plain_sequence(parent) else []
    if _is_plain_sequence(parent) and any(type(module).__module__ == _KEEP_SHAPE[0] for module in after):
        end = _block(parent, last).stop
        blocks = (
            [layer, *(_rebuilt(m, _size_in(m), 0) if isinstance(m, _NORMS) else copy.deepcopy(m) for m in after)]
            for layer in added
        )
        _splice(parent, slice(end, end), [module for block in blocks for module in block])
    elif activation is None:
        raise ValueError("the activation after the last hidden layer is not one that can be repeated")
    else:
        # The forward pass still makes one call, and applies its own activation to the last of these.
        setattr(parent, name, nn.Sequential(last, *(module for layer in added for module in (activation(), layer))))
    return added


def stages(model: nn.Module, trace: Trace) -> list[list[str]]:
    """The trainable weights in running order, one list for each weighted layer together with the norms after it."""
    found: list[list[str]] = []
    for path in trace.layers:
        module = model.get_submodule(path)
        whole = isinstance(module, nn.MultiheadAttention) or hasattr(module, "parametrizations")
        own = {name: p for name, p in module.named_parameters(path, recurse=whole) if p.requires_grad}
        if own and (not found or any(p.ndim > 1 for p in own.values())):
            found.append([])
        if own:
            found[-1] += own
    return found


def freeze_below(model: nn.Module, layers: list[list[str]], trainable: int) -> None:
    kept = {id(model.get_parameter(name)) for layer in layers[-trainable:] for name in layer}
    for parameter in model.parameters():
        parameter.requires_grad_(id(parameter) in kept)


def _is_frozen(layer: nn.Module) -> bool:
    return not all(parameter.requires_grad for parameter in layer.parameters())


def _size_in(layer: Any) -> int:
    for name in ("in_features", "in_channels", "input_size", "num_features", "num_channels", "num_embeddings"):
        if hasattr(layer, name):
            return int(getattr(layer, name))
    return int(layer.weight.numel())


def size_out(layer: Any) -> int:
    names = ("out_features", "out_channels", "hidden_size", "embedding_dim")
    return next((int(getattr(layer, name)) for name in names if hasattr(layer, name)), 0)


def _rebuilt(layer: Any, size_in: int, size_out: int, n_layers: int = 0, *, keep_shape: bool = False) -> nn.Module:
    """A fresh layer of the same kind and settings."""
    kind: Any = type(layer)
    biased = bool(layer.bias) if kind in _RECURRENT else getattr(layer, "bias", None) is not None
    new: Any
    if kind is nn.Linear:
        new = kind(size_in, size_out, biased)
    elif kind in CONVOLUTIONS:
        stride, padding = (1, "same") if keep_shape else (layer.stride, layer.padding)
        groups = size_in if layer.groups == layer.in_channels > 1 else layer.groups
        new = kind(
            size_in, size_out, layer.kernel_size, stride, padding, layer.dilation, groups, biased, layer.padding_mode
        )
    elif kind in _RECURRENT:
        extra = {"nonlinearity": layer.nonlinearity} if kind is nn.RNN else {}
        settings = {"bias": biased, "batch_first": layer.batch_first, "bidirectional": layer.bidirectional}
        new = kind(size_in, size_out, n_layers or layer.num_layers, **settings, **extra)
        # Set afterwards, as the constructor warns of dropout with one layer. A rate that did nothing must not start to.
        new.dropout = layer.dropout if layer.num_layers > 1 else 0.0
    elif kind is nn.Embedding:
        names = ("padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse")
        new = kind(size_in, size_out, **{name: getattr(layer, name) for name in names})
    elif kind is nn.LayerNorm:
        new = kind(size_in, layer.eps, layer.elementwise_affine, biased)
    elif kind is nn.GroupNorm:
        new = kind(layer.num_groups, size_in, layer.eps, layer.affine)
    elif kind is nn.PReLU:
        new = kind(size_in if layer.num_parameters > 1 else 1)
    else:
        new = kind(size_in, layer.eps, layer.momentum, layer.affine, layer.track_running_stats)
    weights = next(layer.parameters(), None)
    return new if weights is None else new.to(weights.device, weights.dtype)


def _block(parent: nn.Sequential, layer: nn.Module) -> slice:
    """A layer with the norm, activation and dropout that follow it."""
    modules = list(parent)
    start = stop = modules.index(layer)
    while (stop := stop + 1) < len(modules):
        if not (isinstance(modules[stop], _NORMS) or type(modules[stop]).__module__ in _KEEP_SHAPE):
            break
    return slice(start, stop)


def _is_plain_sequence(module: nn.Module) -> TypeGuard[nn.Sequential]:
    return isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward


def _splice(parent: nn.Sequential, place: slice, new: list[nn.Module]) -> None:
    """Numbered layers are numbered anew, and named ones keep their names."""
    named = list(parent._modules.items())
    named[place] = [("", module) for module in new]
    parent._modules.clear()
    for number, (name, module) in enumerate(named):
        parent.add_module(name if name and not name.isdigit() else str(number), module)


def _parent(model: nn.Module, layer: nn.Module) -> tuple[nn.Module, str]:
    return next((m, name) for m in model.modules() for name, child in m._modules.items() if child is layer)


def _add_batch_norm(model: nn.Module, layer: Any) -> None:
    if not isinstance(layer, DENSE):
        return
    kind = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}[layer.weight.ndim]
    norm = kind(size_out(layer)).to(layer.weight.device, layer.weight.dtype)
    parent, name = _parent(model, layer)
    if not _is_plain_sequence(parent):
        setattr(parent, name, nn.Sequential(layer, norm))
        return
    block = _block(parent, layer)
    if not any(isinstance(module, BatchNorm) for module in list(parent)[block]):
        _splice(parent, slice(block.start + 1, block.start + 1), [norm])
