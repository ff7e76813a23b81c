"""An engine for each shape of model that a call trains, and the room that runs take on the device."""

import time
from collections import OrderedDict
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from autoreg.core.randomness import derive, seed_all
from autoreg.data.inputs import Rows
from autoreg.learners.identity import digest_of
from autoreg.learners.parameters import Params
from autoreg.learners.runs import Run
from autoreg.learners.torch.inspect.init import clone, frozen_norms, reshuffle
from autoreg.learners.torch.inspect.probe import Probe
from autoreg.learners.torch.models.capacity import freeze_below, stages
from autoreg.learners.torch.models.factory import Factory
from autoreg.learners.torch.regularizers.dropout import DropoutPlan
from autoreg.learners.torch.train.agreement import compare_paths
from autoreg.learners.torch.train.engine import Engine, PathCheck
from autoreg.learners.torch.train.forward import Task
from autoreg.learners.torch.train.weights import BEST, State

_MOST_KEPT, _MOST_PARAMETERS = 24, 20_000_000
_SLOW_SECONDS = 0.3


class Engines:
    def __init__(self, probe: Probe, factory: Factory, plan: DropoutPlan, n_stages: int, device: torch.device) -> None:
        self.probe, self.factory, self.plan, self.device = probe, factory, plan, device
        self.n_stages = n_stages
        self.channels_last = _takes_channels_last(probe)
        size = sum(p.numel() for p in probe.model.parameters())
        self._most = max(1, min(_MOST_KEPT, _MOST_PARAMETERS // size))
        self._kept: OrderedDict[tuple[str, bool], Engine] = OrderedDict()
        self._states: WeakSet[State] = WeakSet()
        self._is_crowded = False
        self.path_check = PathCheck()  # to make the engine that is compared
        self.path_check = compare_paths(probe, plan, device, lambda: self.new({}))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": OrderedDict(), "_states": WeakSet()}

    @property
    def _holds_one(self) -> bool:
        """An accelerator holds only what is training, so that each trial finds its memory as the first did."""
        return self._is_crowded or self.device.type != "cpu"

    def shape_of(self, params: Params) -> str:
        return repr((self.factory.structure(params), params.get("trainable_layers", self.n_stages)))

    def state_basis(self) -> str:
        """A digest of the layout of a `State`, and of the tensors that it leaves to the model, which may be random."""
        fixed: list[torch.Tensor] = []
        for module in self.probe.model.modules():
            weights = dict(module.named_parameters(recurse=False))
            derived = {name.rpartition("_")[0] for name in weights}  # as `weight_norm` derives weight from weight_v
            fixed += [each for each in weights.values() if not (each.requires_grad or self.probe.suggests_training)]
            fixed += [each for name, each in vars(module).items() if torch.is_tensor(each) and name not in derived]
        return digest_of([fixed, self.channels_last, self.path_check, torch.__version__])

    def of(self, params: Params, *, for_stacks: bool = False) -> Engine:
        """Stacks have their own: a tensor that a model keeps from a pass under `vmap` would break a later plain one."""
        if (key := (self.shape_of(params), for_stacks)) not in self._kept:
            while len(self._kept) >= (1 if self._holds_one else self._most):
                self._kept.popitem(last=False)
            self._kept[key] = self.new(params)
        self._kept.move_to_end(key)
        return self._kept[key]

    def at_best(self, run: Run) -> Engine:
        engine = self.of(run.spec.params)
        engine.weights.load(run.state.vectors[BEST], run.state.best_buffers)
        return engine

    def states_to_train(self, runs: list[Run]) -> list[State]:
        """Each run's own, or else its first."""
        if self._holds_one:
            self._park(but=[run.state for run in runs])
        self._states.update(states := [run.state or self._first_state(run) for run in runs])
        return states

    def make_room(self) -> bool:
        """From now on the device holds only the run that is training. False if this was tried already."""
        was_crowded, self._is_crowded = self._is_crowded, True
        self._kept.clear()
        return not was_crowded

    def release(self) -> None:
        """Hold nothing on the device."""
        self._park(but=[])
        self._kept.clear()

    def _park(self, but: list[State]) -> None:
        for state in [state for state in self._states if state not in but]:
            state.park()
            self._states.discard(state)

    def time_a_row(self, task: Task, rows: Rows) -> float:
        """The second pass is timed, since the first loads and picks kernels. Only on a CPU is a slow first believed."""
        on_cpu, at_once = self.device.type == "cpu", task.loss.call_spec.rows_at_once
        engine, rows = self.of({}), rows[: min(256, at_once) if on_cpu else at_once]
        for _ in range(2):
            start = time.perf_counter()
            engine.outputs(task, rows)
            if (seconds := time.perf_counter() - start) > _SLOW_SECONDS and on_cpu:
                break
        return seconds / len(rows)

    def _first_state(self, run: Run) -> State:
        engine = self.of(run.spec.params)
        engine.weights.load(*engine.first)
        if run.spec.repeat and not self.probe.pretrained:
            seed_all(derive(self.factory.seed, run.spec.repeat))
            reshuffle(engine.model)
            engine.weights.pull()
        return engine.weights.new_state()

    def new(self, params: Params) -> Engine:
        """One that no run shares."""
        structure, trainable = self.factory.structure(params), params.get("trainable_layers", self.n_stages)
        model = self.factory.build(structure)
        trace = self.probe.example.trace(model) if structure else self.probe.trace
        if trainable < self.n_stages:
            freeze_below(model, stages(model, trace), trainable)
        frozen, stock = frozen_norms(model), not self.path_check.agrees
        model.to(self.device)
        if self.channels_last and not stock:
            model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        plan = DropoutPlan.of(model, trace, float_inputs=self.probe.float_inputs) if structure else self.plan
        # cuDNN keeps a recurrent layer's weights in a buffer of its own.
        aliased = not (stock or trace.moves_weights) and (self.device.type == "cpu" or "recurrent" not in trace.kinds)
        return Engine(model, trace, plan, frozen, aliased=aliased, path_check=self.path_check)


def _takes_channels_last(probe: Probe) -> bool:
    """Convolutions are faster with the channels last in memory, but a `view` in the model may forbid it."""
    if not any(isinstance(module, nn.Conv2d) for module in probe.model.modules()):
        return False
    try:
        with torch.no_grad():
            probe.example.output(clone(probe.model).to(memory_format=torch.channels_last).eval())  # type: ignore[call-overload]
    except RuntimeError:
        return False
    return True
