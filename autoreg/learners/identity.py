"""Describe the user's settings and functions in a way that is the same in every process."""

import functools
import re
from collections.abc import Mapping
from typing import Any


def describe_code(value: Any, depth: int = 6) -> str:
    """Like `repr`, without addresses, and with the body of any function: two lambdas may differ."""
    inner = functools.partial(describe_code, depth=depth - 1)
    if depth == 0:
        return type(value).__name__
    if isinstance(value, Mapping):
        return repr(sorted((str(key), inner(item)) for key, item in value.items()))
    if isinstance(value, list | tuple | set | frozenset):
        return repr((list if isinstance(value, list | tuple) else sorted)(map(inner, value)))
    if isinstance(value, functools.partial):
        return inner([value.func, value.args, value.keywords])
    if isinstance(value, type):
        return value.__qualname__
    if hasattr(value, "co_code"):
        return inner([value.co_code, value.co_names, value.co_consts])
    if hasattr(value, "__code__"):
        # Only plain values are taken from a closure: anything else may be a log or a counter that grows.
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return inner(
            [value.__code__, value.__defaults__, [cell for cell in cells if isinstance(cell, int | float | str)]]
        )
    if hasattr(value, "tolist"):
        return repr(value.tolist())
    if hasattr(value, "__dict__"):
        public = {
            name: item
            for name, item in vars(value).items()
            if not name.startswith("_") or name in ("_buffers", "_kwargs", "_score_func", "_sign")
        }
        return inner([type(value), public])
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))
