"""A network as part of an ONNX graph, by torch's exporter."""

from typing import Any

import numpy as np
import torch
from onnxscript import opset18
from torch import nn
from torch.utils import _pytree as pytree

from autoreg.data.inputs import as_array, as_inputs, densify, each, is_frame
from autoreg.finalize.export.graph import OPSETS, Graph
from autoreg.finalize.export.standalone import Network
from autoreg.learners.torch.inspect.call_spec import CallSpec


class _Outputs(nn.Module):
    """From the tensors among the inputs, in a flat list, to the outputs (see `Target`)."""

    def __init__(self, network: Network, call_spec: CallSpec, structure: Any) -> None:
        super().__init__()
        self.members = nn.ModuleList(network.members)
        self.network, self.call_spec, self.structure = network, call_spec, structure

    def forward(self, *tensors: torch.Tensor) -> Any:
        returned = [
            self.call_spec.call(member, pytree.tree_unflatten([each.clone() for each in tensors], self.structure))
            for member in self.members
        ]
        return self.network.blend(returned, tensors[0].shape[0])


def _batch_norm(
    input: Any,
    weight: Any = None,
    bias: Any = None,
    running_mean: Any = None,
    running_var: Any = None,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    """As a product and a sum, since torch 2.6 cannot write ONNX's own operator.

    The arguments must have torch's names. Its other two outputs serve only for training.
    """
    op: Any = opset18  # whose annotations allow no Python numbers
    scale = op.Reciprocal(op.Sqrt(op.Add(running_var, eps)))
    scale = scale if weight is None else op.Mul(scale, weight)
    shift = op.Neg(op.Mul(running_mean, scale))
    shift = shift if bias is None else op.Add(shift, bias)
    by_channel = [-1] + [1] * (len(input.shape) - 2)
    return (op.Add(op.Mul(input, op.Reshape(scale, by_channel)), op.Reshape(shift, by_channel)),)


def as_tensors(call_spec: CallSpec, inputs: Any) -> Any:
    inputs = as_array(inputs) if is_frame(inputs) else as_inputs(inputs)
    return call_spec.tensors(each(densify, inputs), torch.device("cpu"))


def add_network(
    graph: Graph, network: Network, call_spec: CallSpec, sample: Any, given: str | None
) -> tuple[str, dict[str, np.ndarray]]:
    """The network's outputs for the value `given`, or else for new inputs, which are then returned for `sample`."""
    inputs = as_tensors(call_spec, sample)
    tensors, structure = pytree.tree_flatten(inputs)
    # Beside the rows, any axis that the model leaves free stays so, such as a sequence's length.
    axes = tuple(
        {0: torch.export.Dim.DYNAMIC} | dict.fromkeys(range(1, each.ndim), torch.export.Dim.AUTO) for each in tensors
    )
    program = torch.onnx.export(
        _Outputs(network, call_spec, structure).eval(),
        tuple(tensors),
        dynamic_shapes=(axes,),
        opset_version=OPSETS[""],
        dynamo=True,
        custom_translation_table={torch.ops.aten._native_batch_norm_legit_no_training.default: _batch_norm},
        verbose=False,
    )
    assert program is not None
    model, feed = program.model_proto, {}
    if given is None:
        numbered = [f"input_{number}" for number in range(len(tensors))] if len(tensors) > 1 else ["input"]
        names = list(inputs) if isinstance(inputs, dict) else numbered
        for name, tensor, taken in zip(names, tensors, model.graph.input, strict=True):
            feed[name] = tensor.numpy()
            row_shape = [axis.dim_value or None for axis in taken.type.tensor_type.shape.dim[1:]]
            graph.input(name, feed[name].dtype, row_shape)
    return graph.call(model, [given] if given else list(feed))[0], feed
