"""What differs from one kind of accelerator to another. No other module names an accelerator.

`torch.accelerator` says which kind the machine has. What it does not offer yet comes from that kind's own module, such
as `torch.cuda`. Torch is imported on use, so that a call for scikit-learn never loads it.
"""

import gc
import getpass
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from autoreg.core.errors import InputError

if TYPE_CHECKING:
    import torch

Device: TypeAlias = "str | torch.device"

CPU = "cpu"
_VISIBLE = {"cuda": "CUDA_VISIBLE_DEVICES"}
"""By kind, the variable that says which devices a new process sees."""
_UNFUSED = {"mps"}
"""Kinds that take torch's own optimiser, since the fused kernel has not been checked there on views of one vector."""
_MISPLACED = re.compile(r"\bdevices?\b|\bcpu (int64 )?tensor|'CPU' backend", re.IGNORECASE)
_CPU_ACTIVATIONS, _BYTES_FOR_AN_ACTIVATION = 1 << 19, 1024
_claims: list[Any] = []


def kind_of(device: Device) -> str:
    return str(device).partition(":")[0]


def _index_of(device: Device) -> int:
    return int(str(device).partition(":")[2] or 0)


def _module_of(device: Device) -> Any:
    import torch

    return torch.get_device_module(kind_of(device))


def _accelerator() -> "torch.device | None":
    """The kind that this build of torch can use. The machine may still have none."""
    with suppress(RuntimeError):  # torch 2.6 raises this in place of returning None
        return sys.modules["torch"].accelerator.current_accelerator()
    return None


def choose(asked: Any, *, home: Device = CPU, most: int | None = None) -> list[str]:
    """The devices to train on, for the option `device`. `home` is where the user has put the model.

    By default that is every visible accelerator, up to `most`, or else the CPU. A model that was put on another
    accelerator than the current one stays there alone, since the others are likely to be someone else's.
    """
    import torch

    if asked is not None:
        asked = asked.replace(" ", "").split(",") if isinstance(asked, str) else asked  # from a command line
        given = list(asked) if isinstance(asked, list | tuple) else [asked]
        if not given:
            raise InputError("device is an empty list. Name at least one device, or leave it out.")
        return [_checked(each, home) for each in given]
    if (accelerator := _accelerator()) is None or not torch.accelerator.is_available():
        return [CPU]
    first = _checked(accelerator.type, home)
    if _index_of(first) != torch.accelerator.current_device_index():
        return [first]
    visible = (f"{accelerator.type}:{index}" for index in range(torch.accelerator.device_count()))
    return list(dict.fromkeys([first, *visible]))[: most if most and most > 0 else None]


def _checked(asked: Any, home: Device) -> str:
    """Its full name. The tensor also starts the device, whose random state can be saved only after that."""
    import torch

    try:
        device = torch.device(home if str(asked) == kind_of(home) else asked)
        found = torch.empty(1, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InputError(f'device={asked!r} is not available ({error}). Pass device="cpu", or leave it out.') from error
    return str(found if device.index is None or found.type == CPU else device)


def several(devices: Sequence[str]) -> tuple[str, ...]:
    """As `Traits.devices`: none for the CPU alone, whose cores share the work."""
    return () if list(devices) == [CPU] else tuple(devices)


def claim(asked: Any) -> str:
    """For a cluster's worker: one of its devices, and if possible one that no other worker on its machine has."""
    return _claim(tuple(choose(asked)))


@cache
def _claim(devices: tuple[str, ...]) -> str:
    from filelock import FileLock

    for device in devices if len(devices) > 1 else ():
        name = re.sub(r"\W", "-", f"autoreg {getpass.getuser()} {list(only(device).values()) or device}")
        with suppress(OSError):  # another worker holds it
            lock = FileLock(Path(tempfile.gettempdir(), f"{name}.lock"), thread_local=False)
            lock.acquire(blocking=False)
            _claims.append(lock)  # until this process ends
            return device
    return devices[os.getpid() % len(devices)]


def only(device: Device) -> dict[str, str]:
    """The environment in which a new process sees no accelerator but this one."""
    if kind_of(device) == CPU:
        return dict.fromkeys(_VISIBLE.values(), "")
    variable = _VISIBLE.get(kind_of(device))
    return {variable: _visible(variable, device)[_index_of(device)]} if variable else {}


def in_place_of(device: str, other: str) -> tuple[dict[str, str], str]:
    """The environment for a worker that trains on `device`, and that device's name there.

    Where it can, it takes the name of `other`, so that tensors and code which name that one need no change.
    """
    variable = _VISIBLE.get(kind_of(device))
    if variable is None or kind_of(device) != kind_of(other):
        return {}, device
    names, one, two = _visible(variable, device, other), _index_of(device), _index_of(other)
    names[one], names[two] = names[two], names[one]
    return {variable: ",".join(names)}, other


def _visible(variable: str, *devices: Device) -> list[str]:
    """By their index in this process, the machine's own names for these devices and those before them."""
    if given := os.environ.get(variable):
        return [name.strip() for name in given.split(",")]
    return [str(index) for index in range(1 + max(map(_index_of, devices)))]


def current(device: Device) -> AbstractContextManager[Any]:
    """Within this, code that names the device's kind but no index gets this device."""
    if kind_of(device) == CPU or _module_of(device).device_count() < 2:
        return nullcontext()
    return _module_of(device).device(_index_of(device))


def default() -> str:
    """Where torch makes a tensor for which no device is named."""
    import torch

    return str(torch.get_default_device())


@contextmanager
def working_on(device: Device) -> Iterator[None]:
    """Make it current. If the user has made an accelerator torch's default, this device stands in for that one."""
    import torch

    with current(device), nullcontext() if default() in (CPU, str(device)) else torch.device(device):
        yield


@contextmanager
def repeatable_kernels() -> Iterator[None]:
    """Torch warns of an operation that has none. cuBLAS has needed no setting of its own since CUDA 11."""
    import torch
    import torch.utils.deterministic

    with ExitStack() as restore:
        # use_deterministic_algorithms would import the compiler.
        restore.callback(torch.set_deterministic_debug_mode, mode := torch.get_deterministic_debug_mode())
        torch.set_deterministic_debug_mode(mode or "warn")
        restore.enter_context(_switched_off(torch.backends.cudnn, "benchmark"))
        restore.enter_context(_switched_off(torch.utils.deterministic, "fill_uninitialized_memory"))
        yield


def gradients_in_eval_mode(device: Device) -> AbstractContextManager[None]:
    """cuDNN's recurrent layers refuse them."""
    return nullcontext() if kind_of(device) == CPU else _switched_off(sys.modules["torch"].backends.cudnn, "enabled")


@contextmanager
def _switched_off(module: Any, name: str) -> Iterator[None]:
    before = getattr(module, name)
    setattr(module, name, False)
    try:
        yield
    finally:
        setattr(module, name, before)


def is_misplaced(error: BaseException, ran_on: Device) -> bool:
    """Whether the error says that a tensor is on the wrong device. Torch has no class of error for that."""
    if _MISPLACED.search(str(error)):
        return True
    other = _accelerator() if kind_of(ran_on) == CPU else None
    return other is not None and bool(re.search(rf"(\b|_){other.type}(\b|Float)", str(error), re.IGNORECASE))


def _in_use() -> Any:
    """The accelerator's module if it has been started, and otherwise None: this never starts one."""
    torch = sys.modules.get("torch")
    if torch is None or (accelerator := _accelerator()) is None:
        return None
    module = torch.get_device_module(accelerator)
    is_started = getattr(module, "is_initialized", module.is_available)  # MPS has no separate start
    return module if is_started() and not module._is_in_bad_fork() else None


def seed(number: int) -> None:
    if module := _in_use():
        (getattr(module, "manual_seed_all", None) or module.manual_seed)(number)


def random_states() -> list[Any]:
    if not (module := _in_use()):
        return []
    return module.get_rng_state_all() if hasattr(module, "get_rng_state_all") else [module.get_rng_state()]


def set_random_states(states: list[Any]) -> None:
    if states and (torch := sys.modules["torch"]).accelerator.is_available():
        module = torch.get_device_module(torch.accelerator.current_accelerator())
        if hasattr(module, "set_rng_state_all"):
            module.set_rng_state_all(states[: module.device_count()])
        else:
            module.set_rng_state(states[0])


def memory(device: Device) -> tuple[int, int]:
    """An accelerator's free and total bytes, or zeros if it does not say."""
    module = _module_of(device)
    if hasattr(module, "recommended_max_memory"):  # MPS shares the host's
        return module.recommended_max_memory() - module.driver_allocated_memory(), module.recommended_max_memory()
    return module.mem_get_info(device) if hasattr(module, "mem_get_info") else (0, 0)


def free_memory(*, collect: bool = True) -> None:
    """Hand back what torch keeps for reuse. With `collect`, also what cycles hold: Python cannot tell a full device."""
    if module := _in_use():
        if collect:
            gc.collect()
        if hasattr(module, "empty_cache"):
            module.empty_cache()


def activations_at_once(device: Device) -> int:
    """How many values a layer should make in one pass: what fits a CPU's cache, or a share of an accelerator."""
    total = 0 if kind_of(device) == CPU else memory(device)[1]
    return max(_CPU_ACTIVATIONS, total // _BYTES_FOR_AN_ACTIVATION)


@cache
def has_bfloat16(kind: str) -> bool:
    """In hardware, so that it saves time."""
    module = _module_of(kind)
    if kind == CPU:  # the public `get_capabilities` is not in torch 2.6
        return module._is_avx512_bf16_supported() or module._is_amx_tile_supported()
    return hasattr(module, "is_bf16_supported") and module.is_bf16_supported(including_emulation=False)


def has_fused_adamw(device: Device) -> bool:
    from torch.utils._foreach_utils import _get_fused_kernels_supported_devices

    return kind_of(device) in set(_get_fused_kernels_supported_devices()) - _UNFUSED


def can_pin_memory() -> bool:
    import torch

    try:
        torch.empty(1, device=CPU).pin_memory()
    except RuntimeError:
        return False
    return True
