"""Predict in double precision. In single, the last digits of a row's output depend on how many rows come with it."""

import copy
from dataclasses import replace

from autoreg.learners.protocol import Fitted
from autoreg.learners.torch.fitted import FittedNetwork


def in_double_precision(fitted: Fitted) -> FittedNetwork:
    assert isinstance(fitted, FittedNetwork)
    members = [copy.deepcopy(member).cpu().double() for member in fitted.members]
    return replace(fitted, members=members, convention=replace(fitted.convention, dtype="float64"))
