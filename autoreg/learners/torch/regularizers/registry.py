"""Every regulariser that is searched."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from autoreg.learners.parameters import Params
from autoreg.learners.torch.regularizers.augment import Augment
from autoreg.learners.torch.regularizers.base import Network, Regularizer
from autoreg.learners.torch.regularizers.clip_norm import ClipNorm
from autoreg.learners.torch.regularizers.dropout import KINDS
from autoreg.learners.torch.regularizers.dropout_rate import DropoutRate
from autoreg.learners.torch.regularizers.input_noise import InputNoise
from autoreg.learners.torch.regularizers.l1 import L1
from autoreg.learners.torch.regularizers.label_smoothing import LabelSmoothing
from autoreg.learners.torch.regularizers.mixup import Mixup

REGULARIZERS: list[Callable[[Network], Regularizer]] = [
    LabelSmoothing,
    Augment,
    Mixup,
    *(partial(DropoutRate, kind=kind) for kind in KINDS),
    InputNoise,
    L1,
    ClipNorm,
]
"""In the order in which they act."""


def regularizers_at(network: Network, values: Params) -> tuple[Regularizer, ...]:
    """Those that `values` names, each at its value."""
    every = (make(network) for make in REGULARIZERS)
    return tuple(replace(each, value=values[each.name]) for each in every if each.name in values)


def in_order(used: Sequence[Regularizer]) -> list[Regularizer]:
    """One of each name, in the order in which they act."""
    by_name = {each.name: each for each in used}
    return [by_name[each.name] for each in regularizers_at(used[0].network, by_name)] if used else []
