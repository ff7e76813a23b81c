"""The hooks that `prepare` puts on a model. They can be copied and pickled with it, and none outlasts the run."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from typing import Any, Self

import torch
from torch import Tensor, nn

from autoreg.learners.torch.inspect.init import clone
from autoreg.learners.torch.regularizers.dropout import Addition, DropoutPlan, drop_units

_existing: "weakref.WeakSet[Hook]" = weakref.WeakSet()


class Hook:
    """It knows its module, so the hook in a copy of the model, such as a weight average, can be removed as well."""

    def __new__(cls, *_: Any) -> Self:
        hook = super().__new__(cls)  # copying and unpickling come through here too
        _existing.add(hook)
        return hook

    def __init__(self, module: nn.Module, owner: int) -> None:
        self.module, self.owner = module, owner

    def remove(self) -> None:
        module = self.module
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key in [key for key, hook in hooks.items() if getattr(hook, "__self__", None) is self]:
                del hooks[key]
                module._forward_pre_hooks_with_kwargs.pop(key, None)
                module._forward_hooks_always_called.pop(key, None)
        for name in [name for name, value in vars(module).items() if getattr(value, "__self__", None) is self]:
            delattr(module, name)
        _existing.discard(self)


def remove_hooks(owner: int) -> None:
    """All that one run has put on its models, and on any copies of them."""
    for hook in list(_existing):
        # A copy that failed halfway leaves hooks and modules with no state.
        if getattr(hook, "owner", None) == owner and vars(hook.module):
            hook.remove()


def copy_without_hooks(model: nn.Module, make: Callable[[nn.Module], nn.Module] = clone) -> nn.Module:
    before, copy = set(_existing), make(model)
    for hook in set(_existing) - before:
        hook.remove()
    return copy


class Scriptable(Hook):
    """TorchScript would try to compile the other hooks. It gets a copy that has none, and shares the weights."""

    def __init__(self, module: nn.Module, owner: int) -> None:
        super().__init__(module, owner)
        if not hasattr(module, "__prepare_scriptable__"):
            module.__prepare_scriptable__ = self.plain_model  # type: ignore[assignment]

    def plain_model(self) -> nn.Module:
        shared = {id(tensor): tensor for tensor in (*self.module.parameters(), *self.module.buffers())}
        return copy_without_hooks(self.module, lambda module: deepcopy(module, shared))


class AddedDropout(Hook):
    """Dropout where the model has none. It draws from torch's generator, as the user's own layer would."""

    def __init__(self, module: nn.Module, owner: int, addition: Addition, rate: float) -> None:
        super().__init__(module, owner)
        self.kind, self.rate = addition.kind, rate
        if addition.before:
            module.register_forward_pre_hook(self.on_input)
        else:
            module.register_forward_hook(self.on_output)

    @property
    def training(self) -> bool:
        return self.module.training

    def mask(self, rate: float, shape: torch.Size, like: Tensor) -> Tensor:
        return nn.functional.dropout(like.new_ones(shape), rate)

    def on_input(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return (self.on_output(module, args, args[0]), *args[1:]) if args else args

    def on_output(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        return drop_units(self, self.kind, self.rate, output)  # type: ignore[arg-type]


class RewrittenRates(Hook):
    """Changes the rates that are written into calls, such as `F.dropout(x, 0.5)`, while a module runs.

    Each of the user's modules has one, since activation checkpointing runs a block again outside the model's pass.
    They share `running`, so that only the outermost acts.
    """

    def __init__(
        self, module: nn.Module, owner: int, plan: DropoutPlan, wanted: dict[str, float], running: list[ExitStack]
    ) -> None:
        super().__init__(module, owner)
        self.rewriting, self.running = plan.interceptor(wanted), running
        module.register_forward_pre_hook(self.enter, prepend=True)
        module.register_forward_hook(self.leave, always_call=True)

    def enter(self, module: nn.Module, args: Any) -> None:
        self.running.append(ExitStack())
        if len(self.running) == 1 and module.training:
            self.running[0].enter_context(self.rewriting())

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self.running.pop().close()


class CallRecorder(Hook):
    """Keeps a module's latest call. It only stores values, so `torch.compile` traces it with no break in the graph."""

    def __init__(self, module: nn.Module, owner: int, path: str, order: dict[str, "CallRecorder"]) -> None:
        super().__init__(module, owner)
        self.path, self.order = path, order
        self.arguments: tuple[tuple[Any, ...], dict[str, Any]] | None = None
        """Of the latest call that had gradients."""
        self.compiled = False
        self.trained_in_eval_mode = False
        self.called_in_eval_mode = self.called_in_train_mode = False
        """Since they were last cleared."""
        module.register_forward_pre_hook(self.record, with_kwargs=True, prepend=True)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"arguments": None, "order": {}}

    def record(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling():
            if self.path:  # to keep a part's inputs would change the compiled graph
                return
            self.compiled = True
        if module.training:
            self.called_in_train_mode = True
        else:
            self.called_in_eval_mode = True
        if torch.is_grad_enabled():
            self.arguments, self.trained_in_eval_mode = (args, kwargs), not module.training
            if self.path:
                self.order[self.path] = self
