"""The lines that make the optimiser and its schedule, and that take a step with them."""

import inspect
from dataclasses import dataclass
from functools import cached_property

import torch

from autoreg.learners.source import Script, block
from autoreg.learners.torch.recipe.member import Member
from autoreg.learners.torch.train.optimizers import highest_decay
from autoreg.learners.torch.train.step import WARM_UP_STEPS
from autoreg.learners.torch.train.updates import TUNED_BETAS

_ARGUMENTS = {
    "parameters": "[p for p in model.parameters() if p.requires_grad]",
    "named_parameters": "[(name, p) for name, p in model.named_parameters() if p.requires_grad]",
    "model": "model",
    "nothing": "",
}
_SPARE = """\
for optimizer in optimizers:  # no decay for biases and norms
    for group in [group for group in optimizer.param_groups if group.get("weight_decay")]:
        if spared := [p for p in group["params"] if p.ndim < 2]:
            group["params"] = [p for p in group["params"] if p.ndim > 1]
            optimizer.param_groups.append(group | {"params": spared, "weight_decay": 0.0})
    optimizer.param_groups = [group for group in optimizer.param_groups if group["params"]]"""
_GROUPS = "groups = [group for optimizer in optimizers for group in optimizer.param_groups]"


@dataclass(frozen=True)
class Updates:
    """As `StockUpdate`."""

    script: Script
    member: Member

    def setup(self) -> list[str]:
        settings, optimization, plain = self.member.settings, self.member.optimization, self.member.plain
        if optimization.is_default:
            options = f"lr={settings.lr!r}, weight_decay={settings.weight_decay!r}"
            if plain:
                return [f"optimizer = torch.optim.AdamW({_ARGUMENTS['parameters']}, {options})"]
            return [
                "decayed = [p for p in model.parameters() if p.requires_grad and p.ndim > 1]",
                "spared = [p for p in model.parameters() if p.requires_grad and p.ndim < 2]  # biases and norms",
                'groups = [{"params": decayed}, {"params": spared, "weight_decay": 0.0}]',
                f"optimizer = torch.optim.AdamW(groups, {options}, betas={TUNED_BETAS})",
            ]
        scaler = "scaler = torch.amp.GradScaler(device.type)" * settings.scales_loss
        spares = not plain and optimization.may_add_groups and bool(settings.weight_decay)
        return [*self._own_optimizers(), _SPARE * spares, _GROUPS, *self._schedulers(), scaler]

    @cached_property
    def takes_closure(self) -> bool:
        """Whether the optimiser may go over a batch again, as LBFGS and SAM do."""
        if self.member.optimization.is_default or len(self._made) > 1 or self.member.settings.scales_loss:
            return False
        kind = type(self._made[0])
        is_stock = kind.__module__.startswith("torch.optim") and kind is not torch.optim.LBFGS
        return not is_stock and "closure" in inspect.signature(kind.step).parameters

    def backward(self, loss: str) -> str:
        return f"scaler.scale({loss}).backward()" if self.member.settings.scales_loss else f"{loss}.backward()"

    def before_gradients(self) -> list[str]:
        """Make the gradients what the regularisers and the optimiser expect."""
        model = self.member.engine.model
        is_sparse = any(getattr(module, "sparse", False) is True for module in model.modules())
        kept = not self.member.optimization.is_default and torch.optim.SparseAdam in map(type, self._made)
        return [
            "for optimizer in optimizers:\n    scaler.unscale_(optimizer)" * self.member.settings.scales_loss,
            "for p in model.parameters():\n    p.grad = p.grad if p.grad is None else p.grad.to_dense()"
            * (is_sparse and not kept),
        ]

    def step(self) -> list[str]:
        settings, optimization, spec = self.member.settings, self.member.optimization, self.member.run.spec
        pace = [f"min(1, steps / {WARM_UP_STEPS})"] * (not spec.plain)
        if spec.anneal:
            start, end = spec.anneal
            pace.append(f"max(0.01, min(1, ({end} - epoch - done / n_batches) / {end - start!r}))")
        warm_up = "  # with a warm-up" * (not spec.plain)
        if optimization.is_default:
            rate = f'group["lr"] = {" * ".join([repr(settings.lr), *pace])}{warm_up}'
            return [block("for group in optimizer.param_groups:", [rate]) * bool(pace), "optimizer.step()"]
        step = "scaler.step(optimizer)" if settings.scales_loss else f"optimizer.step({'closure' * self.takes_closure})"
        lines = [block("for optimizer in optimizers:", [step]), "scaler.update()" * settings.scales_loss]
        if optimization.lr and settings.lr != optimization.lr:
            pace.insert(0, f"{settings.lr!r} / {optimization.lr!r}")
        if pace and optimization.lr:
            scale = block("for group in groups:", [f'group["lr"] = group["lr"] * {" * ".join(pace)}{warm_up}'])
            restore = block("for group, rate in zip(groups, rates):", ['group["lr"] = rate'])
            lines = ['rates = [group["lr"] for group in groups]', scale, *lines, restore]
        if (schedule := optimization.schedule) and not schedule.watches:
            epochs = f"min(epoch + done / n_batches, {optimization.training.max_epochs} - 1e-3)"
            advance = ["calls += 1", block("for scheduler in schedulers:", ["scheduler.step()"])]
            lines.append(block(f"while calls + 1 <= {epochs} * {schedule.calls_per_epoch!r} + 1e-6:", advance))
        return lines

    def after_validation(self) -> str:
        if not (schedule := self.member.optimization.schedule) or not schedule.watches:
            return ""
        watched = "val_loss)" if schedule.watches == "min" else "math.exp(-val_loss))  # in place of your score"
        return block("for scheduler in schedulers:", [f"scheduler.step({watched}"])

    @cached_property
    def _made(self) -> list[torch.optim.Optimizer]:
        return self.member.optimization.factory(self.member.engine.model)

    def _own_optimizers(self) -> list[str]:
        factory, training = self.member.optimization.factory, self.member.optimization.training
        make = self.script.constant("OPTIMIZER", factory.make, "your Training(optimizer=...)")
        is_tuned_adamw = training.optimizer is None and not self.member.plain
        keywords = factory.keywords | ({"betas": TUNED_BETAS} if is_tuned_adamw else {})
        arguments = [_ARGUMENTS[factory.argument], *(f"{name}={value!r}" for name, value in keywords.items())]
        lines = [f"made = {make}({', '.join(filter(None, arguments))})"]
        lines.append("optimizers = list(made) if isinstance(made, (list, tuple)) else [made]")
        if (highest := highest_decay(self._made)) not in (None, decay := self.member.settings.weight_decay):
            change = (
                f'group["weight_decay"] *= {decay!r} / {highest!r}' if highest else f'group["weight_decay"] = {decay!r}'
            )
            lines += [_GROUPS, block("for group in groups:", [block('if "weight_decay" in group:', [change])])]
        return lines

    def _schedulers(self) -> list[str]:
        if not (schedule := self.member.optimization.schedule):
            return []
        make = self.script.constant("SCHEDULER", schedule.make, "your Training(scheduler=...)")
        counts = "".join(f", {name}={count}" for name, count in sorted(schedule.counts.items()))
        calls = "calls = 0  # of the schedule, which is at the same point after each epoch whatever the batch size"
        return [f"schedulers = [{make}(optimizer{counts}) for optimizer in optimizers]", calls * (not schedule.watches)]
