"""Python source for values, including the user's own functions, in a script that needs no autoreg."""

import ast
import dis
import inspect
import math
import sys
import textwrap
from collections.abc import Iterator
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

_MOST_NUMBERS = 1000
"""A larger array is data, which belongs neither in a script nor in a saved result."""
_WIDTH = 110


class UnwritableError(Exception):
    """No source would make this value."""


class Script:
    """Collects the imports and definitions that a script's expressions need."""

    def __init__(self, *reserved: str) -> None:
        """`reserved` are the names that the script defines itself."""
        self.imports: dict[str, None] = {}
        self.definitions: dict[str, None] = {}
        self._bound: dict[str, Any] = dict.fromkeys(reserved, self)

    def text(self, about: str, *functions: str) -> str:
        imports = "\n".join(sorted(self.imports, key=lambda line: (line.startswith("from"), line)))
        text = f'"""{about}"""\n\n{imports}\n'
        for before, part in zip(["", *self.definitions], self.definitions, strict=False):
            is_spaced = any(each.startswith(("def ", "class ", "@")) for each in (before, part))
            text += "\n" * (2 if is_spaced else not before) + part + "\n"
        return text + "".join(f"\n\n{function}\n" for function in functions)

    def define(self, source: str) -> None:
        if source:
            self.definitions[source] = None

    def constant(self, name: str, value: Any, what: str) -> str:
        """Define `name`, and return it. A value that cannot be written is left for the user to fill in."""
        before = dict(self.imports), dict(self.definitions), dict(self._bound)
        try:
            self.define(f"{name} = {self.expression(value)}")
        except UnwritableError:
            self.imports, self.definitions, self._bound = before
            self.define(f"{name} = ...  # Fill in {what}, which could not be copied here.")
        return name

    def expression(self, value: Any) -> str:
        if isinstance(value, np.generic):
            value = value.item()
        if type(value) is float and not math.isfinite(value):
            return f"float({str(value)!r})"
        if value is None or type(value) in (bool, int, float, str, bytes, range, slice):
            return repr(value)
        if type(value) in (list, tuple):
            items = ", ".join(map(self.expression, value))
            return f"[{items}]" if type(value) is list else f"({items}{',' * (len(value) == 1)})"
        if type(value) is dict:
            return "{" + ", ".join(f"{self.expression(k)}: {self.expression(v)}" for k, v in value.items()) + "}"
        if type(value) is partial:
            return self.call(partial, value.func, *value.args, **value.keywords)
        if type(value).__module__ == "torch" and type(value).__name__ in ("dtype", "device"):
            self.bind("torch", sys.modules["torch"])
            return repr(value) if type(value).__name__ == "dtype" else f"torch.device({str(value)!r})"
        if hasattr(value, "shape") and hasattr(value, "tolist") and not isinstance(value, type):
            return self._array(value)
        if inspect.isroutine(value) or isinstance(value, type):
            return self._function(value)
        return self._instance(value)

    def call(self, function: Any, /, *args: Any, **keywords: Any) -> str:
        named = (f"{name}={self.expression(value)}" for name, value in keywords.items())
        return f"{self.expression(function)}({', '.join([*map(self.expression, args), *named])})"

    def bind(self, name: str, value: Any) -> str:
        """Make `name` mean `value` in the script, and return it."""
        if name in self._bound:
            if self._bound[name] is not value:
                raise UnwritableError(name)
            return name
        self._bound[name] = value
        if isinstance(value, ModuleType) and not _is_local(value.__name__):
            parent, _, last = value.__name__.rpartition(".")
            line = f"from {parent} import {last}" if parent else f"import {last}"
            self.imports[line + f" as {name}" * (name != last)] = None
        elif getattr(value, "__name__", None) != name or isinstance(value, ModuleType):
            self.define(f"{name} = {self.expression(value)}")
        elif module := _home(value):
            self.imports[f"from {module} import {name}"] = None
        else:
            self.define(self._copied(value))
        return name

    def _array(self, value: Any) -> str:
        if math.prod(value.shape) > _MOST_NUMBERS or getattr(value, "requires_grad", False):
            raise UnwritableError("array")
        if isinstance(value, np.ndarray):
            return f"{self.bind('np', np)}.array({self.expression(value.tolist())})"
        if type(value).__module__ != "torch":
            raise UnwritableError("array")
        return f"torch.tensor({self.expression(value.tolist())}, dtype={self.expression(value.dtype)})"

    def _function(self, value: Any) -> str:
        name = getattr(value, "__name__", "")
        for short, module in (("nn", "torch.nn"), ("F", "torch.nn.functional"), ("torch", "torch")):
            if getattr(sys.modules.get(module), name, None) is value:
                return f"{self.bind(short, sys.modules[module])}.{name}"
        if inspect.ismethod(value):
            return f"{self.expression(value.__self__)}.{name}"
        return f"({self._copied(value)})" if name == "<lambda>" else self.bind(name, value)

    def _instance(self, value: Any) -> str:
        """By its constructor, if the attributes that are named like its arguments make an equal object."""
        try:
            arguments = constructor_arguments(value)
            if repr(vars(type(value)(**arguments))) != repr(vars(value)) or any(getattr(value, "parameters", list)()):
                raise UnwritableError("its state is not its arguments")
        except Exception as error:
            raise UnwritableError(type(value).__name__) from error
        return self.call(type(value), **arguments)

    def _copied(self, value: Any) -> str:
        """The source of a function or class, with all that it refers to defined first."""
        value = inspect.unwrap(value)
        try:
            node: Any = _lambda_of(value) if value.__name__ == "<lambda>" else _definition_of(value)
        except (OSError, TypeError, SyntaxError, ValueError) as error:
            raise UnwritableError(value.__name__) from error
        functions = [each for each in (value, *vars(value).values()) if isinstance(each, FunctionType)]
        scope = dict(getattr(value, "__globals__", None) or vars(sys.modules[value.__module__]))
        for function in functions:
            cells = (cell.cell_contents for cell in function.__closure__ or ())
            scope |= dict(zip(function.__code__.co_freevars, cells, strict=True))
        if isinstance(value, FunctionType):  # the scope in which its defaults were evaluated may be gone
            written = (self.expression(each) for each in value.__defaults__ or ())
            node.args.defaults = [ast.parse(each, mode="eval").body for each in written]
        source = ast.unparse(node)
        for name in _globals_of(compile(source, "<recipe>", "exec")):
            if name in scope and not name.startswith("__"):
                self.bind(name, scope[name])
        return source


def can_write(value: Any) -> bool:
    try:
        Script().expression(value)
    except UnwritableError:
        return False
    return True


def constructor_arguments(value: Any, kind: type | None = None) -> dict[str, Any]:
    """The attributes that are named like arguments of its class, or of `kind`, and differ from their defaults."""
    arguments = inspect.signature((kind or type(value)).__init__).parameters  # type: ignore[misc]
    found = {name: getattr(value, name) for name in arguments if hasattr(value, name)}
    return {name: each for name, each in found.items() if repr(each) != repr(arguments[name].default)}


def block(head: str, lines: list[str]) -> str:
    """A statement with a body. Empty strings are left out, so a line can be made conditional by `* bool`."""
    return "\n".join([head, *(textwrap.indent(line, "    ") for line in lines if line)])


def listed(items: list[str], opening: str = "[", closing: str = "]") -> str:
    """In full, over several lines if one would be too long."""
    if len(line := opening + ", ".join(items) + closing) <= _WIDTH - 30:
        return line
    lines = [""]
    for item in items:
        lines += [""] * (len(lines[-1] + item) > _WIDTH - 10 and bool(lines[-1]))
        lines[-1] += f"{item}, "
    return block(opening, [line.rstrip() for line in lines]) + f"\n{closing}"


def _is_local(module: str) -> bool:
    return module.partition(".")[0] in ("__main__", "__mp_main__", "autoreg")


def _home(value: Any) -> str | None:
    """The shortest name of a module from which another program could import it."""
    parts = str(getattr(value, "__module__", "")).split(".")
    names = (".".join(parts[:length]) for length in range(1, len(parts) + 1))
    found = (name for name in names if getattr(sys.modules.get(name), value.__name__, None) is value)
    return None if _is_local(parts[0]) else next(found, None)


def _definition_of(value: Any) -> ast.AST:
    """Without annotations, which would need imports of their own."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.FunctionDef):
            node.returns = None
    return tree


def _lambda_of(function: FunctionType) -> ast.Lambda:
    """A line may hold several, so it is the innermost whose body holds all of its instructions."""
    spans = [((a, c), (b, d)) for a, b, c, d in function.__code__.co_positions() if c or d]
    nodes: Any = ast.walk(ast.parse("".join(inspect.findsource(function)[0])))
    found = [
        node
        for node in nodes
        if isinstance(node, ast.Lambda)
        and node.lineno == function.__code__.co_firstlineno
        and all(_holds(node.body, *span) for span in spans)
    ]
    return max(found, key=lambda node: node.col_offset)


def _holds(node: Any, start: tuple[Any, Any], end: tuple[Any, Any]) -> bool:
    return bool((node.lineno, node.col_offset) <= start and end <= (node.end_lineno, node.end_col_offset))


def _globals_of(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _globals_of(inner)
