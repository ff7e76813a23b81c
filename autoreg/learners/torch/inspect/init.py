"""Where a model's weights come from: copy them, tell trained ones from fresh ones, or draw them anew."""

import copy
import math
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from autoreg.core.errors import InputError

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
DENSE = (nn.Linear, *CONVOLUTIONS)
BatchNorm = nn.modules.batchnorm._BatchNorm
_NORMS = (BatchNorm, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_OF_AN_MLP = (nn.Linear, nn.Dropout, nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.ELU, nn.Tanh)
_CONTAINERS = (dict, OrderedDict, set)
_SAMPLE, _LAYERS_TESTED = 2048, 12


def clone(model: nn.Module) -> nn.Module:
    """A deep copy. Cached activations and old-style `weight_norm` hold tensors in a graph, which deepcopy refuses."""
    memo: dict[int, Any] = {}

    def detach(value: Any, depth: int) -> None:
        if isinstance(value, nn.UninitializedBuffer):  # of a lazy BatchNorm, which deepcopy refuses too
            memo[id(value)] = nn.UninitializedBuffer(device=value.device, dtype=value.dtype)  # type: ignore[call-arg]
        elif isinstance(value, Tensor):
            if not value.is_leaf:
                memo[id(value)] = value.detach().clone()
        elif depth and isinstance(value, list | tuple | dict):
            for item in value.values() if isinstance(value, dict) else value:
                detach(item, depth - 1)

    for module in model.modules():
        for value in vars(module).values():
            if type(value) in _CONTAINERS and not value:  # a dozen for hooks: they were most of what deepcopy took
                memo[id(value)] = type(value)()
            else:
                detach(value, 2)
        if (trainer := vars(module).get("_trainer")) is not None:  # a LightningModule after fitting
            memo[id(trainer)] = None
    try:
        _keep_shared_storage(model, memo)
        copied = copy.deepcopy(model, memo)
    except Exception as error:
        raise InputError(
            f"The model cannot be copied ({type(error).__name__}: {error}), and autoreg trains only copies. "
            "Remove that attribute, or pass a function that builds the model."
        ) from error
    memo.clear()  # `detach` refers to itself, so this would keep the copy alive until a garbage collection
    for old, new in zip(model.parameters(), copied.parameters(), strict=True):
        for hook in gradient_hooks(old):
            new.register_hook(hook)
    return copied


def gradient_hooks(parameter: Tensor) -> list[Any]:
    """Those from `register_hook`, such as a mask for pruning. Neither deepcopy nor pickle keeps them."""
    return [] if nn.parameter.is_lazy(parameter) else list((parameter._backward_hooks or {}).values())


def is_plain_mlp(model: nn.Module) -> bool:
    """Whether it is a `Sequential` of dense layers in which no code but torch's runs, and no weights are shared."""
    if type(model) is not nn.Sequential or not all(type(layer) in _OF_AN_MLP for layer in model):
        return False
    weights = [each for layer in model for each in layer._parameters.values() if each is not None]
    if any(type(each) is not nn.Parameter or gradient_hooks(each) for each in weights):
        return False
    attributes = (pair for module in (model, *model) for pair in vars(module).items())
    has_code = any(callable(value) or (name.endswith("_hooks") and value) for name, value in attributes)
    return not has_code and len({each.data_ptr() for each in weights}) == len(weights)


def _keep_shared_storage(model: nn.Module, memo: dict[int, Any]) -> None:
    """Deepcopy would untie `nn.Parameter(encoder.weight.t())`, though it keeps plain tensors tied."""
    parameters = [p for p in model.parameters() if type(p) is nn.Parameter and not p.is_sparse and p.numel()]
    counts = Counter(p.data_ptr() for p in parameters)
    for parameter in parameters:
        if counts[parameter.data_ptr()] > 1:
            memo[id(parameter)] = nn.Parameter(copy.deepcopy(parameter.data, memo), parameter.requires_grad)


@contextmanager
def in_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Afterwards each module has its own mode again, which may differ from its parent's."""
    modes = [(module, module.training) for module in model.modules()]
    # A module's own `train` may change weights, as a LoRA layer's does. Torch's only sets a flag, and slowly.
    has_own = any(getattr(module.train, "__func__", None) is not nn.Module.train for module, _ in modes)
    if has_own:
        model.train(training)
    for module, _ in () if has_own else modes:
        vars(module)["training"] = training
    try:
        yield
    finally:
        if has_own:
            model.train(modes[0][1])
        for module, mode in modes:
            vars(module)["training"] = mode


def unwrapped(model: nn.Module) -> nn.Module:
    """The user's own module, from inside `torch.compile` or `DataParallel`."""
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise InputError(
            "A TorchScript model cannot be inspected or changed. Pass the nn.Module that it was made from."
        )
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else unwrapped(inner)


def configs_of(model: nn.Module) -> list[Any]:
    """The Hugging Face configs that its parts are built from."""
    found = (vars(module).get("config") for module in model.modules())
    return list({id(config): config for config in found if hasattr(config, "to_dict")}.values())


def looks_pretrained(model: nn.Module) -> bool:
    """Whether anything suggests that these weights have been trained. In doubt, yes."""
    modules = list(model.modules())
    if any(vars(module).get("name_or_path") for module in modules):
        return True
    if any(not p.requires_grad and p.ndim > 1 for p in model.parameters()):
        return True
    for module in modules:
        if isinstance(module, _NORMS):
            learned = module.weight if (bias := getattr(module, "bias", None)) is None else bias
            if isinstance(learned, Tensor) and not _constant(learned):
                return True
        elif isinstance(module, nn.Embedding | nn.EmbeddingBag) and _has_structure(module.weight):
            return True
    layers = [module for module in modules if isinstance(module, DENSE)]
    layers = layers[:: max(1, len(layers) // _LAYERS_TESTED)]
    # Training would have moved a norm or a long bias. With one in place, large weights are only another initialiser's.
    has_witness = any(
        isinstance(bias := getattr(module, "bias", None), Tensor) and (bias.numel() >= 16 or module.weight.ndim == 1)
        for module in (*layers, *(m for m in modules if isinstance(m, _NORMS)))
    )
    return any(not _could_be_fresh(layer, has_witness=has_witness) for layer in layers)


def _has_structure(table: Tensor) -> bool:
    """Word vectors look normal one by one, but share directions: no random matrix has so large a singular value."""
    sample = table.detach()[:: max(1, len(table) // 256), :64].float().cpu()
    edge = sample.square().mean().sqrt() * sum(map(math.sqrt, sample.shape))
    return bool(torch.linalg.matrix_norm(sample, 2) > 1.3 * edge)


def _constant(values: Tensor) -> bool:
    return bool((values == values.flatten()[0]).all())


def _could_be_fresh(layer: Any, *, has_witness: bool) -> bool:
    """Initialisers draw weights from a uniform or normal law, and leave the bias constant or within torch's bound."""
    weight, bias = layer.weight.detach(), layer.bias
    bound = 1.004 / math.sqrt(weight[0].numel())  # allowing for weights that were rounded to 16 bits
    if _constant(weight) or (bias is not None and (not bias.any() or (bias.numel() > 1 and _constant(bias)))):
        return True
    if bias is not None and bias.abs().max() > bound:
        return False
    if weight.numel() < _SAMPLE // 8:
        return has_witness or bool(weight.abs().max() <= bound)
    sample = weight.flatten()[:: max(1, weight.numel() // _SAMPLE)].float().cpu().sort().values
    ranks = torch.linspace(0, 1, len(sample), device=sample.device)
    uniform, normal = 0.5 + sample / (2 * sample.abs().max()), torch.special.ndtr(sample / sample.std())
    # Kolmogorov's test, at a level that fresh weights fail about once in a million.
    return bool(min((law - ranks).abs().max() for law in (uniform, normal)) < 2.7 / math.sqrt(len(sample)))


def frozen_norms(model: nn.Module) -> list[nn.Module]:
    """BatchNorm layers that are frozen, or that the user put in eval mode within a training model."""
    in_eval = [m for m in model.modules() if isinstance(m, BatchNorm) and model.training and not m.training]
    return in_eval + _norms_of_frozen_layers(model)


def _norms_of_frozen_layers(model: nn.Module) -> list[nn.Module]:
    """One without parameters of its own goes with the layer before it."""
    found: list[nn.Module] = []
    frozen = False
    for module in model.modules():
        if own := list(module.parameters(recurse=False)):
            frozen = not any(parameter.requires_grad for parameter in own)
        if frozen and isinstance(module, BatchNorm):
            found.append(module)
    return found


def reset(model: nn.Module) -> None:
    """Draw all trainable weights anew, as each layer would. Frozen ones stay."""
    frozen = [module for module in model.modules() if any(not p.requires_grad for p in module.parameters(False))]
    frozen += _norms_of_frozen_layers(model)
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
        for module in model.modules():
            if hasattr(module, "_init_weights") and configs_of(module):
                module.apply(module._init_weights)  # type: ignore[arg-type]  # Hugging Face's own initialiser
            if isinstance(module, BatchNorm) and module not in frozen:
                module.training = model.training  # its statistics are gone, so they must be learned again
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
