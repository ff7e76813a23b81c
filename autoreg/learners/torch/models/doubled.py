"""Predict in double precision. In single, the last digits of a row's output depend on how many rows come with it."""

import copy
from dataclasses import replace

from autoreg.learners.protocol import Fitted
from autoreg.learners.torch.models.fitted import FittedNetwork


def in_double_precision(fitted: Fitted) -> Fitted:
    assert isinstance(fitted, FittedNetwork)
    members = [copy.deepcopy(member).cpu().double() for member in fitted.members]
    return replace(fitted, members=members, call_spec=replace(fitted.call_spec, dtype="float64"))
