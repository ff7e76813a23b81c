"""What a function reads from outside itself, and what it only keeps a record in, found from its bytecode."""

import dis
from dataclasses import dataclass, field
from itertools import pairwise, takewhile
from types import CodeType
from typing import Any

Path = tuple[Any, ...]
"""A variable, then attributes and constant keys: `config.weights["cat"]` is `("config", "weights", "cat")`."""

_VARIABLES = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")
_GROWING = {"append", "appendleft", "extend", "insert", "update", "write", "put"}


@dataclass
class Uses:
    read: set[Path] = field(default_factory=set)
    changed: set[Path] = field(default_factory=set)
    """Assigned to, or grown."""
    told: set[Path] = field(default_factory=set)
    """Objects with a method whose answer is thrown away, as in `writer.add_scalar(...)`."""


def uses_of(code: CodeType) -> Uses:
    """In the source, a store or a call starts at the same place as the variable that it acts on."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "COPY")]
    stores = {_start(step) for step in steps if step.opname.startswith("STORE_")}
    calls = {_start(step): _end(step) for step in reversed(steps) if step.opname.startswith("CALL")}
    unused = {_start(a) for a, b in pairwise(steps) if a.opname.startswith("CALL") and b.opname == "POP_TOP"}
    uses = Uses(changed={(step.argval,) for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")})
    recorded_until = (0, 0)
    for number, step in enumerate(steps):
        if not step.opname.startswith(_VARIABLES):
            continue
        path, start = _path(steps[number:]), _start(step)
        is_local = path[0] in code.co_varnames[code.co_argcount + code.co_kwonlyargcount :]
        if start in stores:
            uses.changed.add(path)
        elif start in calls and not is_local and (path == ("print",) or (path[1:] and path[-1] in _GROWING)):
            uses.changed.add(path[:-1] or path)
            recorded_until = calls[start]  # what is printed or logged, such as a time, changes no score
        elif start in unused and path[1:]:
            uses.told.add(path[:-1])
        elif start >= recorded_until:
            uses.read.add(path)
    for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
        for kind, paths in vars(uses_of(inner)).items():
            vars(uses)[kind] |= {path for path in paths if path[0] not in inner.co_varnames + inner.co_cellvars}
    return uses


def _path(steps: list[dis.Instruction]) -> Path:
    """The variable that the first step loads, and what the next ones look up in it."""
    first = steps[0]
    path = [first.argval[-1] if isinstance(first.argval, tuple) else first.argval]
    for before, step in takewhile(lambda pair: _start(first) in map(_start, pair), pairwise(steps)):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
            path.append(step.argval)
        elif before.opname == "LOAD_CONST" and (step.opname.endswith("_SUBSCR") or step.argrepr == "[]"):
            path.append(before.argval)
        elif step.opname != "LOAD_CONST":
            break
    return tuple(takewhile(lambda part: isinstance(part, str | int), path))


def _start(step: dis.Instruction) -> tuple[int, int]:
    place = step.positions or dis.Positions()
    return place.lineno or 0, place.col_offset or 0


def _end(step: dis.Instruction) -> tuple[int, int]:
    place = step.positions or dis.Positions()
    return place.end_lineno or 0, place.end_col_offset or 0
