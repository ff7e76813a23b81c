"""Describe the user's settings and functions in a way that is the same in every process.

A function is its code and the values that it reads from outside. Logs and counters, which it changes, are left out.
"""

import functools
import hashlib
import inspect
import logging
import os
import pathlib
import re
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from autoreg.learners.bytecode import Path, uses_of

_AUTOREG = str(pathlib.Path(__file__).parents[1]) + os.sep  # which may be a checkout
_INSTALLED = (_AUTOREG, *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")))
_PRIVATE_SETTINGS = ("_buffers", "_kwargs", "_score_func", "_sign")
"""Of a torch module and of a scikit-learn scorer."""
_DEEPEST = 40
_first_format = ContextVar("first_format", default=False)


def describe_code(value: Any) -> str:
    """Text that differs whenever the value could give other scores."""
    return _in_first_format(value) if _first_format.get() else _Describer()(value)


def digest_of(value: Any) -> str:
    return hashlib.sha256(describe_code(value).encode()).hexdigest()


@contextmanager
def first_format() -> Iterator[None]:
    """Describe values as studies of format 1 did, so that those can be recognised."""
    token = _first_format.set(True)
    try:
        yield
    finally:
        _first_format.reset(token)


def without_addresses(value: Any) -> str:
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


class _Describer:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[Any, str]] = {}  # The value is kept so that its id is not used again.
        self._depth = 0

    def __call__(self, value: Any) -> str:
        if value is None or isinstance(value, int | float | str | bytes):
            return repr(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, type(value).__name__  # what a value that holds itself finds
            if self._depth < _DEEPEST:
                self._depth += 1
                self._seen[id(value)] = value, hashlib.sha256(repr(self._parts(value)).encode()).hexdigest()
                self._depth -= 1
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> Any:
        if isinstance(value, ModuleType | type):
            return self._class(value) if isinstance(value, type) and not _is_installed(value) else value.__name__
        if isinstance(value, Iterator | logging.Logger) or value is os.environ:
            return type(value).__name__
        if isinstance(value, Mapping):
            return sorted((self(key), self(item)) for key, item in value.items())
        if isinstance(value, list | tuple | deque | set | frozenset):
            return (sorted if isinstance(value, set | frozenset) else list)(map(self, value))
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, self(value.co_consts)
        if isinstance(value, functools.partial):
            return self._function(value.func, value.args, value.keywords)
        if isinstance(value, FunctionType | MethodType):
            return self._function(value, (), {})
        if hasattr(type(value), "__array__"):
            array = np.asarray(value.detach().cpu().to_dense().double() if hasattr(value, "detach") else value)
            content = self(array.tolist()) if array.dtype == object else hashlib.sha256(array.tobytes()).hexdigest()
            return array.shape, content, self(getattr(value, "axes", None))
        if inspect.isbuiltin(value):  # such as `weights.to`
            return value.__name__, self(value.__self__)
        return self._object(value) if hasattr(value, "__dict__") else without_addresses(value)

    def _function(self, function: Any, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> Any:
        if isinstance(function, MethodType):
            function, args = function.__func__, (function.__self__, *args)
        if isinstance(function, FunctionType) and _is_installed(function.__code__):
            function = inspect.unwrap(function)  # such as from `torch.no_grad`
        if not isinstance(function, FunctionType):
            return self([function, args, keywords])
        code, uses = function.__code__, uses_of(function.__code__)
        names = code.co_varnames[: code.co_argcount]
        bound = dict(zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False))
        bound |= {**(function.__kwdefaults__ or {}), **dict(zip(names, args, strict=False)), **keywords}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # a variable that has no value yet
                bound[name] = cell.cell_contents
        local = code.co_varnames + code.co_cellvars
        scope = {name: value for name, value in function.__globals__.items() if name not in local} | bound
        # `super()` reads its object without naming it.
        paths = uses.read | {names[:1]} if "super" in code.co_names and names else uses.read
        read = {}
        for path in sorted((path for path in paths if path[0] in scope), key=repr):
            value = _look_up(scope, path)
            if isinstance(value, FunctionType) and _is_installed(inspect.unwrap(value)) and path[0] not in bound:
                read[path] = value.__qualname__  # so that upgrading a library starts no new study
            elif not any(path[: len(each)] == each and _is_record(_look_up(scope, each)) for each in uses.changed):
                read[path] = self(value)
        others = {name: value for name, value in keywords.items() if name not in code.co_varnames}
        return self(code), read, self([args[len(names) :], others])

    def _class(self, kind: type) -> Any:
        methods = {name: each for name, each in vars(kind).items() if isinstance(each, FunctionType)}
        return kind.__qualname__, self([methods, kind.__bases__])

    def _object(self, value: Any) -> Any:
        own = [kind for kind in type(value).__mro__ if not _is_installed(kind)]
        state = {name: each for kind in own[::-1] for name, each in vars(kind).items() if name[0] != "_"} | vars(value)
        read, changed, told = set[str](), set[str](), set[str]()  # names of attributes
        for name, method in (item for kind in own for item in vars(kind).items()):
            if isinstance(method, FunctionType) and name not in ("__init__", "__post_init__"):
                uses = uses_of(inspect.unwrap(method).__code__)
                for found, paths in ((read, uses.read), (changed, uses.changed), (told, uses.told)):
                    found.update(path[1] for path in paths if path[1:])
        # A network in training has weights that are drawn afresh in each process. A teacher is frozen or in eval mode.
        weights = [each for each in state.get("_parameters", {}).values() if each is not None]
        weights = [each.shape if each.requires_grad and state.get("training") else each for each in weights]
        settings = {
            name: each
            for name, each in state.items()
            if (name[0] != "_" or name in (*_PRIVATE_SETTINGS, "_modules", *read))
            and not (name in changed and _is_record(each))
            and name not in (told | changed) - read
        }
        return self([type(value), settings, weights])


def _is_record(changed: Any) -> bool:
    """An array that a function both assigns and reads is a setting, as in `weights = weights.to(device)`."""
    return not getattr(changed, "ndim", 0)


def _look_up(scope: Mapping[str, Any], path: Path) -> Any:
    """The value as far along the path as it can be followed."""
    value = scope[path[0]]
    with suppress(Exception):
        for part in path[1:]:
            is_key = part in value if isinstance(value, Mapping) else isinstance(part, int)
            value = value[part] if is_key else getattr(value, part)
    return value


def _is_installed(value: Any) -> bool:
    """Whether a class, a function or its code comes from Python itself or an installed package."""
    if isinstance(value, type):
        file = getattr(sys.modules.get(value.__module__), "__file__", None) or ""
        return value.__module__ in sys.builtin_module_names or file.startswith(_INSTALLED)
    code = getattr(value, "__code__", value)
    return not isinstance(code, CodeType) or code.co_filename.startswith((*_INSTALLED, "<frozen"))


def _in_first_format(value: Any, depth: int = 6) -> str:
    inner = functools.partial(_in_first_format, depth=depth - 1)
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
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return inner(
            [value.__code__, value.__defaults__, [cell for cell in cells if isinstance(cell, int | float | str)]]
        )
    if hasattr(value, "tolist"):
        return repr(value.tolist())
    if hasattr(value, "__dict__"):
        public = {name: item for name, item in vars(value).items() if name[0] != "_" or name in _PRIVATE_SETTINGS}
        return inner([type(value), public])
    return without_addresses(value)
