"""Find where a model works: which device to look at it on, and which to train it on.

It is looked at on the CPU first. Looking means trying calls that may be wrong, and an index out of range on a GPU
leaves that GPU unusable until the process ends.
"""

from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import nn

from autoreg.core import cluster, device
from autoreg.core.errors import InputError
from autoreg.core.options import Options
from autoreg.core.randomness import private_randomness
from autoreg.learners.torch.inspect.probe import Probe

T = TypeVar("T")
CPU = torch.device(device.CPU)


class FailsOnDevice(InputError):
    """The model works where it was looked at, but not where it would train."""


class Placement:
    def __init__(self, options: Options, model: nn.Module | None) -> None:
        home = next((weights.device for weights in model.parameters()), CPU) if model is not None else CPU
        self.is_asked = options.device is not None
        try:
            self.devices = device.choose(options.device, home=home, most=options.n_jobs)
        except InputError:
            if not cluster.is_configured():
                raise
            self.devices = [device.CPU]  # the workers may have what this machine lacks
        self.probed_on = CPU if device.default() == device.CPU else self.first
        self.notes: list[str] = []
        self._works_on_cpu = False

    @property
    def first(self) -> torch.device:
        """Where this process trains."""
        return torch.device(self.devices[0])

    def run(self, attempt: Callable[[], T], start_again: Callable[[], object] = lambda: None) -> T:
        """What `attempt` returns, in the first placement that works. After a move, `start_again` comes before it."""
        has_moved = False
        while True:
            try:
                with device.working_on(self.first):
                    if has_moved:
                        start_again()
                    return attempt()
            except Exception as error:
                if not (has_moved := self._move_after(error)):
                    raise

    def _move_after(self, error: Exception) -> bool:
        causes = list(_causes(error))
        if self.first == CPU or any(isinstance(cause, torch.OutOfMemoryError) for cause in causes):
            return False
        if self.probed_on == CPU:
            # A model that fails only on the device may have kept a tensor from its passes on the CPU.
            self._works_on_cpu = isinstance(error, FailsOnDevice)
            if not (self._works_on_cpu or any(device.is_misplaced(cause, CPU) for cause in causes)):
                return False
            self.probed_on = self.first
            return True
        if not self._works_on_cpu:
            return False
        problem = f"Your model, loss or step fails on {self.first} ({type(causes[-1]).__name__}: {causes[-1]!s:.200})"
        if self.is_asked:
            raise InputError(
                f'{problem}, though it works on the CPU. Make its tensors on its inputs\' device, or pass device="cpu".'
            ) from error
        self.devices, self.probed_on = [device.CPU], CPU
        self.notes.append(f"{problem}, so it was trained on the CPU.")
        return True


def failure_on(probe: Probe, place: torch.device) -> Exception | None:
    try:
        with private_randomness(0):
            probe.rehearse(place)
    except torch.OutOfMemoryError:
        return None  # which says nothing against the code, and training has its own remedies
    except Exception as error:
        return error
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
