"""What a flag or a job file's key can set. Both use this one table, and become the arguments of one call."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from autoreg.cli.imports import find_model, find_object
from autoreg.core.errors import InputError, did_you_mean

_EARLY_WORKERS = 3
GATES = ("error", "warning", "goal", "no-improvement")


@dataclass(frozen=True)
class Setting:
    group: Literal["data", "model", "training", "search"]
    kind: type
    """A `list` holds text, and a `dict` is a space."""
    metavar: str
    help: str


SETTINGS = {
    "target": Setting("data", list, "COLUMN", "the column to predict; repeat it for several"),
    "task": Setting("data", str, "TASK", "classification or regression (default: inferred)"),
    "val": Setting("data", str, "FILE", "rows that choose the settings"),
    "test": Setting("data", str, "FILE", "rows that give the score, and are never trained on"),
    "id": Setting("data", str, "COLUMN", "names each row; predict carries it along"),
    "groups": Setting("data", str, "COLUMN", "rows of one group stay on one side of every split"),
    "time": Setting(
        "data", str, "COLUMN", "split in this order, and score the latest rows; false if dates set no order"
    ),
    "gap": Setting("data", str, "GAP", "left out before held-out rows: time steps, or a duration such as 7D"),
    "weight": Setting("data", str, "COLUMN", "how much each row counts"),
    "positive": Setting("data", str, "CLASS", "the class of interest, for metrics such as f1"),
    "model": Setting("model", str, "MODEL", "pkg.mod:name or file.py:name of a model or its builder (default: mlp)"),
    "metric": Setting("model", str, "NAME", "a scikit-learn scorer's name (default: log loss or RMSE)"),
    "goal": Setting("model", float, "SCORE", "the score that you want"),
    "space": Setting("model", dict, "NAME=VALUE", "0.1, off, [1,2,4] or {low=1e-4,high=1e-2,log=true}; repeatable"),
    "weights": Setting("model", str, "HOW", "keep or reset the supplied weights (default: auto)"),
    "timeout": Setting("model", float, "SECONDS", "for the whole call, imports aside"),
    "n_jobs": Setting("model", int, "N", "cores to use (default: all)"),
    "device": Setting("model", str, "DEVICE", "such as cpu or cuda (default: the best)"),
    "seed": Setting("model", int, "N", "default: 0"),
    "training": Setting("training", str, "NAME", "pkg.mod:name of an autoreg.Training, which the flags below change"),
    "lr": Setting("training", float, "RATE", "default: 0.001"),
    "weight_decay": Setting("training", float, "DECAY", "default: 0.01"),
    "batch_size": Setting("training", int, "N", "default: 64"),
    "max_epochs": Setting("training", int, "N", "default: 100"),
    "patience": Setting("training", int, "N", "default: 10"),
    "n_trials": Setting("search", int, "N", "trials in the whole study"),
    "sampler": Setting("search", str, "NAME", "random or grid"),
    "max_parameters": Setting("search", int, "N", "try no larger model"),
    "ensemble": Setting("search", int, "K", "blend up to so many models"),
    "refit": Setting("search", bool, "", "whether the model also learns from the held-out rows (default: it does)"),
    "storage": Setting("search", str, "STORAGE", "a folder or database URL; the same call then continues its study"),
    "study_name": Setting("search", str, "NAME", "tells studies in one storage apart"),
}


@dataclass(frozen=True)
class Call:
    """The arguments of `tune`, `diagnose` or `data_needs`."""

    model: Any
    data: Any
    options: dict[str, Any]

    @classmethod
    def of(cls, table: str, given: Mapping[str, Any]) -> "Call":
        """From `SETTINGS` by name. None means the default, and other names are ignored."""
        from autoreg.core.data_spec import Data

        def of_groups(*groups: str) -> dict[str, Any]:
            names = (name for name, setting in SETTINGS.items() if setting.group in groups)
            return {name: given[name] for name in names if given.get(name) is not None}

        columns, options = of_groups("data"), of_groups("model", "search")
        if len(columns["target"]) == 1:
            columns["target"] = columns["target"][0]
        if columns.get("time") == "false":
            columns["time"] = False
        if columns.get("gap", "").isdecimal():
            columns["gap"] = int(columns["gap"])
        if "space" in options:
            options["space"] = {name: _range(name, value) for name, value in options["space"].items()}
        if training := of_groups("training"):
            options["training"] = _training(training)
        if options.get("model", "mlp") == "mlp" and options.get("device", "cpu") == "cpu":
            _start_workers(options.get("n_jobs", -1))
        return cls(find_model(options.pop("model", "mlp")), Data(table, **columns), options)


def _start_workers(n_jobs: int) -> None:
    """The other cores are idle while torch is imported. Only a few start, since a GPU may turn out to need none."""
    from joblib import cpu_count

    from autoreg.training.executors.local import start_early

    start_early("autoreg.learners.torch.learner", min(_EARLY_WORKERS, (cpu_count() if n_jobs == -1 else n_jobs) - 1))


def check_gates(given: Sequence[str], known: Sequence[str], *, has_goal: bool) -> None:
    for gate in given:
        if gate not in known:
            raise InputError(f"There is no gate {gate!r} to fail on here. {did_you_mean(gate, known)}")
    if "goal" in given and not has_goal:
        raise InputError("The gate 'goal' needs a goal. Give one, or leave the gate out.")


def parse_space(text: str) -> tuple[str, Any]:
    """NAME=VALUE, where the value is as in a job file, though text needs no quotes."""
    name, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"--space takes NAME=VALUE, such as weight_decay=0.1, got {text!r}.")
    try:
        return name.strip(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError as error:
        if value.lstrip().startswith(("[", "{")):
            raise InputError(f"--space {text} is not a TOML value ({error}). Quote any text within it.") from error
        return name.strip(), value


def _range(name: str, value: Any) -> Any:
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    from autoreg.core.options import OFF

    try:
        if isinstance(value, dict):
            whole = all(type(value.get(end)) is int for end in ("low", "high"))
            return (IntDistribution if whole else FloatDistribution)(**value)
        return CategoricalDistribution(value) if isinstance(value, list) else OFF if value == "off" else value
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The space of {name} cannot be {value} ({error}). Give a value, a list, or low, high and log."
        ) from error


def find_training(name: str) -> Any:
    from autoreg.core.options import Training

    if not isinstance(training := find_object(name), Training):
        raise InputError(f"{name} is a {type(training).__name__}. training must name an autoreg.Training(...).")
    return training


def _training(given: dict[str, Any]) -> Any:
    from autoreg.core.options import Training

    return replace(find_training(given.pop("training")) if "training" in given else Training(), **given)
