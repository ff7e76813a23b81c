"""The PyTorch learner: turns a configuration into a model and its training, and a finished run into a plain model."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import fields, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import nn

from autoreg.core import device
from autoreg.core.errors import InputError
from autoreg.core.options import Options, Training
from autoreg.data.inputs import Rows, thinned
from autoreg.data.problem import Problem
from autoreg.data.streams import Stream
from autoreg.learners.calibration import with_temperature
from autoreg.learners.identity import describe_code, digest_of
from autoreg.learners.protocol import Description, Extensions, Traits
from autoreg.learners.runs import Run, RunSpec
from autoreg.learners.torch.advice import advise
from autoreg.learners.torch.distiller import KEPT_IF_FIXED, TorchDistiller, distillation_values
from autoreg.learners.torch.inspect.feed import Feed
from autoreg.learners.torch.inspect.init import gradient_hooks
from autoreg.learners.torch.inspect.probe import Probe, head_of
from autoreg.learners.torch.inspector import TorchInspector
from autoreg.learners.torch.models.capacity import stages
from autoreg.learners.torch.models.factory import Builder, Factory
from autoreg.learners.torch.models.fitted import FittedNetwork
from autoreg.learners.torch.models.mlp import Mlp
from autoreg.learners.torch.parameters import central_lr, find_parameters
from autoreg.learners.torch.recipe.member import Member
from autoreg.learners.torch.recipe.script import write_recipe
from autoreg.learners.torch.regularizers.augment import likely_augment
from autoreg.learners.torch.regularizers.base import Network, Regularizer
from autoreg.learners.torch.regularizers.dropout import DropoutPlan
from autoreg.learners.torch.regularizers.dropout_rate import dropout_rates
from autoreg.learners.torch.regularizers.registry import regularizers_at
from autoreg.learners.torch.stacker import TorchStacker
from autoreg.learners.torch.train.agreement import try_update
from autoreg.learners.torch.train.engine import Engine
from autoreg.learners.torch.train.engines import Engines
from autoreg.learners.torch.train.export import write_into
from autoreg.learners.torch.train.forward import Task
from autoreg.learners.torch.train.optimization import Optimization
from autoreg.learners.torch.train.precision import choose_precision
from autoreg.learners.torch.train.refit import plan_refit
from autoreg.learners.torch.train.settings import StepSettings
from autoreg.learners.torch.train.step import WARM_UP_STEPS, Session
from autoreg.learners.torch.train.updates import TUNED_BETAS
from autoreg.learners.torch.train.weights import UNAVERAGED
from autoreg.learners.torch.tunables import TorchTunables

_SHARED_UP_TO = 5_000_000
"""A model with more parameters trains one trial at a time on all cores: its state would cost too much to send."""


@contextmanager
def torch_scope(cores: int) -> Iterator[None]:
    threads, flushing = torch.get_num_threads(), bool(torch.tensor(1e-40, dtype=torch.float32, device="cpu") * 1 == 0)
    torch.set_num_threads(cores)
    torch.set_flush_denormal(True)  # decay and L1 drive weights into a range where some CPUs are a hundred times slower
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.set_flush_denormal(flushing)
        torch.set_num_threads(threads)


def _check_lightning(model: nn.Module, training: Training) -> list[str]:
    """Refuse a module whose own training code would be ignored, unless `training` stands in for it. Returns notes."""
    is_lightning = any(kind.__name__ == "LightningModule" for kind in type(model).__mro__)
    names = ("training_step", "configure_optimizers") if is_lightning else ()
    own = " and ".join(
        name for name in names if not getattr(type(model), name).__qualname__.startswith("LightningModule.")
    )
    if own and training == Training():
        raise InputError(
            f"{type(model).__name__} has its own {own}, which autoreg's loop does not call. Pass the module itself to "
            "autoreg.tune(module, data, trainer={...}), or describe how you train with "
            "training=autoreg.Training(optimizer=..., scheduler=..., loss=..., step=...)."
        )
    return [f"Your Training(...) is used in place of the module's own {own}."] if own else []


class TorchLearner:
    def __init__(
        self,
        probe: Probe,
        builder: Builder | None,
        problem: Problem,
        options: Options,
        devices: Sequence[str],
        home: tuple[torch.device, torch.dtype],
        given: nn.Module | None,
        notes: Sequence[str],
    ) -> None:
        """`given` is the user's own model, of which the probe has a copy. It is never changed."""
        self.probe, self.devices, self.home, self.training = probe, devices, home, options.training
        self.device, self._repeats = torch.device(devices[0]), options.timeout is None
        self._data = problem.inputs, problem.y, problem.weight
        self._train, self.seed = problem.split.train, options.seed
        self._loading = problem.loader, problem.places
        unused_code = _check_lightning(probe.model, self.training)
        self.optimization = Optimization.of(options, probe.model, given, problem, self.task)
        readers = self.training.step, self.training.optimizer
        self.factory = Factory(probe.model, builder, probe.example, options.seed, readers)
        self.plan = DropoutPlan.of(probe.model, probe.trace, float_inputs=probe.float_inputs)
        self.stages = stages(probe.model, probe.trace)
        named = tuple(name for name in self.factory.arguments if name in options.space)
        self.network = Network(probe, self.training, self.plan, named, weighted=problem.weight is not None)
        self.tunables = self._tunables(problem, options)
        self.engines = Engines(probe, self.factory, self.plan, len(self.stages), self.device)
        if not self.optimization.is_default or self.training.mixed_precision:
            self._try_update(problem)
        self.is_dense = problem.is_matrix and probe.trace.kinds <= {"linear"} and self.training.optimizer is None
        self.extensions = self._extensions(problem)
        kept_weights = ["Every trial starts from the supplied weights."] if probe.pretrained else []
        self.traits = self._traits(problem, [*kept_weights, *unused_code, *self.optimization.notes(), *notes])

    def _tunables(self, problem: Problem, options: Options) -> TorchTunables:
        parts, n_stages = (self.factory, self.optimization), len(self.stages)
        found, augment = find_parameters(self.network, *parts, problem, options.space, n_stages=n_stages), False
        if "augment" in found.parameters and "augment" not in self.factory.arguments:
            sample = self.task.feed.sample(thinned(self._train, 256))
            augment = likely_augment(sample.inputs.cpu(), self.task.y[sample.rows])
        return TorchTunables(found.parameters, found.left_out, self.probe, *parts, n_stages, len(self._train), augment)

    def _extensions(self, problem: Problem) -> Extensions:
        plain_rows = isinstance(problem.inputs, np.ndarray) and self.probe.loss.takes_soft_targets
        distils = plain_rows and self.training.scheduler is None and not self.probe.suggests_training
        return Extensions(
            stacker=TorchStacker.of(self, problem),
            distiller=TorchDistiller(self) if distils else None,
            inspector=partial(TorchInspector, self),
            make_room=self._make_room,
            recipe=self._recipe,
            unaveraged=self._unaveraged,
            move_to=self._move_to,
            state_basis=self.engines.state_basis,
        )

    def _traits(self, problem: Problem, notes: list[str]) -> Traits:
        model, loss, row_seconds = self.probe.model, self.probe.loss, self.engines.time_a_row(self.task, self._train)
        can_be_sent = not any(map(gradient_hooks, model.parameters()))
        is_small = sum(p.numel() for p in model.parameters()) <= _SHARED_UP_TO
        ends_in_linear = loss.call_spec.link == "none" and head_of(model, self.probe.trace) is not None
        return Traits(
            max_epochs=self.training.max_epochs,
            seconds_per_epoch=len(self._train) * (3.5 * row_seconds + 5e-7),
            seconds_per_row=row_seconds,
            state_bytes=24 * sum(p.numel() for p in model.parameters() if p.requires_grad),
            may_train_on=self.training.scheduler is None,
            scheduled_training=self.optimization.summary(pretrained=self.probe.suggests_training),
            calibrates=problem.target.kind == "classes" and ends_in_linear and loss.own is None,
            in_workers=not device.several(self.devices) and is_small and can_be_sent,
            devices=device.several(self.devices if can_be_sent else self.devices[:1]),
            own_loss=None if loss.own is None else loss.of_outputs,
            notes=notes,
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "task"}

    @cached_property
    def task(self) -> Task:
        inputs, y, weight = self._data
        feed = Feed(inputs, self.probe.loss.call_spec, self.device, own_step=self.training.step is not None)
        return Task(feed, y, weight, self.probe.loss, self.training, self.seed, *self._loading)

    @contextmanager
    def scope(self, cores: int) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch_scope(cores))
            stack.enter_context(device.working_on(self.device))
            if self.device.type != device.CPU:
                stack.callback(self._leave_device)
                if self._repeats:
                    stack.enter_context(device.repeatable_kernels())
                if isinstance(inputs := self._data[0], Stream):  # on a CPU, every core is training already
                    stack.enter_context(inputs.loader_workers())
            yield

    def _leave_device(self) -> None:
        """A result keeps its learner, which must not keep the device's memory."""
        vars(self).pop("task", None)
        self.engines.release()
        device.free_memory(collect=False)

    def _move_to(self, name: str) -> None:
        if (other := torch.device(name)) != self.device:
            with device.working_on(other):
                self.probe.rehearse(other)
            self.probe, self.device, self.engines.device = self.probe.sized_for(other), other, other

    def open(self, run: Run) -> Session:
        (state,), engine = self.engines.states_to_train([run]), self.engines.of(run.spec.params)
        if (answers := run.spec.distillation_set) is None:
            return Session(engine, self.task, self.optimization, self.step_settings(run, engine), run, state)
        own, growth = self._values(run), self.tunables.n_parameters(run.spec.params) / self.tunables.n_parameters({})
        rate = central_lr(self.probe, self.optimization, math.sqrt(growth))
        values = distillation_values(own, len(run.spec.fold.train), rate, brisk=self.is_dense)
        values |= {name: own.get(name, 0.0) for name in answers.kept & KEPT_IF_FIXED}
        settings = StepSettings(
            **{name: values[name] for name in ("lr", "weight_decay", "batch_size")},
            regularizers=tuple(
                each
                for each in regularizers_at(replace(self.network, plan=engine.plan), values)
                if each.acts or each.name.startswith("dropout_")
            ),
            precision=choose_precision(self.probe, engine, values["batch_size"], self.device.type),
        )
        task = self.task.on(answers.inputs, answers.outputs, answers.weight)
        return Session(engine, task, self.optimization, settings, run, state)

    def _make_room(self, error: Exception) -> bool:
        return isinstance(error, torch.OutOfMemoryError) and self.engines.make_room()

    def outputs(self, run: Run, rows: Rows) -> np.ndarray:
        return with_temperature(self.engines.at_best(run).outputs(self.task, rows), run.best_inverse_temperature)

    def _unaveraged(self, run: Run, rows: Rows) -> np.ndarray:
        engine = self.engines.of(run.spec.params)
        engine.weights.load(run.state.vectors[UNAVERAGED], run.state.best_buffers)
        return engine.outputs(self.task, rows)

    def refit(self, runs: Sequence[Run], rows: Rows, *, seconds: float, repeat: int) -> tuple[Run, int] | None:
        return plan_refit(runs, rows, seconds=seconds, repeat=repeat, scheduled=self.training.scheduler is not None)

    def export(self, runs: Sequence[Run]) -> FittedNetwork:
        call_spec = replace(
            self.probe.loss.call_spec, shift=[], scale=[], dtype=str(self.home[1]).removeprefix("torch.")
        )
        sizes = self.factory.builder.sizes if self.factory.builder else {}
        structures = [sizes | self.factory.structure(run.spec.params) for run in runs]
        members = [self._plain_model(run) for run in runs]
        return FittedNetwork(
            members, structures, call_spec, self.probe.loss.target, self.probe.form, self.training.step
        )

    def describe(self, run: Run) -> Description:
        changed = {
            name: value
            for name, value in run.spec.params.items()
            if name in self.tunables.parameters and value != self.tunables.parameters[name].own
        }
        changes = advise(changed, self.factory, self.network, self.stages, self.optimization)
        return Description(changes, self._techniques(run))

    def _recipe(self, runs: Sequence[Run]) -> str:
        members = []
        for run in runs:
            engine = self.engines.of(run.spec.params)
            members.append(Member(run, engine, self.step_settings(run, engine), self.factory, self.optimization))
        return write_recipe(self.probe, self.task, members, calibrates=self.traits.calibrates)

    def _techniques(self, run: Run) -> list[str]:
        own_optimizer, factor = self.training.optimizer is not None, run.best_inverse_temperature
        outputs_dropped = any(site.kind == "output" for site in self.plan.sites)
        is_standardised = bool(self.probe.loss.call_spec.scale)
        facts = {
            f"{WARM_UP_STEPS} warm-up steps{'' if own_optimizer else f', betas={TUNED_BETAS}'}": not run.spec.plain,
            "weights averaged over training": not run.spec.plain,
            f"distilled from {run.spec.distillation_set}": run.spec.distillation_set is not None,
            f"{'' if len(run.spec.fold.val) else 'the refit '}trained on past max_epochs, to epoch {run.best_epoch}": (
                run.best_epoch > self.traits.max_epochs and not run.spec.distillation_set
            ),
            "dropout on the outputs set to 0": outputs_dropped and bool(self._dropout(run, self.plan)),
            f"the last layer scaled by {factor:.2f} for calibration": factor != 1,
            "the target standardised in training, and its units folded into the last layer": is_standardised,
        }
        return [text for text, holds in facts.items() if holds]

    def identity(self) -> dict[str, str]:
        model, builder = self.probe.model, self.factory.builder
        shapes = [(name, p.shape, p.requires_grad) for name, p in model.named_parameters()]
        code = [type(module).forward for module in model.modules() if not type(module).__module__.startswith("torch.")]
        # The built-in network takes its shape from the data, which has a digest of its own.
        built_in = builder is not None and isinstance(builder.make, Mlp)
        digest = hashlib.sha256(b"mlp" if built_in else repr((model, shapes, describe_code(code))).encode())
        # Fresh random weights differ from call to call, and change nothing that a score means.
        for tensor in model.state_dict().values() if self.probe.suggests_training else ():
            if torch.is_tensor(tensor):
                digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().tobytes())
        return {"model": digest.hexdigest(), "training": digest_of(self._training_settings())}

    def _training_settings(self) -> dict[str, Any]:
        """Keyword-only settings count only when they are used, so that adding one starts no new study."""
        unused = {
            each.name for each in fields(Training) if each.kw_only and getattr(self.training, each.name) == each.default
        }
        settings = {name: value for name, value in vars(self.training).items() if name not in unused}
        if self.training.weight_decay is None:
            settings["weight_decay"] = float(self.optimization.weight_decay or 0)
        settings.pop("scheduler_interval", None)
        if (schedule := self.optimization.schedule) and schedule.interval == "step":
            settings["scheduler_interval"] = "step"
        return settings

    def _try_update(self, problem: Problem) -> None:
        engine, baseline = self.engines.new({}), Run(RunSpec(params={}, fold=problem.split.folds[0], plain=True))
        try_update(engine, self.probe.example, self.optimization, self.step_settings(baseline, engine))

    def _values(self, run: Run) -> dict[str, Any]:
        """The run's settings for training. The builder's arguments only make the model."""
        offered = self.tunables.parameters.keys() - self.factory.arguments.keys()
        own = {name: self.tunables.parameters[name].own for name in offered if not name.startswith("dropout_")}
        values = own | {name: value for name, value in run.spec.params.items() if name in offered}
        lr, batch_size = float(values.get("lr") or self.optimization.lr or 0), int(values.get("batch_size", 64))
        return {"weight_decay": 0.0, **values, "lr": lr, "batch_size": batch_size}

    def regularizers(self, run: Run, plan: DropoutPlan) -> tuple[Regularizer, ...]:
        """Those that act in this run, on a model with this plan."""
        return tuple(each for each in regularizers_at(replace(self.network, plan=plan), self._values(run)) if each.acts)

    def _dropout(self, run: Run, plan: DropoutPlan) -> dict[str, float]:
        return dropout_rates(self.regularizers(run, plan))

    def step_settings(self, run: Run, engine: Engine) -> StepSettings:
        values = self._values(run)
        precision: Callable[[], AbstractContextManager[Any]] = nullcontext
        if mixed := self.training.mixed_precision:
            precision = partial(torch.autocast, self.device.type, getattr(torch, mixed))
        elif not run.spec.plain:
            precision = choose_precision(self.probe, engine, values["batch_size"], self.device.type)
        return StepSettings(
            **{name: values[name] for name in ("lr", "weight_decay", "batch_size")},
            regularizers=self.regularizers(run, engine.plan),
            accumulation_steps=self.training.accumulation_steps,
            average_power=self.optimization.average_power,
            precision=precision,
            scales_loss=mixed == "float16",
        )

    def _plain_model(self, run: Run) -> nn.Module:
        engine, model = self.engines.at_best(run), self.factory.build(run.spec.params)
        rates = self._dropout(run, engine.plan)
        write_into(model, engine, rates, self.probe.loss.call_spec, run.best_inverse_temperature)
        return model.to(self.home[0], self.home[1] if self.home[1].itemsize < 4 else None).eval()
