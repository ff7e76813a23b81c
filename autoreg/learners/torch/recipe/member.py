"""What a recipe is written from."""

from dataclasses import dataclass

from torch import nn

from autoreg.learners.runs import Run
from autoreg.learners.torch.models.factory import Factory
from autoreg.learners.torch.train.engine import Engine
from autoreg.learners.torch.train.optimization import Optimization
from autoreg.learners.torch.train.settings import StepSettings


@dataclass(frozen=True)
class Member:
    """One trained run, with the model and the settings that it trained with."""

    run: Run
    engine: Engine
    settings: StepSettings
    factory: Factory
    optimization: Optimization

    @property
    def plain(self) -> bool:
        return self.run.spec.plain

    def path_of(self, module: nn.Module) -> str:
        return next(path for path, each in self.engine.model.named_modules() if each is module)

    def reach(self, path: str | None) -> str:
        return reach(self.engine.model, path or "")


def reach(model: nn.Module, path: str) -> str:
    """The expression for a submodule, such as `model.blocks[0].norm`."""
    text = "model"
    for part in filter(None, path.split(".")):
        is_index = part.isdigit() and isinstance(model, nn.Sequential | nn.ModuleList)
        text += f"[{part}]" if is_index else f".{part}" if part.isidentifier() else f"._modules[{part!r}]"
        model = model.get_submodule(part)
    return text
