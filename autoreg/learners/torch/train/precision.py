"""Mixed precision, where it is safe and pays. Weights, updates and every score stay in single precision."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch

from autoreg.core.device import has_bfloat16
from autoreg.learners.torch.inspect.probe import Probe
from autoreg.learners.torch.train.engine import Engine

_WORTHWHILE_WORK = 7_000_000
"""Multiplications in one layer and batch from which bfloat16 repays its conversions."""


def choose_precision(
    probe: Probe, engine: Engine, batch_size: int, device: str
) -> Callable[[], AbstractContextManager[Any]]:
    """For a tuned run, if the user trains in single precision."""
    loss, mixed = probe.loss, partial(torch.autocast, device, torch.bfloat16)
    # Probabilities near 1, and inputs or outputs far from 0, would lose their detail in 16 bits.
    keeps_detail = probe.well_scaled and loss.call_spec.link == "none" and (loss.unit == 1 or loss.call_spec.scale)
    # cuDNN runs recurrent layers in float16 under any autocast, and with no loss scaling their gradients would vanish.
    keeps_detail = keeps_detail and (device == "cpu" or "recurrent" not in engine.trace.kinds)
    work = max(engine.trace.work.values(), default=0) * batch_size / probe.example.shape[0]
    pays = loss.call_spec.dtype == "float32" and work >= _WORTHWHILE_WORK and has_bfloat16(device)
    return mixed if pays and keeps_detail and engine.runs_under(mixed(), probe.example) else nullcontext
