"""What a flag or a job file's key can set. Both use this one table, and become the arguments of one call."""

import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import autoreg
from autoreg.cli.imports import find_model, find_object
from autoreg.core.errors import InputError, did_you_mean

_EARLY_WORKERS = 3
GATES = ("error", "warning", "goal", "no-improvement")


@dataclass(frozen=True)
class Setting:
    group: Literal["data", "model", "training", "search"]
    kind: type
    """A `list` holds text, and a `dict` is a table of TOML values."""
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
    "metric": Setting("model", str, "NAME", "a scorer's name, file.py:name of your own, or a name that a command logs"),
    "direction": Setting("model", str, "WAY", "minimize or maximize, if a logged metric's name does not show which"),
    "goal": Setting("model", float, "SCORE", "the score that you want"),
    "min_precision": Setting("model", float, "SHARE", "the least share of the flagged rows that must be positive"),
    "min_recall": Setting("model", float, "SHARE", "the least share of the positive rows that must be flagged"),
    "costs": Setting("model", dict, "fp=COST,fn=COST", "what a false positive and a false negative each cost"),
    "space": Setting("model", dict, "NAME=VALUE", "0.1, off, [1,2,4] or {low=1e-4,high=1e-2,log=true}; repeatable"),
    "weights": Setting("model", str, "HOW", "keep or reset the supplied weights (default: auto)"),
    "timeout": Setting("model", float, "SECONDS", "for the whole call, imports aside"),
    "n_jobs": Setting("model", int, "N", "cores to use (default: all), or runs of a command at once (default: 1)"),
    "device": Setting("model", str, "DEVICE", "such as cpu or cuda (default: the best)"),
    "seed": Setting("model", int, "N", "default: 0"),
    "training": Setting("training", str, "NAME", "pkg.mod:name of an autoreg.Training, which the flags below change"),
    "lr": Setting("training", float, "RATE", "default: 0.001"),
    "weight_decay": Setting("training", float, "DECAY", "default: 0.01"),
    "batch_size": Setting("training", int, "N", "default: 64"),
    "max_epochs": Setting("training", int, "N", "default: 100"),
    "patience": Setting("training", int, "N", "default: 10"),
    "n_trials": Setting("search", int, "N", "trials in the whole study"),
    "trainings": Setting("search", float, "K", "a budget of so many times your own training, the baseline included"),
    "sampler": Setting("search", str, "NAME", "random or grid"),
    "max_parameters": Setting("search", int, "N", "try no larger model"),
    "prefer": Setting("search", str, "WHAT", "smallest or fastest, of the models that are nearly as good as the best"),
    "within": Setting("search", float, "SHARE", "of the best model's loss, which --prefer may give up (default: 0.01)"),
    "ensemble": Setting("search", int, "K", "blend up to so many models"),
    "refit": Setting("search", bool, "", "whether the model also learns from the held-out rows (default: it does)"),
    "storage": Setting("search", str, "STORAGE", "a folder or database URL; the same call then continues its study"),
    "study_name": Setting("search", str, "NAME", "tells studies in one storage apart"),
}
_OF_COMMANDS = {"metric", "direction", "goal", "space", "timeout", "n_jobs", "device", "seed", "n_trials", "trainings"}
_OF_COMMANDS |= {"sampler", "max_parameters", "prefer", "within", "storage", "study_name"}


@dataclass(frozen=True)
class Call:
    """The arguments of `tune`, `diagnose` or `data_needs`, from `SETTINGS` by name and from `data`."""

    model: Any
    data: Any
    options: dict[str, Any]

    @classmethod
    def of_command(cls, command: list[str], given: Mapping[str, Any]) -> "Call":
        return cls(command, None, _options(given))

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Call":
        options = _options(given)
        if ":" in options.get("metric", ""):
            options["metric"] = find_object(options["metric"])
        if training := _of_groups(given, "training"):
            options["training"] = _training(training)
        if options.get("model", "mlp") == "mlp" and options.get("device", "cpu") == "cpu":
            _start_workers(options.get("n_jobs", -1))
        return cls(find_model(options.pop("model", "mlp")), data_of(given), options)


def data_of(given: Mapping[str, Any]) -> Any:
    columns = _of_groups(given, "data")
    if len(columns["target"]) == 1:
        columns["target"] = columns["target"][0]
    if columns.get("time") == "false":
        columns["time"] = False
    if columns.get("gap", "").isdecimal():
        columns["gap"] = int(columns["gap"])
    return autoreg.Data(given["data"], **columns)


def _options(given: Mapping[str, Any]) -> dict[str, Any]:
    options = _of_groups(given, "model", "search")
    if "space" in options:
        options["space"] = {name: _range(name, value) for name, value in options["space"].items()}
    return options


def _of_groups(given: Mapping[str, Any], *groups: str) -> dict[str, Any]:
    """None means the default."""
    return {
        name: given[name] for name, each in SETTINGS.items() if each.group in groups and given.get(name) is not None
    }


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def with_flags(error: str) -> str:
    """An error's advice in the command line's terms. After an empty line comes the user's own traceback."""
    advice, gap, rest = error.partition("\n\n")
    name = f"(?P<name>{'|'.join(SETTINGS)})"
    in_call = rf"(?:autoreg\.)?(?:Data|Training)\((?:\.\.\., |train, |data, )?{name}=(?P<value>[^,()]+)\)"
    alone = rf"""(?<= ){name}=(?P<value>"\w+"|False|\.\.\.|)(?=[ .,]|$)"""

    def as_flag(found: re.Match[str]) -> str:
        flag, value = flag_of(found["name"]), found["value"].strip('"')
        if value == "False":
            return f"--no-{flag[2:]}" if SETTINGS[found["name"]].kind is bool else f"{flag} false"
        return f"{flag} {SETTINGS[found['name']].metavar if value == '...' else value}".strip()

    return re.sub(alone, as_flag, re.sub(in_call, as_flag, advice)) + gap + rest


def check_command_settings(given: Mapping[str, Any], *, has_table: bool, spell: Callable[[str], str]) -> None:
    """A job's settings for the data may describe a table that is only checked."""
    for name in _of_groups(given, "model", "training", "search", *["data"] * (not has_table)):
        if name not in _OF_COMMANDS:
            raise InputError(
                f"{spell(name)} does not apply to a command, which has its own data, model and training. Leave it out."
            )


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


def parse_pair(setting: str, text: str) -> tuple[str, Any]:
    """NAME=VALUE, where the value is as in a job file, though text needs no quotes."""
    name, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"--{setting} takes {SETTINGS[setting].metavar}, got {text!r}.")
    try:
        return name.strip(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError as error:
        if value.lstrip().startswith(("[", "{")):
            raise InputError(f"--{setting} {text} is not a TOML value ({error}). Quote any text within it.") from error
        return name.strip(), value


def _range(name: str, value: Any) -> Any:
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    try:
        if isinstance(value, dict):
            whole = all(type(value.get(end)) is int for end in ("low", "high"))
            return (IntDistribution if whole else FloatDistribution)(**value)
        return CategoricalDistribution(value) if isinstance(value, list) else autoreg.OFF if value == "off" else value
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The space of {name} cannot be {value} ({error}). Give a value, a list, or low, high and log."
        ) from error


def find_training(name: str) -> Any:
    if not isinstance(training := find_object(name), autoreg.Training):
        raise InputError(f"{name} is a {type(training).__name__}. training must name an autoreg.Training(...).")
    return training


def _training(given: dict[str, Any]) -> Any:
    return replace(find_training(given.pop("training")) if "training" in given else autoreg.Training(), **given)
