"""Plain values as strict JSON, with their arrays beside it.

JSON's own scalars and lists stand for themselves. Everything else is an object whose "$" names its kind. Subclasses
add kinds through `other`.
"""

import math
from collections.abc import Callable, Mapping
from datetime import date, datetime
from typing import Any

import numpy as np

Node = dict[str, Any]
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_DATES: dict[str, Any] = {"date": date, "datetime": datetime}


class Described(str):
    """The `repr` of a setting that was an object, such as a class among a builder's arguments."""


def name_of(code: Any) -> str:
    """Where a class or function is defined, as "module:name"."""
    return f"{getattr(code, '__module__', '')}:{getattr(code, '__qualname__', '')}"


class Packer:
    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        self.arrays = arrays
        self._numbers: dict[int, tuple[int, Any]] = {}

    def pack(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (str, int, bool):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"$": "float", "text": repr(value)}
        if kind is list:
            return [self.pack(item) for item in value]
        if kind is dict:
            if all(type(key) is str and key != "$" for key in value):
                return self.pack_values(value)
            return {"$": "dict", "keys": self.pack(list(value)), "values": self.pack(list(value.values()))}
        if kind in _COLLECTIONS.values():
            return {"$": kind.__name__, "items": self.pack(list(value))}
        if kind in _DATES.values():
            return {"$": kind.__name__, "text": value.isoformat()}
        if isinstance(value, np.generic) and value.dtype.kind in "biufU" and value.itemsize != 16:
            return {"$": "scalar", "dtype": value.dtype.str, "value": self.pack(value.item())}
        if kind is np.ndarray and value.dtype.hasobject:
            return {"$": "objects", "shape": list(value.shape), "items": self.pack(value.ravel().tolist())}
        if kind is np.ndarray or isinstance(value, np.generic):
            self.arrays[key := str(len(self.arrays))] = np.asarray(value)
            return {"$": "array", "key": key, "scalar": kind is not np.ndarray}
        return self.other(value)

    def pack_values(self, values: Mapping[str, Any]) -> Node:
        return {name: self.pack(value) for name, value in values.items()}

    def once(self, value: Any, pack: Callable[[Any], Node]) -> Node:
        """`pack(value)` where it is first met, and a reference after that, so that shared things stay shared."""
        if id(value) in self._numbers:
            return {"$": "same", "as": self._numbers[id(value)][0]}
        self._numbers[id(value)] = (number := len(self._numbers)), value  # held, so that its id is not reused
        return pack(value) | {"id": number}

    def other(self, value: Any) -> Any:
        raise NotImplementedError


class Unpacker:
    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.arrays = arrays
        self.made: dict[int, Any] = {}
        """What `Packer.once` numbered. An object that may refer to itself is entered before it is filled."""

    def unpack(self, node: Any) -> Any:
        if type(node) is list:
            return [self.unpack(item) for item in node]
        if type(node) is not dict:
            return node
        match kind := node.get("$"):
            case None:
                return {name: self.unpack(value) for name, value in node.items()}
            case "same":
                return self.made[node["as"]]
            case "float":
                return float(node["text"])
            case "dict":
                return dict(zip(self.unpack(node["keys"]), self.unpack(node["values"]), strict=True))
            case "tuple" | "set" | "frozenset":
                return _COLLECTIONS[kind](self.unpack(node["items"]))
            case "date" | "datetime":
                return _DATES[kind].fromisoformat(node["text"])
            case "scalar":
                return np.dtype(node["dtype"]).type(self.unpack(node["value"]))
            case "objects":
                return np.fromiter(self.unpack(node["items"]), object).reshape(node["shape"])
            case "array":
                return self.arrays[node["key"]][()] if node["scalar"] else self.arrays[node["key"]]
        value = self.other(node)
        if "id" in node:
            self.made[node["id"]] = value
        return value

    def other(self, node: Node) -> Any:
        raise NotImplementedError
