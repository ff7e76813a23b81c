"""An estimator as part of an ONNX graph, by skl2onnx."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import skl2onnx
from skl2onnx.common import shape_calculator
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn.base import is_classifier
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder

from autoreg.finalize.export.graph import OPSETS, Graph
from autoreg.finalize.export.standalone import Estimator
from autoreg.learners.sklearn.structure import innermost, kind_of


def add_estimator(graph: Graph, estimator: Estimator, inputs: Sequence[str], like: dict[str, np.ndarray]) -> str:
    """Its outputs (see `Target`). `like` has an array for each of the `inputs`, under the name that the model knows."""
    types = [
        (name, (StringTensorType if values.dtype == object else FloatTensorType)([None, values.shape[1]]))
        for name, values in like.items()
    ]
    model = estimator.model
    is_blend = kind_of(model, ("VotingClassifier", "VotingRegressor")) and model.weights is None
    members = model.estimators_ if is_blend and estimator.inverse_temperature is None else [model]
    said = [graph.cast(graph.call(_converted(member, types), inputs)[-1], np.float64) for member in members]
    outputs = graph.apply("Div", graph.apply("Sum", *said), np.array(float(len(said))))
    if estimator.kind == "regression":
        return graph.apply("Reshape", outputs, np.array([-1, *estimator.shape]))
    if estimator.inverse_temperature is not None:
        if estimator.kind == "classes" and len(model.classes_) == 2:
            sign = -1.0 if kind_of(innermost(model)[1], ("BaseSVC",)) else 1.0  # libsvm's margin is for the first class
            outputs = graph.apply("Mul", outputs, np.array([0.0, sign]))
        logits = graph.apply("Mul", outputs, np.array(estimator.inverse_temperature))
        outputs = graph.apply("Sigmoid" if estimator.kind == "multilabel" else "Softmax", logits)
    return outputs if estimator.spread is None else graph.apply("MatMul", outputs, estimator.spread)


def _converted(model: Any, types: list[tuple[str, Any]]) -> Any:
    model = copy.deepcopy(model)
    core = innermost(model)[1]
    _register_booster(core)
    _spell_gaps_as_empty(model)
    # Without this, all classifiers but one give their scores as a list of dicts.
    options = {"zipmap": False} if is_classifier(model) and not kind_of(core, ("LinearSVC",)) else None
    converted = skl2onnx.convert_sklearn(model, initial_types=types, options=options, target_opset=OPSETS)
    if kind_of(core, ("BaseForest", "BaseDecisionTree")):
        _route_gaps(converted, getattr(core, "estimators_", [core]))
    return converted


def _spell_gaps_as_empty(step: Any) -> None:
    """A tensor of strings has no NaN, so the steps that read text must take "" for it."""
    if isinstance(step, Pipeline | ColumnTransformer):
        for _, part, *_ in step.steps if isinstance(step, Pipeline) else step.transformers_:
            _spell_gaps_as_empty(part)
    elif isinstance(step, SimpleImputer) and step.statistics_.dtype == object and pd.isna(step.missing_values):
        step.missing_values = ""
    elif isinstance(step, OneHotEncoder | OrdinalEncoder):
        for levels in step.categories_:
            if levels.dtype == object:
                levels[pd.isna(levels)] = ""


def _route_gaps(converted: Any, trees: Sequence[Any]) -> None:
    """skl2onnx sends every NaN to the right, where scikit-learn's trees learn a side at each split."""
    for node in converted.graph.node:
        if node.op_type.startswith("TreeEnsemble"):
            lists = {each.name: each.ints for each in node.attribute}
            sides = [tree.tree_.missing_go_to_left for tree in trees]
            places = zip(lists["nodes_treeids"], lists["nodes_nodeids"], strict=True)
            lists["nodes_missing_value_tracks_true"][:] = [int(sides[tree][split]) for tree, split in places]


def _register_booster(model: Any) -> None:
    """XGBoost and LightGBM have their converters in onnxmltools."""
    if kind_of(model, ("XGBModel",)):
        from onnxmltools.convert.xgboost.operator_converters.XGBoost import convert_xgboost as convert

        booster = model.get_booster()
        booster.feature_names = booster.feature_types = None  # the converter reads only numbered columns of floats
    elif kind_of(model, ("LGBMModel",)):
        from onnxmltools.convert.lightgbm.operator_converters.LightGbm import convert_lightgbm as convert
    else:
        return
    shapes, options = shape_calculator.calculate_linear_regressor_output_shapes, None
    if is_classifier(model):
        shapes = shape_calculator.calculate_linear_classifier_output_shapes
        options = {"nocl": [True, False], "zipmap": [True, False, "columns"]}
    skl2onnx.update_registered_converter(type(model), type(model).__name__, shapes, convert, options=options)
