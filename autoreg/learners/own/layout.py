"""Where a prepared model can take dropout and which shapes it can have, found by replaying a real call on copies."""

import math
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from autoreg.core.randomness import private_randomness
from autoreg.learners.own.configs import ConfigSizes
from autoreg.learners.own.hooks import AddedDropout, RewrittenRates, copy_without_hooks
from autoreg.learners.own.settings import shape_key, with_tuples
from autoreg.learners.torch.inspect.init import clone, looks_pretrained
from autoreg.learners.torch.inspect.trace import Site, Trace, trace
from autoreg.learners.torch.models.capacity import MAX_GROWN_PARAMETERS, Chain
from autoreg.learners.torch.models.shape_check import Behaviour, check_layers, check_outputs
from autoreg.learners.torch.regularizers.dropout import Addition, DropoutPlan

WIDTHS, DEPTHS = (0.5, 1.0, 2.0), (-1, 0, 1)
_USE_SUGGEST = "autoreg.suggest can search a size that you pass to its constructor"

Calls = Mapping[str, tuple[tuple[Any, ...], dict[str, Any]]]
"""By path, the arguments of the model itself or, where the user's code calls its parts, of each part in order."""


@dataclass
class Layout:
    modules: list[str]
    """The model's `module_names`. What follows holds for a model with the same ones."""
    sizes: dict[str, int]
    """The number of weights for each width and depth that ran, by `shape_key`."""
    pretrained: bool = False
    plans: dict[str, DropoutPlan] = field(default_factory=dict)
    """By depth, since adding a layer renames others."""
    chain: Chain | ConfigSizes | None = None
    """What gives the model another shape."""
    objections: dict[str, str] = field(default_factory=dict)
    """Why `dropout`, `width` or `depth` cannot act."""

    @classmethod
    def from_dict(cls, plain: dict[str, Any]) -> Self:
        def plan(sites: list[dict[str, Any]], additions: list[dict[str, Any]], **rest: Any) -> DropoutPlan:
            made = tuple(Site(**with_tuples(site)) for site in sites)
            return DropoutPlan(made, tuple(Addition(**each) for each in additions), **rest)

        layout = cls(**plain)
        layout.plans = {depth: plan(**each) for depth, each in plain["plans"].items()}
        if chain := plain["chain"]:
            layout.chain = Chain(**chain) if "feeds" in chain else ConfigSizes(**chain)
        return layout


def module_names(model: nn.Module) -> list[str]:
    return [f"{path}:{type(module).__name__}" for path, module in model.named_modules()]


def count_weights(model: nn.Module) -> int:
    return sum(p.numel() for p in model.parameters() if not nn.parameter.is_lazy(p))


def apply_dropout(model: nn.Module, plan: DropoutPlan, wanted: dict[str, float], owner: int) -> None:
    plan.set_rates(model, wanted)
    for addition in plan.additions:
        if rate := wanted.get(addition.kind):
            AddedDropout(model.get_submodule(addition.path), owner, addition, rate)
    if plan.interceptor(wanted) is not nullcontext:
        running: list[ExitStack] = []
        for module in model.modules():
            if module is model or not type(module).__module__.startswith("torch."):
                RewrittenRates(module, owner, plan, wanted, running)


@dataclass(frozen=True)
class _Replay:
    calls: Calls

    def output(self, model: nn.Module) -> Tensor:
        """The predictions. A model that also returns its loss is taken at the first output that has dimensions."""
        output = torch.zeros(())

        def fresh(tensor: Tensor) -> Tensor:
            # What the user's code does between two parts is unseen. Adding zero shows that one feeds the other.
            return tensor.detach().clone() if tensor.grad_fn is None else tensor.detach() + 0 * output.mean()

        for path, arguments in self.calls.items():
            args, kwargs = tree_map_only(Tensor, fresh, arguments)
            returned = tree_leaves(model.get_submodule(path)(*args, **kwargs))
            tensors = [leaf for leaf in returned if isinstance(leaf, Tensor) and leaf.is_floating_point()]
            output = next((tensor for tensor in tensors if tensor.ndim), tensors[0] if tensors else output)
        return output


def find_layout(model: nn.Module, calls: Calls, *, compiled: bool, fixed_shape: str | None) -> Layout:
    """Neither the model nor any random generator changes. `fixed_shape` is a reason to try no other shape."""
    layout = Layout(module_names(model), {shape_key(1, 0): count_weights(model)})
    try:
        if not calls:
            raise LookupError("neither it nor one of its parts was called with gradients on")
        with private_randomness(0), torch.compiler.set_stance("force_eager"), torch.no_grad():
            layout.pretrained = looks_pretrained(model)
            copy, replay = copy_without_hooks(model), _Replay(calls)
            found, layout.plans["0"] = _trace(copy, replay, compiled)
            may_rebuild = not (fixed_shape or layout.pretrained) and count_weights(model) <= MAX_GROWN_PARAMETERS
            layout.chain = Chain.of(copy, found) or (ConfigSizes.of(copy) if may_rebuild else None)
            if reason := fixed_shape or _objection_to_shapes(layout, calls):
                layout.objections = dict.fromkeys(("width", "depth"), reason)
            else:
                _try_shapes(copy, replay, layout, compiled)
    except Exception as error:  # whatever a copy does, the user's own run must go on
        reason = f"the model's pass could not be repeated on a copy ({type(error).__name__}: {error})"
        return replace(layout, plans={}, chain=None, objections=dict.fromkeys(("dropout", "width", "depth"), reason))
    return layout


def _trace(model: nn.Module, replay: _Replay, compiled: bool) -> tuple[Trace, DropoutPlan]:
    """The model keeps the modes that it trains in, so the plan leaves out whatever is in eval mode."""
    found = trace(model, lambda: replay.output(model))
    path, (args, _) = next(iter(replay.calls.items()))
    takes_floats = bool(args) and isinstance(args[0], Tensor) and args[0].is_floating_point() and args[0].ndim > 1
    plan = DropoutPlan.of(model, found, float_inputs=takes_floats)
    additions = (*plan.additions, *[Addition("input", path, before=True)] * plan.on_batch)

    def trains(each: Site | Addition) -> bool:
        return model.get_submodule(each.path or "").training

    # A rate that is written into a call cannot be changed in compiled code.
    compiled = compiled or any("_orig_mod" in module._modules for module in model.modules())
    sites = [site for site in plan.sites if trains(site) and not (site.call and compiled)]
    return found, replace(plan, sites=tuple(sites), additions=tuple(filter(trains, additions)), on_batch=False)


def _objection_to_shapes(layout: Layout, calls: Calls) -> str | None:
    if layout.pretrained:
        return "the model starts from trained weights, and another shape needs fresh ones"
    if len(calls) > 1:
        return f"your code calls the model's parts one by one; {_USE_SUGGEST}"
    if layout.chain is None:
        return f"the model is no plain chain of layers, and cannot be built again from a config; {_USE_SUGGEST}"
    return None


def _try_shapes(model: nn.Module, replay: _Replay, layout: Layout, compiled: bool) -> None:
    """Run each other width and depth, and count the weights of every pair of those that work."""

    def reshaped(width: float = 1, depth: int = 0) -> nn.Module:
        assert layout.chain is not None
        layout.chain.reshape(changed := clone(model), width=width, depth=depth)
        return changed

    own_size, before = count_weights(model), Behaviour.of(model, replay)  # type: ignore[arg-type]
    widths = [width for width in WIDTHS if width < 1 or 1 < width < math.sqrt(MAX_GROWN_PARAMETERS / own_size)]
    working: dict[str, list[Any]] = {"width": [], "depth": []}
    changes: list[tuple[str, Any]] = [*product(["width"], widths), *product(["depth"], filter(None, DEPTHS))]
    for name, value in changes:
        try:
            after = Behaviour.of(changed := reshaped(**{name: value}), replay)  # type: ignore[arg-type]
            check_outputs(before, after)
            check_layers(before, after)
            if count_weights(changed) == own_size:
                raise ValueError("it would not change this model")
        except ValueError as error:
            layout.objections[name] = f"{str(error).partition(';')[0]}; {_USE_SUGGEST}"
            continue
        working[name].append(value)
        layout.sizes[shape_key(value, 0) if name == "width" else shape_key(1, value)] = count_weights(changed)
        if name == "depth":
            layout.plans[str(value)] = _trace(changed, replay, compiled)[1]
    for width, depth in product(working["width"], working["depth"]):
        layout.sizes[shape_key(width, depth)] = count_weights(reshaped(width, depth))
