"""The standard actions for each symptom, in their order before anything is measured."""

from collections.abc import Mapping
from typing import Any

from autoreg.diagnosis.verdicts import Remedy

MORE_DECAY = Remedy("Raise the weight decay tenfold.")
MORE_DROPOUT = Remedy("Add more dropout.")
AUGMENT = Remedy("Augment the data, or collect more.")
SMALLER = Remedy("Use a smaller model.")
LESS_PATIENCE = Remedy("Stop sooner, with less patience, and restore the best weights.")
LESS_DECAY = Remedy("Cut the weight decay to a tenth.")
LESS_DROPOUT = Remedy("Use less dropout.")
LARGER = Remedy("Use a larger model.")
LONGER = Remedy("Train for longer.")
HIGHER_RATE = Remedy("Raise the learning rate.")
CHECK_MODES = Remedy("Check that train() is called before training and eval() before validation, for BatchNorm.")
LOWER_RATE = Remedy("Lower the learning rate.")
CLIP = Remedy("Clip the gradients.")
LARGER_BATCHES = Remedy("Under BatchNorm, use batches of at least 16 to 32 rows.")

FOR_OVERFITTING = (MORE_DECAY, MORE_DROPOUT, AUGMENT, SMALLER, LESS_PATIENCE)
FOR_UNDERFITTING = (LESS_DECAY, LESS_DROPOUT, LARGER, LONGER, HIGHER_RATE)
FOR_UNDERTRAINED = (LONGER, HIGHER_RATE)
FOR_UNSTABLE = (CHECK_MODES, LOWER_RATE, CLIP, LARGER_BATCHES)


def setting(text: str, own: Mapping[str, Any], **values: Any) -> list[Remedy]:
    """A remedy that sets these values, or none if the model lacks them or has them already."""
    rounded = {name: float(f"{value:.2g}") if isinstance(value, float) else value for name, value in values.items()}
    changed = {name: value for name, value in rounded.items() if name in own and value != own[name]}
    changes = ", ".join(f"{name} from {own[name]} to {value}" for name, value in changed.items())
    return [Remedy(f"{text}: {changes}.", changed)] if changed else []
