"""Make the content of an exported file, and check that it predicts what the result does."""

import pickle
import warnings
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd

from autoreg.core.errors import InputError
from autoreg.core.randomness import private_randomness
from autoreg.data.inputs import Selection, as_inputs, count, take, thinned
from autoreg.data.problem import Problem
from autoreg.finalize.export import standalone
from autoreg.finalize.export.parts import model_of, table_of
from autoreg.finalize.predictor import Predictor
from autoreg.finalize.tuned import Tuned

_ROWS = 200
_TOLERANCE = 1e-3
"""Of a probability, or of the spread of the predictions."""
_AGREEING = 0.99
"""The share of the rows. ONNX computes in single precision, which can take a row down another branch of a tree."""


def exported(result: Tuned, path: Path, example: Any = None) -> bytes:
    """What to write to `path`, whose suffix names the format."""
    if (suffix := path.suffix.lower()) not in (".onnx", ".joblib"):
        raise InputError(f"{path} must end in .onnx or .joblib. To keep the whole result, use save.")
    predictor = result.predictor
    model_of(predictor)  # which refuses a model that no example could help
    remedy = "Export to a .joblib file." if suffix == ".onnx" else "Use result.save, and autoreg.load to predict."
    with warnings.catch_warnings(action="ignore"), private_randomness(0):
        sample, outputs = _sample(result, example)
        try:
            content, said, got = (_onnx if suffix == ".onnx" else _joblib)(predictor, sample, outputs)
        except InputError:
            raise
        except ImportError as error:
            raise InputError(f'This export needs {error.name}. Run: pip install "autoreg[onnx]"') from error
        except Exception as error:  # each converter has errors of its own
            cause = str(error).strip().partition("\n")[0][:300].rstrip(".")
            raise InputError(f"The model cannot be exported to {suffix}: {cause}. {remedy}") from error
    if not _agrees(predictor, outputs, said, got):
        raise InputError(f"As {suffix}, the model would not predict what the result does. {remedy}")
    return content


def _onnx(predictor: Predictor, sample: Any, outputs: np.ndarray) -> tuple[bytes, np.ndarray, np.ndarray]:
    from autoreg.finalize.export.onnx_file import to_onnx

    return to_onnx(predictor, sample, outputs)


def _joblib(predictor: Predictor, sample: Any, outputs: np.ndarray) -> tuple[bytes, np.ndarray, np.ndarray]:
    target, inner = predictor.target.predicted, model_of(predictor)
    if isinstance(inner, standalone.Network) and np.ndim(sample) != 2:
        raise InputError("A .joblib file is for a model of a table. Export this network to a .onnx file.")
    model = standalone.Model(
        prepare=table_of(predictor) if predictor.columns else standalone.unchanged,
        outputs=inner,
        classes_=target.classes,
        is_multilabel=target.kind == "multilabel",
        positive=target.positive,
        threshold=predictor.threshold,
    )
    cloudpickle.register_pickle_by_value(standalone)
    content = cloudpickle.dumps(model, pickle.DEFAULT_PROTOCOL)
    return content, model.predict(sample), model.outputs(model.prepare(sample))


def _agrees(predictor: Predictor, outputs: np.ndarray, said: np.ndarray, got: np.ndarray) -> bool:
    if got.shape != outputs.shape:
        return False
    if not predictor.target.predicted.is_classification:
        return bool(np.isclose(got, outputs, 1e-5, _TOLERANCE * outputs.std()).mean() >= _AGREEING)
    is_close = np.isclose(got, outputs, 0, _TOLERANCE).mean() >= _AGREEING
    return bool(is_close and (said == predictor.target.decode(got, predictor.threshold)).all())


def _sample(result: Tuned, example: Any) -> tuple[Any, np.ndarray]:
    """Some raw rows, and the result's outputs for them."""
    predictor = result.predictor
    if example is not None:
        example = predictor.as_table(example, predictor.columns) if predictor.columns else as_inputs(example)
        sample = take(example, np.resize(thinned(np.arange(count(example)), _ROWS), max(3, min(_ROWS, count(example)))))
        return sample, predictor.outputs(sample)
    if result.context:
        sample = _own_rows(result.context.problem, predictor.fitted)
        return sample, predictor.outputs(sample)
    try:
        sample = _rows_in_range(predictor)
        return sample, predictor.outputs(sample)
    except InputError as error:
        raise InputError(
            "A loaded result holds no rows to check the file on. Pass example=, a few rows as predict takes them."
        ) from error


def _own_rows(problem: Problem, fitted: Any) -> Any:
    rows = thinned(problem.split.train, _ROWS if problem.is_matrix or problem.columns else 8)
    if problem.table is not None:  # converters differ most over empty cells, which may be rare
        gaps = (np.flatnonzero(values.isna())[:10] for _, values in problem.table.items())
        rows = np.unique(np.concatenate([rows, *gaps]))
    sample = take(problem.inputs if problem.table is None else problem.table, rows)
    if not isinstance(sample, Selection):
        return sample
    from autoreg.data.streams import split_batch

    return as_inputs(split_batch(next(iter(sample.stream.read(rows, len(rows), None)))[0])[0])


def _rows_in_range(predictor: Predictor) -> Any:
    """Random rows within what the columns held in training."""
    if (ranges := predictor.ranges) is None:
        raise InputError("The inputs have no columns.")
    rng = np.random.default_rng(0)
    low, high = np.nan_to_num([ranges["low"], ranges["high"]], posinf=0, neginf=0)
    numbers = rng.uniform(low, high, (_ROWS, len(low)))
    if predictor.columns is None:
        return numbers.astype(np.float32)
    table = pd.DataFrame(numbers, columns=ranges["names"]).reindex(columns=list(predictor.columns))
    for name, least, most in zip(ranges["names"] or [], low, high, strict=True):
        if "float" not in str(predictor.columns[name]).lower():  # a model may take whole numbers for categories
            table[name] = rng.choice([least, most], _ROWS)
    for name, levels in ranges["levels"].items():
        table[name] = rng.choice(levels["values"], _ROWS)
    return table
