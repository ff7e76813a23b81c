"""Make a model wider, deeper or shallower, or freeze its lower layers. A change is checked by running it."""

import copy
from dataclasses import dataclass
from typing import Any

from torch import nn

from autoreg.learners.torch.origin import CONVOLUTIONS, DENSE, BatchNorm
from autoreg.learners.torch.survey import Survey

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.LayerNorm, nn.GroupNorm)
_RECURRENT = (nn.LSTM, nn.GRU, nn.RNN)
_RESIZABLE = (*DENSE, *_NORMS, *_RECURRENT, nn.Embedding, nn.PReLU)
_KEEP_SHAPE = ("torch.nn.modules.activation", "torch.nn.modules.dropout")


@dataclass(frozen=True)
class Chain:
    """The weighted layers in the order they run, each with the layer that feeds it. It is plain data."""

    feeds: dict[str, str | None]
    head: str

    @classmethod
    def of(cls, model: nn.Module, survey: Survey) -> "Chain | None":
        """None unless all the weights sit, unshared, in layers whose sizes can be set."""
        layers = [model.get_submodule(path) for path in survey.layers]
        owned = [id(parameter) for layer in layers for parameter in layer.parameters(recurse=False)]
        plain = all(type(layer) in _RESIZABLE and not layer._forward_pre_hooks for layer in layers)
        used = {id(parameter) for name, parameter in model.named_parameters() if name not in survey.unused}
        if not plain or len(owned) != len(set(owned)) or not used <= set(owned) or not survey.head:
            return None
        return cls({path: origin.layer for path, origin in survey.layers.items()}, survey.head)

    def hidden(self, model: nn.Module) -> list[str]:
        sized = (*DENSE, *_RECURRENT, nn.Embedding)
        return [path for path in self.feeds if path != self.head and isinstance(model.get_submodule(path), sized)]

    def reshape(self, model: nn.Module, *, width: float = 1, depth: int = 0, batch_norm: bool = False) -> None:
        """Change `model` in place. Layers that change size get fresh weights."""
        hidden = self.hidden(model)
        if width != 1:
            self._widen(model, hidden, width)
        # Layers are taken by reference from here on, because insertions renumber a Sequential.
        layers = [model.get_submodule(path) for path in hidden]
        if depth:
            layers = self._deepen(model, hidden, depth)
        for layer in layers if batch_norm else ():
            _add_batch_norm(model, layer)

    def _widen(self, model: nn.Module, hidden: list[str], width: float) -> None:
        sizes = {path: size_out(model.get_submodule(path)) for path in hidden}
        wider = {path: max(1, round(size * width)) for path, size in sizes.items()}
        for path, feed in self.feeds.items():
            layer = model.get_submodule(path)
            # A flattened feature map is a multiple of the channels that feed it.
            size_in = _size_in(layer) * wider[feed] // sizes[feed] if feed in sizes else _size_in(layer)
            model.set_submodule(path, _rebuilt(layer, size_in, wider.get(path) or size_out(layer)))

    def _deepen(self, model: nn.Module, hidden: list[str], depth: int) -> list[nn.Module]:
        layers = [model.get_submodule(path) for path in hidden]
        last, parent = layers[-1], model.get_submodule(hidden[-1].rpartition(".")[0])
        if isinstance(last, _RECURRENT):
            if last.num_layers + depth < 1:
                raise ValueError("no recurrent layer would be left")
            model.set_submodule(hidden[-1], _rebuilt(last, last.input_size, last.hidden_size, last.num_layers + depth))
            return layers
        if not isinstance(parent, nn.Sequential) or not isinstance(last, DENSE):
            raise ValueError("the last hidden layer is not in an nn.Sequential")
        for _ in range(depth):
            block = _block(parent, last)
            layers.append(_rebuilt(last, size_out(last), size_out(last), keep_shape=True))
            copies = [
                _rebuilt(m, _size_in(m), 0) if isinstance(m, _NORMS) else copy.deepcopy(m)
                for m in list(parent)[block][1:]
            ]
            _splice(parent, slice(block.stop, block.stop), [layers[-1], *copies])
        head = model.get_submodule(self.head) if depth < 0 else None
        for _ in range(-depth):
            last = layers.pop()
            if not layers or last not in parent or head is None:
                raise ValueError("no hidden layer would be left")
            _splice(parent, _block(parent, last), [])
            if _size_in(last) != size_out(last):
                _replace(model, head, head := _rebuilt(head, _size_in(last), size_out(head)))
        return layers


def stages(model: nn.Module, survey: Survey) -> list[list[str]]:
    """The trainable weights in running order, one list for each weighted layer together with the norms after it."""
    found: list[list[str]] = []
    for path in survey.layers:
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
    biased = (
        getattr(layer, "bias", None) not in (None, False)
        if kind in _RECURRENT
        else getattr(layer, "bias", None) is not None
    )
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
        new.dropout = layer.dropout  # set afterwards: the constructor warns of dropout with one layer
    elif kind is nn.Embedding:
        new = kind(
            size_in,
            size_out,
            layer.padding_idx,
            layer.max_norm,
            layer.norm_type,
            layer.scale_grad_by_freq,
            layer.sparse,
        )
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


def _splice(parent: nn.Sequential, place: slice, new: list[nn.Module]) -> None:
    modules = list(parent)
    modules[place] = new
    parent._modules.clear()
    parent.extend(modules)


def _parent(model: nn.Module, layer: nn.Module) -> tuple[nn.Module, str]:
    return next((m, name) for m in model.modules() for name, child in m._modules.items() if child is layer)


def _replace(model: nn.Module, old: nn.Module, new: nn.Module) -> None:
    setattr(*_parent(model, old), new)


def _add_batch_norm(model: nn.Module, layer: Any) -> None:
    if not isinstance(layer, DENSE):
        return
    kind = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}[layer.weight.ndim]
    norm = kind(size_out(layer)).to(layer.weight.device, layer.weight.dtype)
    parent, _ = _parent(model, layer)
    if not isinstance(parent, nn.Sequential):
        _replace(model, layer, nn.Sequential(layer, norm))
        return
    block = _block(parent, layer)
    if not any(isinstance(module, BatchNorm) for module in list(parent)[block]):
        _splice(parent, slice(block.start + 1, block.start + 1), [norm])
