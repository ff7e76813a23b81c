"""The whole of a predictor as one ONNX graph: the encoder, the model, and the decision."""

import json
from typing import Any

import numpy as np
import onnx
import onnxruntime

from autoreg.core.target import Target
from autoreg.data.inputs import as_array, densify
from autoreg.data.tables import encoding
from autoreg.finalize.export.graph import Graph
from autoreg.finalize.export.onnx_table import add_columns, add_encoder, add_matrix
from autoreg.finalize.export.parts import model_of, table_of
from autoreg.finalize.export.standalone import Network
from autoreg.finalize.predictor import Predictor


def to_onnx(predictor: Predictor, sample: Any, outputs: np.ndarray) -> tuple[bytes, np.ndarray, np.ndarray]:
    """The file, and its predictions and outputs for `sample` under onnxruntime. `outputs` are the predictor's own."""
    graph, target = Graph(), predictor.target.predicted
    value, feed = _add_model(graph, predictor, sample)
    if target.classes is None:
        graph.output("prediction", value, outputs)
    else:
        labels = np.array(target.decode(outputs).tolist())
        graph.output("label", _add_labels(graph, value, target, predictor.threshold), labels)
        graph.output("probabilities", value, outputs)
        facts = {"classes": target.classes.tolist(), "threshold": predictor.threshold}
        onnx.helper.set_model_props(graph.model, {name: json.dumps(fact) for name, fact in facts.items()})
    content, options = graph.model.SerializeToString(), onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    # An exporter can fix the number of rows that it saw, so the file is tried on other numbers.
    batches = [session.run(None, {name: x[rows] for name, x in feed.items()}) for rows in (slice(1), slice(1, None))]
    return content, np.concatenate([each[0] for each in batches]), np.concatenate([each[-1] for each in batches])


def _add_model(graph: Graph, predictor: Predictor, sample: Any) -> tuple[str, dict[str, np.ndarray]]:
    """The outputs (see `Target`), and `sample` as the graph's inputs."""
    model, matrix = model_of(predictor), None
    columns, feed = add_columns(graph, predictor, sample) if predictor.columns else ({}, {})
    if predictor.encodes:
        matrix = add_encoder(graph, predictor.preprocessor, columns)
        sample = encoding.encode(predictor.preprocessor, sample)
    if isinstance(model, Network):
        from autoreg.finalize.export.onnx_network import add_network

        fitted: Any = predictor.fitted
        outputs, own = add_network(graph, model, fitted.call_spec, sample, matrix)
        return outputs, feed | own

    from autoreg.finalize.export.onnx_estimator import add_estimator

    if not columns:
        feed = {"input": densify(as_array(sample)).astype(np.float32)}
        matrix = graph.input("input", np.float32, feed["input"].shape[1:])
    elif matrix is None and any(hasattr(part, "transformers") for part in model.model.get_params().values()):
        like = {name: feed.get(name, np.zeros((1, 1))) for name in columns}  # a ColumnTransformer picks them by name
        return add_estimator(graph, model, list(columns.values()), like), feed
    elif matrix is None:
        matrix, sample = add_matrix(graph, columns, table_of(predictor).categories), np.zeros((1, len(columns)))
    return add_estimator(graph, model, [matrix], {"input": np.zeros((1, sample.shape[1]))}), feed


def _add_labels(graph: Graph, outputs: str, target: Target, threshold: float | None) -> str:
    """What `Target.decode` gives."""
    if target.kind == "multilabel":
        return graph.apply(
            "GreaterOrEqual", outputs, np.array(np.nextafter(0.5, 1) if threshold is None else threshold)
        )
    if threshold is not None:
        # The positive class gets 2 or -1 in place of its probability, so that it wins or loses outright.
        settled = graph.apply(
            "Where", graph.apply("GreaterOrEqual", outputs, np.array(threshold)), np.array(2.0), np.array(-1.0)
        )
        outputs = graph.apply("Where", np.arange(target.n_outputs) == target.positive, settled, outputs)
    codes = graph.apply("ArgMax", outputs, axis=-1, keepdims=0)
    assert target.classes is not None
    return graph.apply("Gather", np.array(target.classes.tolist()), codes) if target.kind == "classes" else codes
