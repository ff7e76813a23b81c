"""A network as data: each module's class by name, its attributes as JSON, and its tensors weights-only.

The tree itself is stored, so no constructor is called, and sizes and dropout rates are as they were tuned. Only code
has to come from elsewhere: by import, from the model that the user lends, or from the folder if it is trusted.
"""

import copy
import dataclasses
import inspect
import sys
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from enum import Enum
from functools import cache, partial
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from autoreg.core.errors import InputError
from autoreg.core.randomness import private_randomness
from autoreg.io.code import KeptCode, Sources
from autoreg.io.values import Described, Node, Packer, Unpacker, name_of

_HOLDERS = {
    "types:SimpleNamespace",
    "argparse:Namespace",
    "collections:OrderedDict",
    "lightning.fabric.utilities.data:AttributeDict",
    "lightning_fabric.utilities.data:AttributeDict",
    "torch.nn.utils.weight_norm:WeightNorm",
    "torch.nn.utils.spectral_norm:SpectralNorm",
    "transformers.generation.configuration_utils:GenerationConfig",
}
_HOOKS = {name for name, each in vars(nn.Module()).items() if "hook" in name and isinstance(each, dict)}
_HF_CAPTURING = "transformers.utils.output_capturing"
_HF_CONFIGS = ("PretrainedConfig", "PreTrainedConfig")  # in transformers 4 and 5
_TORCH_FUNCTIONS = "relu tanh sigmoid softmax log_softmax sin cos exp abs erf square add mul cat mean sum max flatten"


@cache
def _constants() -> dict[str, Any]:
    """What a module may hold by name. None of these functions runs other code or touches a file."""
    functional = {
        f"F.{name}": each
        for name, each in vars(nn.functional).items()
        if inspect.isbuiltin(each) or (inspect.isfunction(each) and each.__module__ == nn.functional.__name__)
    }
    settings = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype | torch.memory_format)}
    return functional | settings | {f"torch.{name}": getattr(torch, name) for name in _TORCH_FUNCTIONS.split()}


def _is_rebuilt(kind: Any) -> bool:
    """Whether a folder may ask for an instance of this class: a layer, or something that only holds settings."""
    if not isinstance(kind, type):
        return False
    if issubclass(kind, nn.Module):  # torch.fx and torch.jit make code out of their attributes
        return not any(base.__module__.startswith(("torch.fx", "torch.jit", "torch._")) for base in kind.__mro__)
    is_config = dataclasses.is_dataclass(kind) and not any("__call__" in vars(base) for base in kind.__mro__)
    return is_config or name_of(kind) in _HOLDERS or any(base.__name__ in _HF_CONFIGS for base in kind.__mro__)


def _class_of(value: Any) -> Any:
    return parametrize.type_before_parametrizations(value) if isinstance(value, nn.Module) else type(value)


def _home_of(kind: type) -> str | None:
    """A name by which another process finds this class. One made by a decorator is found through what that returned."""
    if kind.__module__ == "__main__":
        return None
    if "<locals>" not in kind.__qualname__:
        return name_of(kind)
    for name, value in vars(sys.modules.get(kind.__module__, sys)).items():
        if value is kind or type(value) is kind:
            return f"{kind.__module__}:{name}{'' if value is kind else '.__class__'}"
    return None


def _keeper(kind: Any) -> Any:
    """Whose `__getstate__` and `__setstate__` to use. With its own `__reduce__`, a class's may take any form."""
    return kind if (kind.__reduce__, kind.__reduce_ex__) == (object.__reduce__, object.__reduce_ex__) else nn.Module


def _state_of(module: nn.Module) -> dict[str, Any]:
    """Its attributes, without hooks that take no part in predicting or that their library installs again."""
    state = dict(_keeper(_class_of(module)).__getstate__(module))
    state.pop("_output_capturing_hooks_installed", None)
    hooks = state.get("_forward_hooks", {}).items()
    state["_forward_hooks"] = OrderedDict((n, h) for n, h in hooks if getattr(h, "__module__", "") != _HF_CAPTURING)
    return {name: each for name, each in state.items() if name not in _HOOKS or (each and "state_dict" not in name)}


class NetworkPacker(Packer):
    def __init__(self, arrays: dict[str, np.ndarray], code: KeptCode) -> None:
        super().__init__(arrays)
        self.code = code
        self.tensors: list[Tensor] = []
        self._names = {id(each): name for name, each in _constants().items()}

    def write(self, file: IO[bytes]) -> None:
        try:
            torch.save(self.tensors, file)
        except RuntimeError as error:  # how torch reports a write that failed
            raise error.__context__ if isinstance(error.__context__, OSError) else OSError(str(error)) from None

    def other(self, value: Any) -> Any:
        if id(value) in self._names:
            return {"$": "constant", "name": self._names[id(value)]}
        if type(value) in (Tensor, nn.Parameter):
            return self.once(value, self._tensor)
        if type(value) is torch.Size:
            return {"$": "size", "items": list(value)}
        if type(value) is torch.device:
            return {"$": "device"}
        if type(value) is partial:
            return {"$": "partial", "parts": self.pack([value.func, value.args, value.keywords])}
        if isinstance(value, Enum):
            return {"$": "enum", "member": value.name} | self._class(type(value))
        if _is_rebuilt(value):
            return {"$": "class"} | self._class(value)
        if _is_rebuilt(_class_of(value)) and hasattr(value, "__dict__"):
            return self.once(value, self._object)
        node = {"$": "code", "what": type(value).__name__, "code": self.code.keep(value)}
        # A compiled or traced module cannot be taken apart.
        return node | ({"weights": self.pack(dict(value.state_dict()))} if isinstance(value, nn.Module) else {})

    def _tensor(self, tensor: Tensor) -> Node:
        self.tensors.append(tensor.detach())
        trains = tensor.requires_grad if isinstance(tensor, nn.Parameter) else None
        return {"$": "tensor", "number": len(self.tensors) - 1, "trains": trains}

    def _class(self, kind: type) -> Node:
        home = _home_of(kind)
        return {"class": name_of(kind), "code": None if home else self.code.keep(kind)} | (
            {"home": home} if home not in (None, name_of(kind)) else {}
        )

    def _object(self, value: Any) -> Node:
        kind, state = _class_of(value), _state_of(value) if isinstance(value, nn.Module) else vars(value)
        node = {"$": "object", **self._class(kind), "state": self.pack_values(state)}
        return node | ({"items": self.pack(dict(value))} if isinstance(value, dict) else {})


class NetworkUnpacker(Unpacker):
    def __init__(self, arrays: Mapping[str, np.ndarray], sources: Sources) -> None:
        super().__init__(arrays)
        self.sources = sources
        self.tensors = torch.load(sources.saved.files["pt"], map_location="cpu", weights_only=True)
        self._lent: dict[str, nn.Module] = {}
        """The modules of the user's model, by path."""
        self._path: list[str] = []
        self._stand_ins: dict[int, Any] = {}
        """For each lent module, the one rebuilt in its place."""

    def members(self, nodes: Sequence[Node], structures: Sequence[Mapping[str, Any]]) -> list[nn.Module]:
        members = []
        for node, structure in zip(nodes, structures, strict=True):
            lent = _instance(self.sources.model, structure)
            self._lent, self._stand_ins = {} if lent is None else dict(lent.named_modules(remove_duplicate=False)), {}
            if lent is not None and "class" in node and _class_of(lent).__name__ != _short(node["class"]):
                raise InputError(
                    f"The saved model is a {_short(node['class'])}, but model= gives a {type(lent).__name__}. "
                    "Pass the model or builder that you gave to tune."
                )
            members.append(self.unpack(node))
        return members

    def other(self, node: Node) -> Any:
        match node["$"]:
            case "constant" if node["name"] in _constants():
                return _constants()[node["name"]]
            case "tensor":
                tensor = self.tensors[node["number"]]
                return tensor if node["trains"] is None else nn.Parameter(tensor, node["trains"])
            case "size":
                return torch.Size(node["items"])
            case "device":
                return torch.device("cpu")
            case "partial":
                function, args, keywords = self.unpack(node["parts"])
                return partial(function, *args, **keywords)
            case "enum":
                return self._class(node)[node["member"]]
            case "class":
                return self._class(node)
            case "object":
                return self._object(node)
        place = ".".join(self._path)
        if "weights" in node and place in self._lent:
            module = copy.deepcopy(self._lent[place])
            module.load_state_dict(self.unpack(node["weights"]))
            return module.eval()
        return self.sources.kept(node.get("code"), f"a {node.get('what', node['$'])}" + f" in {place}" * bool(place))

    def _class(self, node: Node) -> Any:
        lent = [self._lent.get(".".join(self._path)), *self._lent.values()]
        held = (each for module in self._lent.values() for each in vars(module).values())
        for each in (*lent, *held):
            kind = each if isinstance(each, type) else _class_of(each)
            # A class of the user's may have moved since, as from a notebook to a module.
            moved = kind.__name__ == _short(node["class"]) and not node["class"].startswith("torch.")
            if each is not None and moved and not kind.__module__.startswith("torch."):
                return kind
        kind = self.sources.installed(node.get("home") or node["class"])
        if isinstance(kind, type) and (issubclass(kind, Enum) if node["$"] == "enum" else _is_rebuilt(kind)):
            return kind
        return self.sources.kept(node["code"], f"the class {node['class']}")

    def _object(self, node: Node) -> Any:
        kind = self._class(node)
        self.made[node["id"]] = value = kind.__new__(kind)
        if not isinstance(value, nn.Module):
            vars(value).update(self.unpack(node["state"]))
            if "items" in node:
                value.update(self.unpack(node["items"]))
            return value
        nn.Module.__init__(value)
        twin = self._twin(kind)
        self._stand_ins[id(twin)] = value
        state = {name: self._attribute(twin, name, each) for name, each in node["state"].items()}
        _keeper(kind).__setstate__(value, vars(value) | state)
        registry = getattr(sys.modules.get(_HF_CAPTURING), "_CAN_RECORD_REGISTRY", None)
        if registry is not None and hasattr(kind, "_can_record_outputs"):
            # As a Hugging Face model's constructor does, or it would return no hidden states.
            registry.setdefault(str(kind), value._can_record_outputs)
        if "parametrizations" in value._modules:
            parametrize._inject_new_class(value)
            for name in value._modules["parametrizations"]:  # type: ignore[union-attr]
                parametrize._inject_property(value, name)
        return value

    def _twin(self, kind: type) -> nn.Module | None:
        """The lent module in this place, or else another of its class: a change of depth moves layers."""
        modules = [self._lent.get(".".join(self._path)), *self._lent.values()]
        return next((each for each in modules if each is not None and _class_of(each) is kind), None)

    def _attribute(self, twin: nn.Module | None, name: str, node: Any) -> Any:
        if name == "_modules" and "$" not in node:
            children = {}
            for child, each in node.items():
                self._path.append(child)
                children[child] = self.unpack(each)
                self._path.pop()
            return children
        if twin is not None and name in vars(twin) and name != "_modules" and _holds_code(node):
            # Methods of the lent modules become methods of the rebuilt ones.
            return copy.deepcopy(vars(twin)[name], dict(self._stand_ins))
        return self.unpack(node)


def _short(name: str) -> str:
    return name.replace(":", ".").rpartition(".")[2]


def _holds_code(node: Any) -> bool:
    if isinstance(node, dict):
        return node.get("$") == "code" or any(map(_holds_code, node.values()))
    return isinstance(node, list) and any(map(_holds_code, node))


def _instance(model: Any, structure: Mapping[str, Any]) -> nn.Module | None:
    """The module that the user lends, built with the tuned arguments if they gave a builder."""
    if model is None or isinstance(model, nn.Module | str):
        return model if isinstance(model, nn.Module) else None
    try:
        accepted = inspect.signature(model).parameters
        usable = {name: each for name, each in structure.items() if not isinstance(each, Described)}
        with private_randomness(0):
            built = model(**{name: each for name, each in usable.items() if name in accepted})
    except TypeError as error:
        raise InputError(f"model= cannot be built ({error}). Pass an instance of the model, of any size.") from error
    if not isinstance(built, nn.Module):
        raise InputError(f"model= gives a {type(built).__name__}. Pass the model or builder that you gave to tune.")
    return built
