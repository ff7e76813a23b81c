"""Where a model's weights come from: copy them, tell trained ones from fresh ones, or draw them anew."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

from autoreg.errors import InputError

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
DENSE = (nn.Linear, *CONVOLUTIONS)
BatchNorm = nn.modules.batchnorm._BatchNorm
_SAMPLE, _LAYERS_TESTED = 2048, 12


def clone(model: nn.Module) -> nn.Module:
    """A deep copy. Cached activations and old-style `weight_norm` hold tensors in a graph, which deepcopy refuses."""
    memo: dict[int, Any] = {}

    def detach(value: Any, depth: int) -> None:
        if isinstance(value, Tensor):
            if not value.is_leaf:
                memo[id(value)] = value.detach().clone()
        elif depth and isinstance(value, list | tuple | dict):
            for item in value.values() if isinstance(value, dict) else value:
                detach(item, depth - 1)

    for module in model.modules():
        detach(vars(module), 3)
        if (trainer := vars(module).get("_trainer")) is not None:  # a LightningModule after fitting
            memo[id(trainer)] = None
    try:
        return copy.deepcopy(model, memo)
    except Exception as error:
        raise InputError(
            f"The model cannot be copied ({type(error).__name__}: {error}), and autoreg trains only copies. "
            "Remove that attribute, or pass a function that builds the model."
        ) from error


def looks_pretrained(model: nn.Module) -> bool:
    """Whether anything suggests that these weights have been trained. In doubt, yes."""
    if getattr(model, "name_or_path", None) or any(not p.requires_grad and p.ndim > 1 for p in model.parameters()):
        return True
    modules = list(model.modules())
    for module in modules:
        is_norm = isinstance(module, BatchNorm | nn.LayerNorm | nn.GroupNorm)
        if is_norm and isinstance(module.bias, Tensor) and not _constant(module.bias):
            return True
    layers = [module for module in modules if isinstance(module, DENSE)]
    return any(not _could_be_fresh(layer) for layer in layers[:: max(1, len(layers) // _LAYERS_TESTED)])


def _constant(values: Tensor) -> bool:
    return bool((values == values.flatten()[0]).all())


def _could_be_fresh(layer: Any) -> bool:
    """Initialisers draw weights from a uniform or normal law, and leave the bias constant or within torch's bound."""
    weight, bias = layer.weight.detach(), layer.bias
    bound = 1.0001 / math.sqrt(weight[0].numel())
    if _constant(weight) or (bias is not None and bias.numel() > 1 and _constant(bias)):
        return True
    if bias is not None and bias.abs().max() > bound:
        return False
    if weight.numel() < _SAMPLE // 8:
        return bool(weight.abs().max() <= bound)
    sample = weight.flatten()[:: max(1, weight.numel() // _SAMPLE)].float().cpu().sort().values
    ranks = torch.linspace(0, 1, len(sample))
    uniform, normal = 0.5 + sample / (2 * sample.abs().max()), torch.special.ndtr(sample / sample.std())
    # Kolmogorov's test, at a level that fresh weights fail about once in a million.
    return bool(min((law - ranks).abs().max() for law in (uniform, normal)) < 2.7 / math.sqrt(len(sample)))


def reset(model: nn.Module) -> None:
    """Draw all trainable weights anew, as each layer would. Frozen ones stay."""
    frozen = [module for module in model.modules() if any(not p.requires_grad for p in module.parameters(False))]
    kept = [
        (t, t.detach().clone())
        for m in frozen
        for t in (*m.parameters(False), *m.buffers(False))
        if not t.requires_grad
    ]
    with torch.no_grad():
        before = [(p, p.clone()) for p in model.parameters() if p.requires_grad]
        for module in reversed(list(model.modules())):  # inner layers first, as in construction
            method = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
            if callable(method):
                method()
        for parameter, old in before:  # bare parameters have no initialiser to call
            if not _constant(old) and torch.equal(parameter, old):
                parameter.normal_(float(old.mean()), float(old.std()))
        for tensor, values in kept:
            tensor.copy_(values)


def reshuffle(model: nn.Module) -> None:
    """Another draw from whatever initialiser made these weights: the same numbers in new places."""
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, DENSE) and isinstance(weight := module.weight, nn.Parameter) and weight.requires_grad:
                order = torch.randperm(weight.numel()).to(weight.device)
                weight.copy_(weight.flatten()[order].view(weight.shape))
