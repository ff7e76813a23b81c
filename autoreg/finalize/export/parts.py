"""A predictor's parts as the plain values of `standalone`, from which both kinds of file are made."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from autoreg.core.errors import InputError
from autoreg.data.tables import encoding
from autoreg.data.tables.columns import level_codes
from autoreg.finalize.export import standalone
from autoreg.finalize.predictor import Predictor

_GAPS = ("", "nan", "NaN", "None", "<NA>", "NA", "N/A", "null")
_MOST_LEVELS_TO_RESPELL = 1000


def model_of(predictor: Predictor) -> standalone.Estimator | standalone.Network:
    fitted: Any = predictor.fitted
    return _network(fitted) if hasattr(fitted, "call_spec") else _estimator(fitted)


def table_of(predictor: Predictor) -> standalone.Table:
    columns, encoder = predictor.columns or {}, predictor.preprocessor
    if (kinds := encoding.column_kinds(encoder)) is None:
        ids = [name for name in columns if str(name) in getattr(encoder, "table_ids_", ())]
        categories = {name: levels for name, levels in columns.items() if isinstance(levels, list)}
        return standalone.Table(list(columns), ids, {}, categories, None)
    known, spellings = encoding.known_levels(encoder), {}
    for name in columns:
        if levels := known.get(str(name)):
            meanings = [*levels, np.nan]
            codes = spelling_codes(levels, has_empty=True)
            spellings[name] = {word: meanings[code] for word, code in codes.items() if word != meanings[code]}
    return standalone.Table(list(columns), [name for name in columns if str(name) not in kinds], spellings, {}, encoder)


def spelling_codes(levels: Sequence[str], *, has_empty: bool) -> dict[str, int]:
    """`level_codes` for the levels, and for the other ways in which they and an empty cell are commonly written."""
    words = [*levels, *_GAPS]
    for level in levels:
        words += [str(int(level)), f"{int(level)}.0"] if level.isdecimal() else []
        words += [level.lower(), level.upper(), level.title()] if len(levels) <= _MOST_LEVELS_TO_RESPELL else []
    cells = pd.Series([word if word or "" in levels else None for word in words], dtype=object)
    codes = level_codes(cells, levels, has_empty).tolist()
    return {word: code for word, code in zip(words, codes, strict=True) if code >= 0}


def _estimator(fitted: Any) -> standalone.Estimator:
    from autoreg.learners.sklearn.fitted import as_outputs, smoothed
    from autoreg.learners.sklearn.structure import reads_text

    target, spread = fitted.target, None
    if target.kind == "classes" and (fitted.smoothing or len(fitted.seen) < target.n_outputs):
        spread = smoothed(as_outputs(np.eye(len(fitted.seen)), target, fitted.seen, None), fitted.smoothing)
    return standalone.Estimator(
        fitted.model, reads_text(fitted.model), target.kind, target.shape, fitted.inverse_temperature, spread
    )


def _network(fitted: Any) -> standalone.Network:
    call, target = fitted.call_spec, fitted.target.predicted
    if fitted.step or call.needs_target != "no" or not call.predicts:
        raise InputError(
            "This model predicts only through your step, or when it is given a target, so it has no plain inputs to "
            "export. Wrap result.model in a module that takes only the inputs, and pass that to torch.onnx.export."
        )
    members = [copy.deepcopy(member).cpu().eval() for member in fitted.members]
    return standalone.Network(
        members=members,
        float_type=call.float_type,
        integers_as_floats=call.integers == "float",
        kind=target.kind,
        shape=target.shape,
        link=call.link,
        classes_first=call.classes_first,
        shift=call.shift,
        scale=call.scale,
    )
