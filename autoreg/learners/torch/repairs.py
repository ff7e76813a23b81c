"""Change a copy of a network as a finding suggests, so that the suggestion can be tried."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from autoreg.core.options import Training
from autoreg.learners.inspector import ModelInfo, Variant
from autoreg.learners.torch.inspect.init import clone

_CONTAINERS: dict[type, Any] = {list: nn.ModuleList, tuple: nn.ModuleList, dict: nn.ModuleDict}
_OF_EVERY_MODULE = set(vars(nn.Module()))


def plain_containers(model: nn.Module) -> dict[str, Any]:
    """By name, the lists and dicts that hold weights which `model.parameters()` does not reach."""
    known = {id(parameter) for parameter in model.parameters()}

    def hides(value: Any) -> bool:
        if type(value) in _CONTAINERS:
            return any(map(hides, value.values() if isinstance(value, dict) else value))
        held = value.parameters() if isinstance(value, nn.Module) else [value] * isinstance(value, nn.Parameter)
        return any(parameter.requires_grad and id(parameter) not in known for parameter in held)

    return {
        f"{path}.{name}".lstrip("."): value
        for path, module in model.named_modules()
        if not isinstance(module, nn.RNNBase)  # it keeps a list of its own weights
        for name, value in vars(module).items()
        if name not in _OF_EVERY_MODULE and type(value) in _CONTAINERS and hides(value)
    }


def register_layers(model: nn.Module) -> bool:
    """Each repair works in place, and says whether there was anything to change."""
    changed = False
    for path, held in plain_containers(model).items():
        owner, _, name = path.rpartition(".")
        items = held.items() if isinstance(held, dict) else [("", item) for item in held]
        if all(isinstance(key, str) and isinstance(item, nn.Module) for key, item in items):
            setattr(model.get_submodule(owner), name, _CONTAINERS[type(held)](held))
            changed = True
    return changed


def time_first_layers(model: nn.Module) -> dict[str, Any]:
    return {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, nn.RNNBase | nn.MultiheadAttention) and not module.batch_first
    }


def put_batch_first(model: nn.Module) -> bool:
    layers = time_first_layers(model)
    for layer in layers.values():
        layer.batch_first = True
    return bool(layers)


def make_units_leaky(model: nn.Module) -> bool:
    paths = [path for path, module in model.named_modules(remove_duplicate=False) if type(module) is nn.ReLU]
    for path in paths:
        model.set_submodule(path, nn.LeakyReLU(0.1))
    return bool(paths)


def end_at(model: nn.Module, head: str | None) -> bool:
    """Return the last layer's own output. Hooks do it, since the activation may be a call inside `forward`."""
    if head:
        model.get_submodule(head).register_forward_hook(_keep_output)
        model.register_forward_hook(partial(_give_output, head))
    return bool(head)


def standardise_inputs(model: nn.Module, mean: Tensor, spread: Tensor) -> bool:
    model.register_forward_pre_hook(partial(_standardised, mean, spread))
    return True


def _keep_output(layer: Any, _: Any, output: Tensor) -> None:
    layer.kept_output = output.clone()  # the activation may work in place


def _give_output(head: str, model: Any, _: Any, output: Tensor) -> Tensor:
    return model.get_submodule(head).kept_output.reshape(output.shape)


def _standardised(mean: Tensor, spread: Tensor, _: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (args[0] - mean.to(args[0])) / spread.to(args[0]), *args[1:]


def blind_repairs(model: nn.Module, training: Training) -> Iterator[tuple[ModelInfo, Variant]]:
    """Repairs that need no forward pass."""
    if register_layers(copy := clone(model)):
        yield ModelInfo(unregistered=tuple(plain_containers(model))), Variant(copy, training)
    if put_batch_first(copy := clone(model)):
        layers = dict.fromkeys(time_first_layers(model), "batch_first=False")
        yield ModelInfo(mixing=float("inf"), mixing_layers=layers), Variant(copy, training)
