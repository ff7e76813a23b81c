"""A call of `tune` as Python source, from the `repr` of each option."""

import ast
import re
from collections.abc import Mapping
from dataclasses import fields

from autoreg.core.options import Training

_IMPORTS = {
    **{f"{kind}Distribution": "optuna.distributions" for kind in ("Float", "Int", "Categorical")},
    **dict.fromkeys(("Training", "RefiningGrid"), "autoreg"),
    "partial": "functools",
    "inf": "math",
}
_CLASS = re.compile(r"<class '(?!__main__)([\w.]+)\.(\w+)'>")
_OTHER_OBJECT = re.compile(r"<class '[^']*'>|<[^'\"]*? at 0x[0-9a-fA-F]+>")
_USUAL_TRAINING = {each.name: repr(each.default) for each in fields(Training)}


def source_of_call(arguments: str, options: Mapping[str, str]) -> str:
    """Where a `repr` would not rebuild its object, as for a lambda or a loss, a variable stands in for it."""
    modules, variables = dict(_IMPORTS), []

    def class_name(match: re.Match[str]) -> str:
        modules[match[2]] = match[1]
        return match[2]

    def rebuilt(name: str, value: ast.expr) -> ast.expr:
        if isinstance(value, ast.Call) and ast.unparse(value.func) == "Training":
            given = [each for each in value.keywords if ast.unparse(each.value) != _USUAL_TRAINING.get(str(each.arg))]
            value.keywords = [ast.keyword(each.arg, rebuilt(str(each.arg), each.value)) for each in given]
        elif _names(value) - {*modules, "autoreg"}:
            variables.append(name)
            return ast.Name(name)
        return value

    values = {}
    for name, text in options.items():
        text = _OTHER_OBJECT.sub("unknown", _CLASS.sub(class_name, text.replace("functools.partial(", "partial(")))
        try:
            values[name] = rebuilt(name, ast.parse(text, mode="eval").body)
        except SyntaxError:
            values[name] = rebuilt(name, ast.Name("unknown"))
    used = sorted({name for value in values.values() for name in _names(value)} & modules.keys())
    lines = [f"from {modules[name]} import {name}" for name in used if modules[name] != "autoreg"]
    lines += [f"# Set these to what you passed: {', '.join(variables)}"] * bool(variables)
    call = ", ".join([arguments, *(f"{name}={ast.unparse(value)}" for name, value in values.items())])
    return "\n".join([*lines, "autoreg.tune(" + re.sub(r"(?<==)(?=Training\(|RefiningGrid\()", "autoreg.", call) + ")"])


def _names(value: ast.expr) -> set[str]:
    return {each.id for each in ast.walk(value) if isinstance(each, ast.Name)}
