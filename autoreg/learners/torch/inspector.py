"""Look inside a network for diagnosis. Every probe works on copies or leaves the model as it was."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from autoreg.core.options import Options
from autoreg.core.randomness import private_randomness, seed_all
from autoreg.data.inputs import Rows, each, leaves
from autoreg.data.problem import Problem
from autoreg.learners.inspector import Inspector, ModelInfo, Repair, Variant
from autoreg.learners.runs import Run
from autoreg.learners.torch import repairs
from autoreg.learners.torch.inspect.feed import Feed, in_order
from autoreg.learners.torch.inspect.init import DENSE, BatchNorm, clone, in_mode
from autoreg.learners.torch.inspect.probe import Example
from autoreg.learners.torch.inspect.returned import graph_of, weights_in
from autoreg.learners.torch.models.capacity import size_out
from autoreg.learners.torch.parameters import central_lr, is_adam
from autoreg.learners.torch.train.forward import Task, evaluate

if TYPE_CHECKING:
    from autoreg.learners.torch.learner import TorchLearner

_LOSSES = {
    "CrossEntropyLoss": nn.functional.cross_entropy,
    "NLLLoss": nn.functional.nll_loss,
    "BCEWithLogitsLoss": nn.functional.binary_cross_entropy_with_logits,
    "BCELoss": nn.functional.binary_cross_entropy,
}
_SAMPLE_ROWS = 512
_ROUNDING = 1e-4
"""Relative to an output's size, a smaller difference may come from the order of additions."""


class TorchInspector(Inspector):
    def __init__(self, learner: "TorchLearner", problem: Problem, options: Options) -> None:
        self.learner, self.probe, self.options = learner, learner.probe, options
        call_spec, own_step = self.probe.loss.call_spec, options.training.step is not None
        self.feed = Feed(problem.inputs, call_spec, self.probe.device, own_step=own_step, resident=False)
        self.y = problem.y
        self.sample = problem.split.train[:: 1 + len(problem.split.train) // _SAMPLE_ROWS]

    @property
    def minds_scale(self) -> bool:
        first = next(iter(self.probe.trace.layers), "")
        return not isinstance(self.probe.model.get_submodule(first), BatchNorm)

    def model_info(self) -> ModelInfo:
        probe, model, trace, loss = self.probe, self.probe.model, self.probe.trace, self.options.training.loss
        modules = dict(model.named_modules())
        norms = [path for path in trace.calls if isinstance(modules.get(path), BatchNorm)]
        sites = [site for site in trace.sites if site.rate]
        dropped = [
            (path, o.op, o.dropped.site) for path, o in trace.layers.items() if o.dropped and o.dropped.site.rate
        ]
        hidden = [(path, size) for path in trace.layers if path != trace.head and (size := size_out(modules[path]))]
        before_norm = list(trace.calls)[: list(trace.calls).index(norms[-1])] if norms else []
        changing = [*(site.path or "model" for site in sites), *norms]
        with in_mode(model, training=False), private_randomness(0):
            usual = _seeded_output(model, probe.example, 0)
            trained_by = probe.example.total(model) if probe.loss.whole else usual  # which includes a second head
            detached = _without_gradient(model, trained_by) - trace.unused
            with torch.no_grad():
                randomness = _difference(usual, _seeded_output(model, probe.example, 1), usual)
                if probe.loss.target.by_loss and not any(site.call for site in sites):
                    randomness = 0.0  # a VAE samples in eval mode on purpose
                mixing = _mixing(model, probe.example, usual)
                random_layers = _first_random_layer(model, probe.example) if randomness else ()
        return ModelInfo(
            last_op=probe.loss.call_spec.link if probe.loss.call_spec.link != "none" else trace.output.op,
            last_layer=trace.output.module or "",
            loss=next((name for name, call in _LOSSES.items() if loss is call or type(loss).__name__ == name), None),
            unregistered=tuple(repairs.plain_containers(model)),
            unused=_layers_of(name for name in trace.unused if model.get_parameter(name).requires_grad),
            detached=_layers_of(detached),
            randomness=randomness,
            random_layers=random_layers,
            mixing=mixing,
            mixing_layers=_mixing_layers(model) if mixing else {},
            in_train_mode=tuple(path for path in changing if modules.get(path, model).training),
            batch_norms=tuple(norms),
            dropout_into_norm=tuple(path for path, _, _ in dropped if path in norms),
            dropout_before_norm=any(site.rate >= 0.25 and site.path in before_norm for site in sites),
            dropout_after_selu=tuple(
                str(site.path) for _, op, site in dropped if op == "selu" and type(modules.get(site.path)) is nn.Dropout
            ),
            dropouts=tuple((site.path or "a dropout call", site.kind, site.rate) for site in sites),
            narrowest=min(hidden, key=lambda layer: layer[1], default=None),
            usual_lr=self._usual_lr(),
            usual_decay=1e-2 if self.learner.optimization.decoupled else 1e-4,
            pretrained=probe.suggests_training,
            standardised_target=bool(probe.loss.call_spec.scale),
        )

    def inputs(self, rows: Rows) -> np.ndarray | None:
        example = self.probe.example.inputs
        if not (torch.is_tensor(example) and example.is_floating_point()):
            return None
        pieces = [(block.rows, block.inputs.cpu().numpy()) for block in self.feed.blocks(rows, len(rows))]
        return in_order(pieces, rows, np.concatenate) if len({x.shape[1:] for _, x in pieces}) == 1 else None

    def outputs(self, run: Run | None, rows: Rows, mode: Literal["eval", "train", "recomputed"]) -> np.ndarray | None:
        model, loss = self._model(run).train(mode == "train"), self.probe.loss
        if mode == "recomputed" and not self._recompute_statistics(model):
            return None
        # Neither the user's weights nor exported ones give a standardised target.
        loss = replace(loss, call_spec=replace(loss.call_spec, shift=[], scale=[]))
        return evaluate(model, Task(self.feed, self.y, None, loss, self.options.training, self.options.seed), rows)

    def dead_units(self, run: Run | None) -> dict[str, float]:
        model, watcher = self._model(run).eval(), _Activity()
        for path, module in model.named_modules():
            if isinstance(module, DENSE):
                module.register_forward_hook(partial(watcher.passed, path))
        with watcher:
            self._passes(model, self.sample)
        return {path: 1 - float(alive.float().mean()) for path, alive in watcher.alive.items()}

    def variant(self, repair: Repair) -> Variant | None:
        model, training = clone(self.probe.model), self.options.training
        if repair == "infer_loss":
            return Variant(model, replace(training, loss=None))
        if repair == "raw_target":  # a target is standardised only where the last layer can take its units back
            model.register_forward_hook(_times_one)
            return Variant(model, replace(training, loss=training.loss or partial(nn.functional.mse_loss)))
        change: dict[str, Callable[[nn.Module], bool]] = {
            "standardise_inputs": self._standardise,
            "drop_activation": partial(repairs.end_at, head=self.probe.trace.head),
            "register_layers": repairs.register_layers,
            "batch_first": repairs.put_batch_first,
            "leaky_units": repairs.make_units_leaky,
        }
        return Variant(model, training) if change[repair](model) else None

    def _standardise(self, model: nn.Module) -> bool:
        if (inputs := self.inputs(self.sample)) is None:
            return False
        kept = 1 if "conv" in self.probe.trace.kinds else inputs.ndim - 1
        over = [axis for axis in range(inputs.ndim) if axis != kept or axis == 0]
        spread, mean = torch.std_mean(torch.as_tensor(inputs), over, keepdim=True)
        return repairs.standardise_inputs(model, mean, spread.where(spread > 0, 1))

    def _usual_lr(self) -> float:
        if is_adam(self.learner.optimization):
            return min(1e-3, central_lr(self.probe, self.learner.optimization))
        make: Any = self.options.training.optimizer
        kind = getattr(make, "func", make)
        if kind is torch.optim.SGD:
            return 0.1 * (1 - getattr(make, "keywords", {}).get("momentum", 0))
        default = getattr(inspect.signature(kind).parameters.get("lr"), "default", None)
        return float(default) if isinstance(default, float | int) else self.learner.optimization.lr or 1e-3

    def _model(self, run: Run | None) -> nn.Module:
        if run is None:
            return clone(self.probe.model)
        return self.learner.export([run]).model.to(self.probe.device, self.probe.loss.call_spec.float_type)

    def _passes(self, model: nn.Module, rows: Rows, rng: Any = None) -> list[tuple[Rows, Tensor]]:
        call_spec = self.probe.loss.call_spec
        with torch.no_grad():
            return [
                (block.rows, call_spec.call(model, block.inputs, self.options.training.step))
                for block in self.feed.blocks(rows, call_spec.rows_at_once, rng, least=2)
                if len(block.rows) > 1 or rng is None
            ]

    def _recompute_statistics(self, model: nn.Module) -> bool:
        norms = [module for module in model.modules() if isinstance(module, BatchNorm) and module.track_running_stats]
        for norm in norms:
            norm.reset_running_stats()
            norm.momentum, norm.training = None, True
        if norms:
            self._passes(model, self.sample, np.random.default_rng(0))
        model.eval()
        return bool(norms)


class _Activity(TorchFunctionMode):
    """Notes which units each ReLU lets through, under the name of the layer before it."""

    def __init__(self) -> None:
        super().__init__()
        self.alive: dict[str, Tensor] = {}
        self.last: tuple[str, int, torch.Size] | None = None

    def passed(self, path: str, layer: nn.Module, _: Any, output: Tensor) -> None:
        self.last = path, -1 if isinstance(layer, nn.Linear) else 1, output.shape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in ("relu", "relu_") and self.last:
            (path, axis, shape), self.last = self.last, None
            if result.ndim == len(shape) > 1 and result.shape[axis] == shape[axis]:
                alive = (result > 0).movedim(axis, 0).flatten(1).any(1)
                self.alive[path] = alive | self.alive.get(path, alive)
        return result


def _times_one(_: nn.Module, __: Any, output: Any) -> Any:
    return output * 1 if torch.is_tensor(output) else output


def _layers_of(parameters: Any) -> tuple[str, ...]:
    return tuple(sorted({name.rpartition(".")[0] or name for name in parameters}))


def _seeded_output(model: nn.Module, example: Example, seed: int) -> Tensor:
    seed_all(seed)
    return example.output(model)


def _without_gradient(model: nn.Module, output: Tensor) -> set[str]:
    """Read from the graph, which costs less than a backward pass."""
    if any("Checkpoint" in node.name() for node in graph_of(output)):  # it hides the layers inside it
        return set()
    reached = weights_in(output)
    return {name for name, weight in model.named_parameters() if weight.requires_grad and id(weight) not in reached}


def _difference(one: Tensor, other: Tensor, outputs: Tensor) -> float:
    """As a share of how much `outputs` differ between rows."""
    if one.shape != other.shape or (change := float((one - other).abs().max())) <= _ROUNDING * float(one.abs().max()):
        return 0.0
    return change / max(float((outputs - outputs.mean(0)).abs().max()), change / 10)


def _mixing(model: nn.Module, example: Example, usual: Tensor) -> float:
    """Replace every other row by copies of the middle one: its output should stay."""
    count = len(usual)
    if count < 2 or not all(torch.is_tensor(part) and part.shape[:1] == (count,) for part in leaves(example.inputs)):
        return 0.0
    middle = count // 2
    alone = replace(example, inputs=each(lambda part: part[[middle] * count], example.inputs))
    try:
        return _difference(usual[middle], _seeded_output(model, alone, 0)[middle], usual)
    except Exception:  # a model may need rows that differ, as a contrastive one does
        return 0.0


def _mixing_layers(model: nn.Module) -> dict[str, str]:
    found = dict.fromkeys(repairs.time_first_layers(model), "batch_first=False")
    for path, module in model.named_modules():
        if isinstance(module, BatchNorm) and not module.track_running_stats:
            found[path] = "track_running_stats=False"
        elif isinstance(module, nn.Softmax | nn.LogSoftmax) and module.dim == 0:
            found[path] = "dim=0"
    return found


def _first_random_layer(model: nn.Module, example: Example) -> tuple[str, ...]:
    """The first module to take or give other values in a second pass, or the one whose own code ran before it."""
    model, passes, stack = clone(model), list[list[tuple[str, Tensor]]](), list[str]()

    def enter(path: str, _: nn.Module, args: Any) -> None:
        passes[-1] += [(stack[-1], value.clone()) for value in args[:1] if stack and torch.is_tensor(value)]
        stack.append(path)

    def leave(_: nn.Module, __: Any, output: Any) -> None:
        path = stack.pop()
        passes[-1] += [(path, output.clone())] if torch.is_tensor(output) else []

    for path, module in model.named_modules():
        module.register_forward_pre_hook(partial(enter, f"{path}.forward" if module._modules and path else path))
        module.register_forward_hook(leave)
    for seed in (0, 1):
        passes.append([])
        _seeded_output(model, example, seed)
    differing = (path for (path, one), (_, other) in zip(*passes, strict=False) if not torch.equal(one, other))
    return (next(differing, "") or f"{type(model).__name__}.forward",)
