"""Learn a model's layers by running it once. Its tree of modules misleads: parts go unused, and dropout hides in calls.

Every tensor is traced to the weighted layer that it last came from. Every dropout rate in the model is set to a value
of its own, so that the value arriving at a dropout call shows which attribute controls it.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from autoreg.learners.torch.inspect.init import CONVOLUTIONS

_LAYERS = {"linear": "linear", "addmm": "linear", "embedding": "embedding", "embedding_bag": "embedding"}
_LAYERS |= {f"conv{form}{n}d": "conv" for n in (1, 2, 3) for form in ("", "_transpose")}
_LAYERS |= {name + cell: "recurrent" for name in ("lstm", "gru", "rnn_tanh", "rnn_relu") for cell in ("", "_cell")}
_LAYERS |= {"multi_head_attention_forward": "linear"}
_RESHAPES = {"view", "reshape", "squeeze", "unsqueeze", "flatten", "contiguous", "float", "to", "clone", "view_as"}
_RESHAPES |= {"permute", "transpose", "__getitem__"}
_ADDS = {"add", "add_", "__add__", "__radd__", "__iadd__"}
_PRODUCTS = {"matmul", "__matmul__", "bmm", "einsum"}
_LINKS = {"softmax", "log_softmax", "sigmoid"}
_NORMS = {"batch_norm", "layer_norm", "group_norm", "instance_norm", "rms_norm"}
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
RATE_ARGUMENTS = dict.fromkeys(_DROPOUTS, (1, "p")) | {"scaled_dot_product_attention": (4, "dropout_p")}
"""Where each function takes its dropout rate."""
_KIND_OF_SHARED = ("linear", "residual", "recurrent", "conv", "attention", "embedding", "input", "output")
"""A rate that serves several places goes by the first of these among them."""
_MARK, _MARK_STEP = 0.1234, 1e-6


@dataclass
class Site:
    """One place where the model applies dropout already."""

    kind: str
    rate: float
    path: str | None = None
    attribute: str | None = None
    """The attribute of the module at `path` that holds the rate. None if it is written into a call."""
    call: tuple[str, float, int] | None = None
    """For a rate written into a call: the function, the rate and the input's number of dimensions.
    Attention written by hand with no dropout counts as a softmax with the rate 0."""


@dataclass
class _Use:
    """One application of a site's rate."""

    site: Site
    kind: str


@dataclass(frozen=True)
class Upstream:
    """Where a tensor came from."""

    kind: str = "input"
    depth: int = 0
    layer: str | None = None
    """The last weighted layer."""
    op: str = ""
    """The last operation that changed values."""
    module: str | None = None
    """The module that returned this very tensor."""
    dropped: _Use | None = None
    """The dropout that it has just passed."""
    rectified: bool = False
    """Whether it is the ReLU of a linear layer's output."""
    sources: frozenset[str] = frozenset()
    """The last weighted layer on every path that leads to it."""
    norms: frozenset[str] = frozenset()
    """The kinds of norm that it has passed since `layer`."""


@dataclass
class Trace:
    layers: dict[str, Upstream] = field(default_factory=dict)
    """Modules with weights in the order of their first call, with the origin of their input."""
    calls: Counter[str] = field(default_factory=Counter)
    kinds: set[str] = field(default_factory=set)
    sites: list[Site] = field(default_factory=list)
    branches: list[str] = field(default_factory=list)
    """Modules whose output is added to a skip connection."""
    output: Upstream = Upstream()
    output_shapes: list[tuple[int, ...]] = field(default_factory=list)
    """Of every tensor that the model returns."""
    heads: set[str] = field(default_factory=set)
    """The layers that make those tensors, apart from single numbers such as a loss."""
    feeding: set[str] = field(default_factory=set)
    """The layers whose output reaches another layer."""
    joined: set[str] = field(default_factory=set)
    """The layers whose output is combined with another path, as in a residual block."""
    repeated_norms: int = 0
    """How often a norm follows another of its kind with no weighted layer between."""
    unused: set[str] = field(default_factory=set)
    """Names of the parameters that took no part."""
    moves_weights: bool = False
    """Whether the pass gives a parameter new storage, as a max-norm constraint may."""
    image_channels: int | None = None
    """Set if a 2-D convolution reads the input."""
    largest_activation: int = 1
    work: Counter[str] = field(default_factory=Counter)
    """Multiplications in the pass, by the path of the linear or convolutional layer."""

    @property
    def head(self) -> str | None:
        """The layer that makes the outputs."""
        return self.output.layer


def trace(model: nn.Module, forward: Callable[[], Tensor]) -> Trace:
    """Trace `forward`, a pass through `model`. The model is left as it was."""
    tracer = _Tracer(model)
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    storage = [(parameter, parameter.data) for parameter in model.parameters()]
    # The rates that are marked below, and any counter that the pass advances.
    numbers = [(m, name, n) for m in model.modules() for name, n in vars(m).items() if type(n) in (int, float)]
    hooks = []
    try:
        for path, module in model.named_modules():
            hooks += [module.register_forward_pre_hook(tracer.enter(path)), module.register_forward_hook(tracer.leave)]
        for mark, site in tracer.marks.items():
            setattr(model.get_submodule(str(site.path)), str(site.attribute), mark)
        with torch.no_grad(), tracer:
            output = forward()
    finally:
        for hook in hooks:
            hook.remove()
        for module, name, number in numbers:
            setattr(module, name, number)
        for buffer, values in buffers:
            buffer.copy_(values)
    found = tracer.found
    found.output = tracer.upstream(output)
    returned = tracer.returned or [output]
    found.output_shapes = [tuple(tensor.shape) for tensor in returned]
    found.heads = {layer for tensor in (output, *returned) if tensor.ndim for layer in tracer.upstream(tensor).sources}
    found.unused = {name for name, parameter in model.named_parameters() if id(parameter) not in tracer.used}
    found.moves_weights = any(parameter.data_ptr() != data.data_ptr() for parameter, data in storage)
    if found.output.dropped is not None:
        found.output.dropped.kind = "output"
    for site in found.sites:
        site.kind = min((use.kind for use in tracer.uses if use.site is site), key=_KIND_OF_SHARED.index)
    if found.output.op == "softmax":  # rewriting every softmax of this rank would drop outputs too
        found.sites = [site for site in found.sites if site.call != ("softmax", 0.0, output.ndim)]
    return found


def _rate_attributes(model: nn.Module) -> Iterator[Site]:
    for path, module in model.named_modules():
        is_dropout = isinstance(module, nn.modules.dropout._DropoutNd)
        for name, value in vars(module).items():
            is_rate = ("drop" in name.lower() or name == "p") and type(value) in (float, int) and 0 <= value < 1
            if is_rate and (value or "drop" in name or is_dropout):
                yield Site("", value, path, name)


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def _returned_tensors(value: Any) -> Iterator[Tensor]:
    """Other objects, such as a cache of keys and values, are the model's own state and not its outputs."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _returned_tensors(item)
    elif is_dataclass(value):
        yield from _returned_tensors([getattr(value, each.name) for each in fields(value)])
    elif isinstance(value, SimpleNamespace):
        yield from _returned_tensors(vars(value))


def argument(args: tuple[Any, ...], kwargs: dict[str, Any], place: int, name: str, default: Any) -> Any:
    return args[place] if len(args) > place else kwargs.get(name, default)


class _Tracer(TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.found, self.model = Trace(), model
        self.marks = {_MARK + i * _MARK_STEP: site for i, site in enumerate(_rate_attributes(model))}
        self.upstreams: dict[int, tuple[Tensor, Upstream]] = {}  # holds the tensors, so that no id is used twice
        self.stack: list[str] = []
        self.used: set[int] = set()
        self.uses: list[_Use] = []
        self.returned: list[Tensor] = []
        self.softmax_ndim = 0

    def upstream(self, tensor: Any) -> Upstream:
        return self.upstreams.get(id(tensor), (None, Upstream()))[1]

    def enter(self, path: str) -> Callable[[nn.Module, Any], None]:
        def hook(module: nn.Module, args: Any) -> None:
            self.stack.append(path)
            self.found.calls[path] += 1
            if any(p is not None for p in module._parameters.values()) or hasattr(module, "parametrizations"):
                self.found.layers.setdefault(path, self.upstream(next(_tensors(args), None)))

        return hook

    def leave(self, module: nn.Module, _: Any, output: Any) -> None:
        path = self.stack.pop()
        if module is self.model:
            self.returned += _returned_tensors(output)
        if isinstance(output, Tensor) and (not module._modules or self.upstream(output).module is None):
            self.upstreams[id(output)] = output, replace(self.upstream(output), module=path)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        made = list(_tensors(result))
        if made:
            operands = list(_tensors([args, list(kwargs.values())]))
            self.used.update(id(tensor) for tensor in operands if isinstance(tensor, nn.Parameter))
            upstream = self._trace(getattr(func, "__name__", ""), operands, args, kwargs)
            if upstream.depth:
                self.found.largest_activation = max(self.found.largest_activation, made[0].numel())
            if upstream.op == getattr(func, "__name__", "") and upstream.op in ("linear", "conv1d", "conv2d", "conv3d"):
                self.found.work[str(upstream.layer)] += made[0].numel() * operands[1][0].numel()
            self.upstreams.update({id(tensor): (tensor, upstream) for tensor in made})
        return result

    def _trace(self, name: str, operands: list[Tensor], args: Any, kwargs: dict[str, Any]) -> Upstream:
        upstreams = [self.upstream(tensor) for tensor in operands]
        source = max(upstreams, key=lambda upstream: upstream.depth, default=Upstream())
        if name in _RESHAPES:
            return replace(source, module=None)
        sources = frozenset[str]().union(*(upstream.sources for upstream in upstreams))
        if len(sources) > 1:
            self.found.joined |= sources
        if name in _LAYERS:
            self._note_layer(name, source, operands[0], args, kwargs)
            self.found.feeding |= sources
            layer = self.stack[-1] if self.stack else None
            return Upstream(_LAYERS[name], source.depth + 1, layer, name, sources=frozenset(self.stack[-1:]))
        if name in RATE_ARGUMENTS:
            attends = name == "scaled_dot_product_attention"
            place, keyword = RATE_ARGUMENTS[name]
            rate = argument(args, kwargs, place, keyword, 0.0 if attends else 0.5)
            flat = source.kind == "recurrent" or (source.kind == "conv" and operands[0].ndim < 3)
            weights = source.op == "softmax" and operands[0].ndim > 2
            kind = "attention" if attends or weights else "linear" if flat else source.kind
            if attends or argument(args, kwargs, 2, "training", True):
                use = self._use(kind, rate, (name, rate, operands[0].ndim))
                return replace(source, module=None, dropped=None if attends else use, op=name if attends else source.op)
            return replace(source, module=None)
        if name == "softmax":
            self.softmax_ndim = operands[0].ndim
        if name in _PRODUCTS and self.softmax_ndim > 2 and any(o.op == "softmax" and not o.dropped for o in upstreams):
            self._use("attention", 0.0, ("softmax", 0.0, self.softmax_ndim))
        if name in _ADDS and len(operands) == 2 and operands[0].shape == operands[1].shape:
            self._note_sum(source, min(upstreams, key=lambda upstream: upstream.depth), operands)
        dropped, rectified = source.dropped if name in _LINKS else None, (name, source.op) == ("relu", "linear")
        self.found.repeated_norms += name in source.norms
        norms = source.norms | ({name} & _NORMS)
        return replace(source, op=name, module=None, dropped=dropped, rectified=rectified, sources=sources, norms=norms)

    def _note_layer(self, name: str, source: Upstream, first: Tensor, args: Any, kwargs: dict[str, Any]) -> None:
        module = self.model.get_submodule(self.stack[-1]) if self.stack else None
        self.found.kinds.add(_LAYERS[name])
        if name == "conv2d" and source.kind == "input" and isinstance(module, CONVOLUTIONS):
            self.found.image_channels = first.shape[1]
        if name == "multi_head_attention_forward":
            self._use("attention", argument(args, kwargs, 10, "dropout_p", 0.0), None)
        if _LAYERS[name] == "recurrent":
            if source.kind == "recurrent" and source.dropped:
                source.dropped.kind = "recurrent"
            if isinstance(module, nn.RNNBase) and module.num_layers > 1:  # with one layer, torch ignores the rate
                self._use("recurrent", module.dropout, None)

    def _note_sum(self, branch: Upstream, skip: Upstream, operands: list[Tensor]) -> None:
        adds_weights = any(isinstance(operand, nn.Parameter) for operand in operands)
        if branch.depth <= skip.depth or branch.kind == "embedding" or adds_weights:
            return
        self.found.kinds.add("residual")
        self.found.joined |= branch.sources
        if branch.dropped is not None:
            branch.dropped.kind = "residual"
        elif (end := branch.module or branch.layer) and end not in self.stack:
            self.found.branches.append(end)

    def _use(self, kind: str, rate: float, call: tuple[str, float, int] | None) -> _Use | None:
        sites = self.found.sites
        site = self.marks.get(rate) or next((site for site in sites if call and site.call == call), None)
        if site is None and call is None:
            return None
        site = site or Site(kind, float(rate), call=call)
        if not any(site is known for known in sites):
            sites.append(site)
        self.uses.append(_Use(site, kind))
        return self.uses[-1]
