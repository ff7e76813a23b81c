"""Read the two curves of losses from a log: a CSV file, or TensorBoard's events."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from autoreg.core.errors import InputError, did_you_mean
from autoreg.core.finding import listed

_TRAIN, _VALIDATION = ("train", "training"), ("val", "valid", "validation", "eval", "dev", "test")


def read_losses(log: str | os.PathLike[str], names: Sequence[str] | None) -> list[np.ndarray]:
    """The training and the validation loss, by their `names` or else by what they are usually called."""
    path = Path(log).expanduser()
    if not path.exists():
        raise InputError(f"There is no log at {path}. Pass a CSV file, a TensorBoard folder, or two lists of losses.")
    path = path / "metrics.csv" if (path / "metrics.csv").is_file() else path
    series = _read_events(path) if path.is_dir() or "tfevents" in path.name else _read_csv(path)
    if not series:
        raise InputError(f"{path} holds no logged numbers. Pass one run's CSV file, or its TensorBoard folder.")
    names = names or [_loss_name(series, "training", _TRAIN), _loss_name(series, "validation", _VALIDATION)]
    if len(names) != 2 or isinstance(names, str):
        raise InputError(f"names got {names!r}. Pass two: that of the training loss, and that of the validation loss.")
    if missing := [name for name in names if name not in series]:
        raise InputError(f"{path} has no {missing[0]!r}. {did_you_mean(missing[0], series)}")
    return [series[name] for name in names]


def _read_csv(path: Path) -> dict[str, np.ndarray]:
    try:
        table = pd.read_csv(path, sep=None, engine="python", dtype=str, keep_default_na=False, encoding="utf-8-sig")
    except Exception as error:  # pandas and the csv module have several kinds
        raise InputError(f"{path} cannot be read as CSV ({error}). Pass a CSV file or a TensorBoard log.") from error
    series = {}
    for name, cells in table.items():
        # Lightning leaves a cell empty where it did not log, and pandas where the loss was NaN from then on.
        logged, values = ~cells.isin(["", "NA"]), pd.to_numeric(cells, errors="coerce")
        if logged.any():
            series[str(name).strip()] = (values if logged.is_monotonic_decreasing else values[logged]).to_numpy(float)
    return series


def _read_events(path: Path) -> dict[str, np.ndarray]:
    """A series in a subfolder, as Keras and `add_scalars` write them, has that folder in its name."""
    try:
        from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError:
        raise InputError("Reading a TensorBoard log needs TensorBoard: pip install tensorboard.") from None
    runs = EventMultiplexer(tensor_size_guidance={"scalars": 0})  # 0 keeps every point
    (runs.AddRunsFromDirectory(str(path)) if path.is_dir() else runs.AddRun(str(path), ".")).Reload()
    return {
        f"{run}/{tag}".removeprefix("./"): np.array(
            [make_ndarray(each.tensor_proto) for each in runs.Tensors(run, tag)]
        )
        for run, tags in runs.PluginRunToTagToContent("scalars").items()
        for tag in tags
    }


def _loss_name(series: Mapping[str, np.ndarray], kind: str, marks: Sequence[str]) -> str:
    """The plainest name. A loss by epoch beats one by step, and a test loss is the last resort."""
    extra_words = {}
    for name in series:
        words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
        is_validation = any(word in _VALIDATION for word in words)
        if "loss" in words and is_validation == (kind == "validation"):
            unmarked = not any(word in marks for word in words)
            extra_words[name] = "test" in words, len(words) - words.count("epoch") + 2 * unmarked, "epoch" not in words
    best = [name for name, extra in extra_words.items() if extra == min(extra_words.values())]
    if len(best) != 1:
        raise InputError(
            f"The log has {'several names' if best else 'no name'} for the {kind} loss: it has "
            f"{listed(best or list(series), 12)}. "
            'Pass one run, or say which to read with names=("the training loss", "the validation loss").'
        )
    return best[0]
