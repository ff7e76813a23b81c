"""Dropout by layer type (Srivastava et al., 2014): tune it where the model has it, and add it where it has none."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from autoreg.learners.torch.inspect.init import CONVOLUTIONS, configs_of
from autoreg.learners.torch.inspect.trace import RATE_ARGUMENTS, Site, Trace, argument
from autoreg.learners.torch.regularizers.noise import Noise, Rate

KINDS = ("linear", "conv", "recurrent", "attention", "residual", "embedding", "input")
_RATES = (0.0, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5)
_HIGHEST_RATE = {"conv": 0.3, "residual": 0.3, "input": 0.2}
# Hugging Face models are rebuilt from their config, so a rate goes back to the key whose name has one of these words.
_CONFIG_WORDS = {"att": "attention", "classif": "linear", "summary": "linear", "emb": "embedding", "activ": "linear"}


@dataclass(frozen=True)
class Addition:
    """Dropout that exists only while autoreg trains."""

    kind: str
    path: str
    before: bool
    """On the module's input, or else on its output."""


@dataclass(frozen=True)
class DropoutPlan:
    sites: tuple[Site, ...]
    additions: tuple[Addition, ...]
    on_batch: bool
    """Whether input dropout is applied to the batch, as the model has none of its own."""

    @classmethod
    def of(cls, model: nn.Module, trace: Trace, *, float_inputs: bool) -> "DropoutPlan":
        present = {site.kind for site in trace.sites}
        additions = tuple(each for each in _places(model, trace) if each.kind not in present)
        return cls(tuple(trace.sites), additions, float_inputs and "input" not in present)

    def own_rates(self) -> dict[str, float]:
        """For each kind that can act, the model's rate: the mean, where its layers differ."""
        kinds = {each.kind for each in (*self.sites, *self.additions)} | ({"input"} if self.on_batch else set())  # type: ignore[attr-defined]
        rates = {kind: [site.rate for site in self.sites if site.kind == kind] or [0.0] for kind in kinds}
        return {kind: round(fmean(rates[kind]), 6) for kind in KINDS if kind in kinds}

    def rates(self, wanted: Mapping[str, float]) -> list[tuple[Site, float]]:
        """The rate for each site. Dropout on the outputs goes once any rate is changed: it only adds noise there."""
        chosen = {"output": 0.0, **wanted} if wanted else {}
        return [(site, chosen.get(site.kind, site.rate)) for site in self.sites]

    def set_rates(self, model: nn.Module, wanted: Mapping[str, float]) -> None:
        for site, rate in self.rates(wanted):
            _set_rate(model, site, rate)

    @contextmanager
    def applied(self, model: nn.Module, wanted: list[dict[str, float]], noise: Noise) -> Iterator[None]:
        """Train `model` with these rates, for one run or each of a stack's. Kinds left out keep the model's own."""
        for site, *rates in zip(self.sites, *(self.rates(each) for each in wanted), strict=True):
            _set_rate(model, site, _together([rate for _, rate in rates]))
        hooks = []
        for addition in self.additions:
            if rate := _together([each.get(addition.kind, 0.0) for each in wanted]):
                module = model.get_submodule(addition.path)
                drop = partial(drop_units, noise, addition.kind, rate)
                if addition.before:
                    hooks.append(module.register_forward_pre_hook(lambda _, args, f=drop: (f(args[0]), *args[1:])))
                else:
                    hooks.append(module.register_forward_hook(lambda _, __, output, f=drop: f(output)))
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def interceptor(self, wanted: Mapping[str, float]) -> Callable[[], AbstractContextManager[Any]]:
        """A context for the forward pass that changes rates written into calls. It slows every call, so it is rare."""
        return partial(RewriteRates, changed) if (changed := self.changed_calls(wanted)) else nullcontext

    def changed_calls(self, wanted: Mapping[str, float]) -> dict[tuple[str, float, int], float]:
        return {site.call: rate for site, rate in self.rates(wanted) if site.call and rate != site.rate}

    def write_config(self, model: nn.Module, wanted: Mapping[str, float]) -> None:
        tuned = {kind: rate for kind, rate in wanted.items() if any(site.kind == kind for site in self.sites)}
        for config in configs_of(model):
            for key, value in list(vars(config).items()):
                if "dropout" in key or "pdrop" in key:
                    kind = next((kind for word, kind in _CONFIG_WORDS.items() if word in key), "residual")
                    if kind in tuned and (type(value) in (float, int) or value is None):
                        setattr(config, key, tuned[kind])

    def advice(self, kind: str, rate: float) -> str:
        """How the user makes this change."""
        if sites := [site for site in self.sites if site.kind == kind]:
            if all(site.call and site.call[0] == "softmax" for site in sites):
                return f"add nn.Dropout({rate:g}) after the attention's softmax"
            attributes = few([site.attribute for site in sites if site.attribute])
            layers = few([site.path or "the model" for site in sites if site.attribute])
            places = [f"{attributes} of {layers}"] * bool(layers)
            return "set " + " and ".join(places + ["your dropout call"] * any(not site.attribute for site in sites))
        if kind == "input":
            return f"add nn.Dropout({rate:g}) on the inputs"
        added = [each for each in self.additions if each.kind == kind]
        layer = {"conv": "Dropout2d", "embedding": "Dropout1d"}.get(kind, "Dropout")
        place = f"{'before' if added[0].before else 'after'} {few([each.path for each in added])}"
        return f"add nn.{layer}({rate:g}) {place}{', to drop whole tokens' * (kind == 'embedding')}"


def dropout_values(kind: str) -> tuple[float, ...]:
    return tuple(rate for rate in _RATES if rate <= _HIGHEST_RATE.get(kind, 1))


def _set_rate(model: nn.Module, site: Site, rate: Rate) -> None:
    if site.attribute is not None:
        setattr(model.get_submodule(str(site.path)), site.attribute, rate)


def _together(rates: list[float]) -> Rate:
    return tuple(rates) if len(rates) > 1 and any(rates) else rates[0]


def use_cheap_masks(model: nn.Module, noise: Noise) -> None:
    """Drawing a mask costs a CPU more than the layer before it; cutting one from a ready pool costs nothing."""

    def forward(module: nn.Dropout, x: Tensor) -> Tensor:
        return x * noise.mask(module.p, x.shape, x) if module.training and module.p else x

    for module in model.modules():
        if type(module) is nn.Dropout:
            module.forward = partial(forward, module)  # type: ignore[method-assign]


def few(names: list[str]) -> str:
    names = [f"layer {name}" if name[:1].isdigit() else name for name in dict.fromkeys(names)]
    return ", ".join(names) if len(names) <= 3 else f"{', '.join(names[:2])} and {len(names) - 2} more"


def _places(model: nn.Module, trace: Trace) -> Iterator[Addition]:
    """Dropout goes on the input of the next weighted layer: so after norms and activations, and never on outputs."""
    layers = {path: model.get_submodule(path) for path in trace.layers}
    between_convs = [p for p, m in layers.items() if isinstance(m, CONVOLUTIONS) and trace.layers[p].kind == "conv"]
    for path, module in layers.items():
        if isinstance(module, nn.Linear) and trace.layers[path].kind in ("linear", "conv"):
            yield Addition("linear", path, before=True)
        elif path in between_convs:
            yield Addition("conv", path, before=True)
        elif path == trace.head:
            continue
        elif isinstance(module, CONVOLUTIONS) and not between_convs:
            yield Addition("conv", path, before=False)
        elif isinstance(module, nn.Embedding | nn.EmbeddingBag):
            yield Addition("embedding", path, before=False)
        elif isinstance(module, nn.RNNBase | nn.RNNCellBase):
            yield Addition("recurrent", path, before=False)
    for path in dict.fromkeys(trace.branches):
        if not f"{trace.head}.".startswith(f"{path}.") and trace.branches.count(path) == trace.calls[path]:
            yield Addition("residual", path, before=False)


def drop_units(noise: Noise, kind: str, rate: Rate, x: Any) -> Any:
    if not noise.training or x is None:
        return x
    if isinstance(x, nn.utils.rnn.PackedSequence):
        return x._replace(data=drop_units(noise, kind, rate, x.data))
    if isinstance(x, tuple):  # a recurrent layer's outputs and its last states
        return tuple(drop_units(noise, kind, rate, part) for part in x)
    shape = x.shape
    if kind == "conv":  # whole channels (Tompson et al., 2015)
        shape = (*x.shape[:2], *[1] * (x.ndim - 2))
    elif kind == "embedding" and x.ndim > 2:  # whole tokens (Gal and Ghahramani, 2016)
        shape = (*x.shape[:-1], 1)
    return x * noise.mask(rate, torch.Size(shape), x)


class RewriteRates(TorchFunctionMode):
    """Changes dropout rates that are written into calls, by (function, present rate, dimensions of the input)."""

    def __init__(self, rates: Mapping[tuple[str, float, int], float]) -> None:
        super().__init__()
        self.rates = rates

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "softmax" and args and (rate := self.rates.get((name, 0.0, args[0].ndim))):
            return nn.functional.dropout(func(*args, **kwargs), rate)
        if name in RATE_ARGUMENTS:
            place, keyword = RATE_ARGUMENTS[name]
            first = args[0] if args else next(iter(kwargs.values()))
            rate = self.rates.get((name, argument(args, kwargs, place, keyword, 0.0), first.ndim))
            if rate is not None and len(args) > place:
                args = (*args[:place], rate, *args[place + 1 :])
            elif rate is not None:
                kwargs = kwargs | {keyword: rate}
        return func(*args, **kwargs)
