"""Say how to make each change in the user's own training code."""

from typing import Any

from autoreg.learners.parameters import Params
from autoreg.learners.torch.inspect.trace import Trace
from autoreg.learners.torch.models.capacity import size_out
from autoreg.learners.torch.models.factory import Factory
from autoreg.learners.torch.models.mlp import Mlp
from autoreg.learners.torch.regularizers.dropout import DropoutPlan, few
from autoreg.learners.torch.train.optimization import Optimization
from autoreg.learners.torch.train.weights import input_readers

_AUGMENTS = {"crop": "", True: " and RandomHorizontalFlip", "flips": ", and flip about every axis"}


def advise(
    changed: Params,
    factory: Factory,
    plan: DropoutPlan,
    trace: Trace,
    stages: list[list[str]],
    optimization: Optimization,
) -> dict[str, str]:
    def one(name: str, value: Any) -> str:
        if factory.builder and name in factory.builder.arguments and not isinstance(factory.builder.make, Mlp):
            return f"pass {name}={value!r} to your builder"
        if name.startswith("dropout_"):
            return plan.advice(name.removeprefix("dropout_"), value)
        if name in ("width", "depth") and name not in (arguments := factory.structure({name: value})):
            together = factory.structure(changed)
            call = ", ".join(f"{key}={together.get(key, each)!r}" for key, each in arguments.items())
            return f"pass {call} to your builder"
        if name in ("width", "depth", "batch_norm"):
            sizes = [
                size
                for module in factory.build(changed).modules()
                if (size := size_out(module)) and next(module.parameters()).requires_grad
            ]
            shape = f"layer sizes {', '.join(map(str, sizes))}" if len(sizes) <= 8 else "see result.model"
            return "add BatchNorm after each hidden layer" if name == "batch_norm" else shape
        if name == "lr" and optimization.lr and not optimization.one_rate:
            return f"multiply every rate of your optimiser and schedule by {value / optimization.lr:.3g}"
        if name == "clip_norm" and not value:
            return "do not clip the gradients"
        first = input_readers(factory.template, trace)
        spares = ", sparing biases and norms" if optimization.may_add_groups else ""
        return {
            "lr": lambda: f"optimizer(..., lr={value:g})",
            "weight_decay": lambda: f"optimizer(..., weight_decay={value:g}){spares}",
            "l1": lambda: f"loss += {value:g} * weight.abs().sum() of {few(first)}",
            "batch_size": lambda: f"DataLoader(..., batch_size={value})",
            "clip_norm": lambda: f"clip_grad_norm_(model.parameters(), {value:g})",
            "label_smoothing": lambda: f"cross_entropy(..., label_smoothing={value:g})",
            "input_noise": lambda: f"x += {value:g} * x.std(0) * randn_like(x)",
            "mixup": lambda: f"mix pairs of rows and targets by Beta({value:g}, {value:g})",
            "augment": lambda: f"RandomCrop with reflected padding{_AUGMENTS[value]}",
            "trainable_layers": lambda: f"freeze everything before {stages[-value][0].rpartition('.')[0]}",
        }[name]()

    return {name: one(name, value) for name, value in changed.items()}
