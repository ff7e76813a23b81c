"""Another width or depth for a model that keeps the config it was built from: its own constructor builds it again."""

import copy
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from autoreg.learners.torch.models.capacity import scaled

_WIDTH = re.compile(
    r"n_embd|n_inner|d_model|d_ff|dim|width|hidden|dim_feedforward|(hidden|embed|embedding|intermediate|ffn)_(size|dim)"
)
_DEPTH = re.compile(r"(n|num)_(hidden_)?(layer|block)s?|layers|depth")
_HEADS = re.compile(r"((n|num)_(attention_)?)?heads?|nhead")


@dataclass(frozen=True)
class ConfigSizes:
    """The fields of a config that set a model's size. It is plain data."""

    attribute: str
    widths: list[str]
    depths: list[str]

    @classmethod
    def of(cls, model: nn.Module) -> "ConfigSizes | None":
        """None unless the config alone gives this model, so that nothing that the user did to it would be lost."""
        for attribute in ("config", "cfg", "args"):
            found = cls(attribute, *(list(_fields(vars(model).get(attribute), each)) for each in (_WIDTH, _DEPTH)))
            if (found.widths or found.depths) and found._rebuilds(model):
                return found
        return None

    def reshape(self, model: nn.Module, *, width: float = 1, depth: int = 0) -> None:
        """Change `model` in place. All its weights are fresh, and its own copy of the config has the new sizes."""
        fresh = self._build(model, width, depth)
        vars(model).update({name: value for name, value in vars(fresh).items() if "hook" not in name})

    def _build(self, model: nn.Module, width: float, depth: int) -> nn.Module:
        config = copy.deepcopy(getattr(model, self.attribute))
        unit = 2 * max(_fields(config, _HEADS).values(), default=1)  # rotary embeddings need heads of an even size
        sizes = {name: scaled(getattr(config, name), width, unit) for name in self.widths}
        sizes |= {name: getattr(config, name) + depth for name in self.depths}
        if min(sizes.values()) < 1:
            raise ValueError("no layer would be left")
        weights = next(model.parameters())
        try:
            for name, size in sizes.items():
                object.__setattr__(config, name, size)  # it may be frozen
            fresh = type(model)(config)
        except Exception as error:
            raise ValueError(f"its constructor refuses {sizes} ({type(error).__name__})") from error
        return fresh.to(weights.device, weights.dtype).train(model.training)

    def _rebuilds(self, model: nn.Module) -> bool:
        try:
            fresh = self._build(model, 1, 0)
        except ValueError:
            return False
        return _structure(fresh) == _structure(model) and all(map(_drawn_alike, fresh.parameters(), model.parameters()))


def _fields(config: Any, names: re.Pattern[str]) -> dict[str, int]:
    fields = getattr(config, "__dict__", {})
    return {name: value for name, value in fields.items() if type(value) is int and names.fullmatch(name)}


def _structure(model: nn.Module) -> list[Any]:
    weights = [(name, p.shape, p.dtype, p.requires_grad) for name, p in model.named_parameters()]
    settings = [
        (path, type(module), {name: v for name, v in vars(module).items() if isinstance(v, int | float | str)})
        for path, module in model.named_modules()
    ]
    return [weights, settings]


def _drawn_alike(one: Tensor, other: Tensor) -> bool:
    """Whether their sizes agree within chance, which they would not after an initialisation of the user's own."""
    first, second = (float(torch.linalg.vector_norm(each.detach(), dtype=torch.float32)) for each in (one, other))
    return abs(first - second) <= 5 * max(first, second) / max(1, one.numel()) ** 0.5
