"""Write an ONNX graph one operator at a time, and take in the graphs that converters make."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import compose, helper, numpy_helper

OPSETS = {"": 18, "ai.onnx.ml": 3}
_IR_VERSION = 8
"""That of these opsets. The library's default is often newer than onnxruntime reads."""


class Graph:
    """Values are passed round by their names."""

    def __init__(self) -> None:
        self.model = helper.make_model(
            helper.make_graph([], "model", [], []),
            opset_imports=[helper.make_opsetid(*each) for each in OPSETS.items()],
            ir_version=_IR_VERSION,
        )
        self.graph = self.model.graph

    def input(self, name: str, dtype: Any, row_shape: Sequence[int | None]) -> str:
        self.graph.input.append(helper.make_tensor_value_info(name, _type(dtype), ["rows", *row_shape]))
        return name

    def output(self, name: str, value: str, like: np.ndarray) -> None:
        """It has the type and the rank of `like`. A column may have taken the name already."""
        name = f"output_{name}" if any(each.name == name for each in self.graph.input) else name
        self.graph.node.append(helper.make_node("Identity", [self.cast(value, like.dtype)], [name]))
        shape = ["rows", *(like.shape[1:] if like.ndim == 2 else [None] * (like.ndim - 1))]
        self.graph.output.append(helper.make_tensor_value_info(name, _type(like.dtype), shape))

    def apply(self, operator: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        """Arrays among the `inputs` become constants."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        result = f"{operator}/{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(operator, names, [result], **attributes))
        return result

    def cast(self, value: str, dtype: Any) -> str:
        return self.apply("Cast", value, to=_type(dtype))

    def call(self, model: onnx.ModelProto, inputs: Sequence[str]) -> list[str]:
        """The outputs of a whole `model`, which gets the `inputs` in the types that it takes."""
        model = compose.add_prefix(model, f"model/{len(self.graph.node)}/", rename_functions=False)
        for value, taken in zip(inputs, model.graph.input, strict=True):
            self.graph.node.append(helper.make_node("Cast", [value], [taken.name], to=taken.type.tensor_type.elem_type))
        self.graph.node.extend(model.graph.node)
        self.graph.initializer.extend(model.graph.initializer)
        return [each.name for each in model.graph.output]

    def _constant(self, values: np.ndarray) -> str:
        values = values.astype(object) if values.dtype.kind == "U" else values
        self.graph.initializer.append(numpy_helper.from_array(values, f"constant/{len(self.graph.initializer)}"))
        return str(self.graph.initializer[-1].name)


def _type(dtype: Any) -> int:
    return int(
        onnx.TensorProto.STRING if np.dtype(dtype).kind in "OU" else helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    )
