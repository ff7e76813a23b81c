"""Configurations to try first. `docs/speed.md` says where they come from."""

from typing import Any

Guess = dict[str, Any]
"""`lr` is a multiple of the model's central rate, `width` and `depth` are relative, and `dropout` is for every kind."""

_DENSE: list[Guess] = [
    {"lr": 3, "weight_decay": 0.1, "l1": 7e-4},
    {"lr": 1.5, "weight_decay": 0.2, "depth": 1},
    {"lr": 0.7, "weight_decay": 0.2, "l1": 7e-4, "depth": 1, "clip_norm": 1},
    {"lr": 1.5, "weight_decay": 0.5, "mixup": 0.05, "dropout": 0.1},
]


def first_guesses(kinds: set[str], *, pretrained: bool, rows: int, epochs: float) -> list[Guess]:
    return [{"batch_size": 256, "dropout": 0} | guess for guess in _DENSE]
