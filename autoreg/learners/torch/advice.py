"""Say how to make each change in the user's own training code."""

from typing import Any

from autoreg.learners.parameters import Params
from autoreg.learners.torch.models.capacity import size_out
from autoreg.learners.torch.models.factory import Factory
from autoreg.learners.torch.models.mlp import Mlp
from autoreg.learners.torch.regularizers.base import Network
from autoreg.learners.torch.regularizers.registry import regularizers_at
from autoreg.learners.torch.train.optimization import Optimization


def advise(
    changed: Params, factory: Factory, network: Network, stages: list[list[str]], optimization: Optimization
) -> dict[str, str]:
    regularizers = {each.name: each for each in regularizers_at(network, changed)}

    def one(name: str, value: Any) -> str:
        if factory.builder and name in factory.builder.arguments and not isinstance(factory.builder.make, Mlp):
            return f"pass {name}={value!r} to your builder"
        if name in regularizers:
            return regularizers[name].advice()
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
        if name == "trainable_layers":
            return f"freeze everything before {stages[-value][0].rpartition('.')[0]}"
        if name == "batch_size":
            return f"DataLoader(..., batch_size={value})"
        spares = ", sparing biases and norms" if name == "weight_decay" and optimization.may_add_groups else ""
        return f"optimizer(..., {name}={value:g}){spares}"

    return {name: one(name, value) for name, value in changed.items()}
