"""Configurations to try first, by kind of network. `docs/speed.md` says where they come from."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Guess = dict[str, Any]
"""`lr` is a multiple of the model's central rate. `units` and `layers` are the hidden size and number to aim for;
`width` and `depth` are relative. `dropout` is for every kind that the model has; any other regulariser is off."""


def _dense(lr: float, decay: float, l1: float, units: int, layers: int, **others: Any) -> Guess:
    # Under Adam, clipping nearly every step gives each batch the same say, which steadies these high rates.
    return {"lr": lr, "weight_decay": decay, "l1": l1, "units": units, "layers": layers, "clip_norm": 0.1, **others}


# Small and fast to learn first, for when time is short.
_DENSE = [
    _dense(3, 0.1, 7e-4, 64, 3),
    _dense(2, 0.2, 3e-4, 128, 2, mixup=0.05),
    _dense(2, 0.1, 3e-4, 128, 2),
    _dense(1.5, 0.1, 1.5e-3, 64, 3),
    _dense(1, 0.2, 1e-3, 128, 3, clip_norm=0),
    _dense(1.5, 0.2, 2e-4, 256, 3),
    _dense(1.5, 0.1, 0, 64, 3, dropout_input=0.1, mixup=0.05),
    _dense(3, 0.1, 2e-4, 64, 2),
    _dense(1, 0.2, 5e-4, 256, 3, dropout=0.2),
    _dense(2, 0.3, 3e-4, 256, 2, dropout=0.1, mixup=0.05),
    _dense(0.7, 0.5, 5e-4, 64, 3, dropout=0.1),
    _dense(3, 0.1, 7e-4, 128, 2, clip_norm=0),
    _dense(1.5, 0.2, 1e-4, 256, 2),
    _dense(0.5, 0.2, 2e-3, 128, 3),
    _dense(1.5, 0.3, 0, 128, 2, dropout=0.15, mixup=0.1),
    _dense(1, 0.1, 5e-5, 128, 4, input_noise=0.05),
]
_CONVOLUTIONAL: list[Guess] = [
    {"lr": 0.3, "weight_decay": 0.1, "width": 2},
    {"lr": 0.3, "weight_decay": 0.1},
    {"lr": 0.7, "weight_decay": 0.2, "width": 2, "augment": False, "dropout": 0.2, "input_noise": 0.1},
    {"lr": 0.3, "weight_decay": 0.3, "width": 2, "label_smoothing": 0.02, "clip_norm": 1, "dropout_linear": 0.1},
    {"lr": 0.3, "weight_decay": 0.2, "width": 4},
    {"lr": 1, "weight_decay": 0.2, "mixup": 0.2},
]
_RECURRENT: list[Guess] = [
    {"lr": 2, "weight_decay": 0.3, "input_noise": 0.1, "clip_norm": 1},
    {"lr": 2, "weight_decay": 0.3, "width": 2, "clip_norm": 1},
    {"lr": 1, "weight_decay": 0.3, "width": 2, "input_noise": 0.1, "dropout_input": 0.02},
    {"lr": 2, "weight_decay": 0.1, "dropout_input": 0.05, "clip_norm": 0.3},
    {"lr": 1, "weight_decay": 0.2, "width": 2, "input_noise": 0.3, "dropout": 0.2, "clip_norm": 1},
    {"lr": 2, "weight_decay": 0.2, "width": 2, "depth": -1, "mixup": 0.2},
    {"lr": 0.5, "weight_decay": 0.5, "width": 4, "input_noise": 0.1, "clip_norm": 1},
]
_EMBEDDING: list[Guess] = [
    {"lr": 2, "weight_decay": 1.5, "dropout_embedding": 0.2},
    {"lr": 2, "weight_decay": 0.5, "dropout_embedding": 0.15, "dropout_linear": 0.1, "clip_norm": 1},
    {"lr": 1, "weight_decay": 2, "dropout_embedding": 0.2, "dropout_residual": 0.1, "width": 2},
    {"lr": 3, "weight_decay": 1, "dropout_embedding": 0.3, "label_smoothing": 0.02},
    {"lr": 0.5, "weight_decay": 0.2, "dropout": 0.1, "clip_norm": 1},
    {"lr": 1.5, "weight_decay": 1, "dropout_embedding": 0.1, "dropout_residual": 0.2, "dropout_linear": 0.2},
]
_ATTENTION: list[Guess] = [
    {"lr": 0.5, "weight_decay": 0.2, "clip_norm": 1, "input_noise": 0.1},
    {"lr": 1, "weight_decay": 0.5, "clip_norm": 1, "dropout_residual": 0.1},
    {"lr": 0.2, "weight_decay": 0.1, "clip_norm": 1},
    {"lr": 0.5, "weight_decay": 1, "clip_norm": 1, "dropout": 0.1, "mixup": 0.2},
]
_PRETRAINED: list[Guess] = [
    {"lr": 1, "weight_decay": 0.01, "clip_norm": 1},
    {"lr": 3, "weight_decay": 0.01, "clip_norm": 1, "trainable_layers": 0.5},
    {"lr": 0.3, "weight_decay": 0.1, "clip_norm": 1},
    {"lr": 3, "weight_decay": 0.1, "clip_norm": 1, "label_smoothing": 0.02},
    {"lr": 5, "weight_decay": 0.1, "trainable_layers": 0.125},
]


@dataclass(frozen=True, kw_only=True)
class Situation:
    kinds: set[str]
    """Of layer."""
    pretrained: bool
    classifies: bool
    rows: int
    epochs: float
    """How many each core has time for."""
    units: float
    layers: int
    """The typical size and the number of the hidden layers."""
    augment: Any
    """The most that the images seem to allow."""


def first_guesses(at: Situation, own: Mapping[str, Any]) -> list[Guess]:
    """With `width` and `depth` relative to the model, and every dropout rate spelled out."""
    rates = [name for name in own if name.startswith("dropout_")]
    guesses, batch_size = _for(at)
    # The lists were made on a few thousand rows. More rows need less regularisation, and suit larger batches.
    scarcity = min(1.0, math.sqrt(2500 / at.rows))
    batch_size = min(batch_size / math.sqrt(scarcity), at.rows / 4)
    finished = []
    for listed in guesses:
        guess: Guess = {"batch_size": batch_size, "augment": at.augment, "width": 1, "depth": 0} | listed
        if "units" in guess:
            guess |= {"width": guess.pop("units") / at.units / scarcity**0.25, "depth": guess.pop("layers") - at.layers}
        for name in ("weight_decay", "l1", "mixup", "dropout", "input_noise", *rates):
            guess |= {name: guess[name] * scarcity} if name in guess else {}
        rate = guess.pop("dropout", 0.0)
        for name in () if at.pretrained else rates:
            guess.setdefault(name, rate if own[name] or name == "dropout_linear" else 0.0)
        finished.append(guess)
    return finished


def _for(at: Situation) -> tuple[list[Guess], float]:
    """The list, and the batch size that goes with it."""
    if at.pretrained:
        return _PRETRAINED, 32
    if "embedding" in at.kinds and at.kinds & {"attention", "recurrent", "conv"}:
        return _EMBEDDING, 64
    if "attention" in at.kinds:
        return _ATTENTION, 64
    if "recurrent" in at.kinds:
        return _RECURRENT, 128
    if "conv" in at.kinds:
        return [guess for guess in _CONVOLUTIONAL if guess.get("width", 1) <= max(2, at.epochs / 40)], 64
    if "embedding" in at.kinds:
        return [guess for pair in zip(_EMBEDDING, _DENSE[2:], strict=False) for guess in pair], 128
    # Mixing rows straightens a regression's curves, which seldom helps.
    dense = _DENSE if at.classifies else [*(guess for guess in _DENSE if "mixup" not in guess), _DENSE[1]]
    return dense, 256
