"""The torch side of a run: the models that `prepare` was given, with the settings applied or, in trial 0, watched."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, replace

import torch
from torch import nn
from torch.optim.optimizer import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from autoreg.core.errors import InputError
from autoreg.core.randomness import private_randomness
from autoreg.learners.own.hooks import CallRecorder, Scriptable, remove_hooks
from autoreg.learners.own.layout import Layout, apply_dropout, count_weights, find_layout, module_names
from autoreg.learners.own.optimizers import StepHooks, has_optimizer
from autoreg.learners.own.settings import Discovery, Settings
from autoreg.learners.own.space import offered
from autoreg.learners.own.watch import ModeWatch, OptimizerWatch
from autoreg.learners.torch.inspect.init import in_mode, unwrapped
from autoreg.learners.torch.train.optimizers import is_decoupled

_trained_in_a_trial = WeakIdKeyDictionary()


class UnknownModel:
    """A prepared model whose layout will be found at its first step, from the call that the user's code made."""

    def __init__(self, model: nn.Module, owner: int, fixed_shape: str | None) -> None:
        self.model, self.fixed_shape = model, fixed_shape
        self.layout: Layout | None = None
        self.as_prepared = [(module, type(module)) for module in model.modules()]
        self.modes = ModeWatch()
        self.called_parts: dict[str, CallRecorder] = {}
        self.whole = CallRecorder(model, owner, "", self.called_parts)
        for path, part in _parts(model):
            CallRecorder(part, owner, path, self.called_parts)

    @property
    def recorders(self) -> list[CallRecorder]:
        return [self.whole] if self.whole.arguments else list(self.called_parts.values())

    def inspect(self) -> Layout:
        """At the first step, when the modes are those of training and the weights are still the first ones."""
        for recorder in self.called_parts.values() if self.whole.arguments else ():
            recorder.remove()  # they would only cost time
            recorder.arguments = None
        self.layout = self._find(self.fixed_shape)
        return self.layout

    def inspect_late(self) -> Layout:
        """For a model that no optimiser has stepped. It may have been trained by other means."""
        with in_mode(self.model, training=not any(each.trained_in_eval_mode for each in self.recorders)):
            return replace(self._find("no torch.optim.Optimizer stepped the model"), pretrained=False)

    def _find(self, fixed_shape: str | None) -> Layout:
        calls = {each.path: each.arguments for each in self.recorders if each.arguments}
        changed = self.as_prepared != [(module, type(module)) for module in self.model.modules()]
        fixed_shape = "layers are replaced after prepare, or are lazy" if changed else fixed_shape
        layout = find_layout(self.model, calls, compiled=self.whole.compiled, fixed_shape=fixed_shape)
        # With no names to match, each later run finds its own layout at its first step.
        return replace(layout, modules=[]) if changed else layout


def _parts(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The modules that code may call in place of the model, as a `training_step` calls `self.network`."""
    for name, child in model.named_children():
        if type(child).forward is nn.Module.forward:  # a container, such as a ModuleList
            yield from _parts(child, f"{prefix}{name}.")
        elif any(True for _ in child.parameters()) or "drop" in type(child).__name__.lower():
            yield prefix + name, child


class PreparedModels:
    def __init__(self, settings: Settings | None, on_step: Callable[[], None], *, is_trial: bool) -> None:
        self.settings, self.on_step, self.is_trial = settings, on_step, is_trial
        self.changes = settings.changes if settings else {}
        self.dropout = {
            name.removeprefix("dropout_"): rate for name, rate in self.changes.items() if name.startswith("dropout_")
        }
        self.models: list[nn.Module] = []
        self.unknown: list[UnknownModel] = []
        self.optimizers: dict[Optimizer, OptimizerWatch] = {}
        self.fingerprints: list[int] = []
        """Of the weights at each log."""
        # Compiled code is cached by function, and does not notice a model's hooks. Trials would also use up its limit
        # on recompiling, and a run would get kernels that depend on the trials before it.
        torch.compiler.reset()
        self.step_hooks = StepHooks(
            lambda: self.models,
            self._stepped,
            lr_scale=self.changes.get("lr_scale", 1),
            decay=self.changes.get("weight_decay"),
            own_decay=settings.discovery.own.get("weight_decay", 0.0) if settings else 0.0,
        )

    def add(self, given: object, fixed_shape: str | None) -> None:
        if not isinstance(given, nn.Module):
            raise InputError(
                f"prepare takes an nn.Module, not {type(given).__name__}. For another kind of model, call only "
                "suggest and log."
            )
        model = unwrapped(given)
        if any(model is known or any(model is part for part in known.modules()) for known in self.models):
            return
        reshapes = "width" in self.changes or "depth" in self.changes
        self._check(model, must_precede_optimizer=not fixed_shape and (self.settings is None or reshapes))
        self.models.append(model)
        Scriptable(model, id(self))
        if self.settings is None:
            if any(isinstance(each, nn.parallel.DistributedDataParallel) for each in given.modules()):
                fixed_shape = "DistributedDataParallel holds its weights already; call prepare before you wrap it"
            self.unknown.append(UnknownModel(model, id(self), fixed_shape))
        elif reshapes or self.dropout:
            self._apply(model, self.settings.discovery, reshapes=reshapes)

    def _check(self, model: nn.Module, *, must_precede_optimizer: bool) -> None:
        if self.is_trial and any(p in _trained_in_a_trial for p in model.parameters() if p.requires_grad):
            raise InputError(
                "prepare got weights that an earlier trial has trained, so each trial would start where the last one "
                "ended. Build the model inside your function, or pass copy.deepcopy(model)."
            )
        if must_precede_optimizer and has_optimizer(model):
            raise InputError(
                "The optimiser was made before prepare(model), so it would miss the layers that prepare replaces. "
                "Call prepare first, and make the optimiser from the model that it returns."
            )

    def _apply(self, model: nn.Module, discovery: Discovery, *, reshapes: bool) -> None:
        names = module_names(model)
        # The model that had the same place in trial 0 comes first, since two models may differ only in their rates.
        known = [*discovery.layouts[len(self.models) - 1 : len(self.models)], *discovery.layouts]
        layout = next((Layout.from_dict(each) for each in known if each["modules"] == names), None)
        if reshapes and (layout is None or layout.chain is None):
            raise ValueError(  # not an InputError, since it ends only this trial
                "This model has other layers than the one that was tuned, so its width and depth cannot be set. "
                'Tune it again, with space={"width": OFF, "depth": OFF} if its layers vary between trials.'
            )
        if layout is None:  # one of the user's own settings has changed the layers
            self.unknown.append(UnknownModel(model, id(self), "only its dropout is wanted"))
            return
        depth = self.changes.get("depth", 0)
        if reshapes and layout.chain is not None:
            # The new weights follow from the user's seed, and the run then draws what trial 0 drew.
            with private_randomness(_seed_from_state()):
                layout.chain.reshape(model, width=self.changes.get("width", 1), depth=depth)
        if layout.plans:
            apply_dropout(model, layout.plans[str(depth)], self.dropout, id(self))

    def _stepped(self, optimizer: Optimizer) -> None:
        self.on_step()
        for each in self.unknown:
            if each.layout is None and each.recorders and (plans := each.inspect().plans) and self.settings:
                apply_dropout(each.model, plans["0"], self.dropout, id(self))
            each.modes.stepped(each.recorders)
        if self.settings is None:
            if optimizer not in self.optimizers:
                self.optimizers[optimizer] = OptimizerWatch(optimizer)
            self.optimizers[optimizer].stepped()

    def logged(self, point: dict[str, float]) -> None:
        self.fingerprints.append(self._fingerprint())
        watches = self.optimizers.values()
        for watch in watches:
            watch.logged()
        if any(name.startswith(("val", "eval")) for name in point):
            for each in self.unknown:
                each.modes.validated(each.recorders, backward_ran=any(watch.backward_ran for watch in watches))

    def logs_of_present_weights(self) -> list[int]:
        """Counted back from the last log, which is -1, since the code may have logged before it called `prepare`."""
        now = self._fingerprint()
        return [place for place, each in enumerate(self.fingerprints, -len(self.fingerprints)) if each == now]

    def n_parameters(self) -> int:
        return sum(map(count_weights, self.models))

    def _fingerprint(self) -> int:
        """A few values of a few tensors. Sharded tensors are left out: reading one needs every rank."""
        weights = [p for model in self.models for p in model.parameters() if type(p) is nn.Parameter]
        weights = [p for p in weights if p.requires_grad and not p.is_meta]
        sample = weights[:: -(len(weights) // 4 + 1)]
        return hash(tuple(value for p in sample for value in p.detach().flatten()[:16].tolist()))

    def discovery(self, suggested: set[str], shaping: set[str], *, finished: bool) -> Discovery:
        if not self.unknown:
            return Discovery()
        layouts, watches = [each.layout or each.inspect_late() for each in self.unknown], list(self.optimizers.values())
        space = offered(layouts, watches, suggested, shaping)
        found = Discovery(space.parameters, left_out=space.left_out, layouts=[asdict(each) for each in layouts])
        found.training["pretrained"] = any(layout.pretrained for layout in layouts)
        for each in self.unknown:
            found.faults |= each.modes.faults()
        for watch in reversed(watches):
            found.faults |= watch.faults(finished=finished)
            found.training |= {
                "optimizer": type(watch.optimizer).__name__,
                "decoupled": is_decoupled(watch.optimizer),
                "peak_lr": watch.peak_lr,
                "last_lr": max(watch.rates, default=0.0),
                "steps": watch.steps,
            }
        return found

    def close(self) -> None:
        if self.is_trial and self.step_hooks.ours:
            weights = (p for model in self.models for p in model.parameters() if p.requires_grad)
            _trained_in_a_trial.update((p, True) for p in weights)
        self.step_hooks.close()
        remove_hooks(id(self))
        for watch in self.optimizers.values():
            watch.close()
        for held in (self.models, self.unknown, self.optimizers):  # so that the next trial has their memory
            held.clear()
        torch.compiler.reset()


def _seed_from_state() -> int:
    """A number that torch's generator would give next, without drawing it."""
    generator = torch.Generator()
    generator.set_state(torch.get_rng_state())
    return int(torch.randint(2**31, (), generator=generator, device="cpu"))
