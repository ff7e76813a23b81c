"""Bring a saved result from the format that it was written in to today's, one version at a time."""

from typing import Any

_RENAMED = {
    "Convention": "CallSpec",
    "FittedNetwork.convention": "call_spec",
    "FittedEstimator.sharpness": "inverse_temperature",
    "Record.recipe": "techniques",
}


def _from_format_1(node: Any) -> Any:
    """Format 1 named autoreg's classes as "module:Name". The name is now the tag, and a few names changed."""
    if isinstance(node, list):
        return [_from_format_1(item) for item in node]
    if not isinstance(node, dict):
        return node
    node = {name: _from_format_1(value) for name, value in node.items()}
    if node.get("$") == "autoreg":
        name = str(node.pop("class", "")).rpartition(":")[2]
        node["tag"] = _RENAMED.get(name, name)
        node["fields"] = {_RENAMED.get(f"{name}.{key}", key): value for key, value in node.get("fields", {}).items()}
    return node


_STEPS = [_from_format_1]
FORMAT_VERSION = 1 + len(_STEPS)


def migrate(packed: Any, version: int) -> Any:
    for step in _STEPS[version - 1 :]:
        packed = step(packed)
    return packed
