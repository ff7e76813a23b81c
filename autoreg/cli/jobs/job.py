"""A job file, checked, and the files that its result depends on."""

import hashlib
import shlex
import site
import sys
import sysconfig
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autoreg.cli.settings import GATES, SETTINGS, check_command_settings, check_gates
from autoreg.core.errors import InputError, did_you_mean

_KINDS = {"data": str, "out": str, "fail_on": list, "watch": list, "keep_runs": int, "command": list}
_KINDS |= {name: s.kind for name, s in SETTINGS.items()}
COMMAND = "<command>"
"""In a fingerprint, the name of the digest of the command and its code."""
_IMPORTED = ("model", "training", "metric")
_EXPECTED = {
    str: "text in quotes",
    list: "text in quotes, or a list of such",
    dict: "a table",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
}


@dataclass(frozen=True)
class Job:
    file: Path
    settings: dict[str, Any]
    digest: str
    """Of the text that gave these settings."""

    @classmethod
    def read(cls, path: str) -> "Job":
        file = Path(path).expanduser().absolute()
        try:
            content = file.read_bytes()
            given = tomllib.loads(content.decode("utf-8-sig"))
        except OSError as error:
            raise InputError(f"Cannot read the job file {file}: {error.strerror}. Check the path.") from error
        except ValueError as error:
            raise InputError(f"{file} is not valid TOML: {error}. Text needs quotes around it.") from error
        settings = {name: _checked(file, name, value) for name, value in given.items()}
        required = {"data": "train.csv"} | ({"command": "python train.py"} if "command" in given else {"target": "y"})
        for name, example in required.items():
            if not settings.get(name):
                raise InputError(f'{file} has no {name}. Add a line such as {name} = "{example}", above any table.')
        if "command" in settings:
            check_command_settings(settings, has_table="target" in settings, spell=str)
        if settings.get("keep_runs", 1) < 1:
            raise InputError(f"In {file}, keep_runs must be at least 1, got {settings['keep_runs']}.")
        check_gates(settings.get("fail_on", ()), GATES, has_goal="goal" in settings)
        return cls(file, settings, hashlib.sha256(content).hexdigest())

    @property
    def folder(self) -> Path:
        return self.file.parent

    @property
    def out(self) -> Path:
        return self.folder / Path(self.settings.get("out", f"{self.file.stem}-results")).expanduser()

    def fingerprint(self, code: Iterable[str]) -> dict[str, str]:
        """A digest of this file, of its data, of what it watches and of these files of `code`, by path."""
        for name in [*self.settings.get("watch", ()), *[self.settings["data"]] * ("command" in self.settings)]:
            if not self._path(name).exists():
                raise InputError(f"{self.file} names {name}, which does not exist. Paths start from {self.folder}.")
        found = {self.file.name: self.digest} | self.digests([*self._inputs(), *code])
        if "command" in self.settings:
            from autoreg.learners.own.digest import digest_of_command

            found[COMMAND] = digest_of_command(self.settings["command"], self.folder)
        return found

    def digest_of_data(self, fingerprint: dict[str, str]) -> str:
        return hashlib.sha256("".join(fingerprint[name] for name in self._inputs()).encode()).hexdigest()[:16]

    def digests(self, names: Iterable[str]) -> dict[str, str]:
        return {name: _digest(self._path(name)) for name in names}

    def imported_code(self) -> list[str]:
        """The files of the model's module, and of all else imported from the job's folder or the model's package."""
        named = [self.settings[key].rpartition(":")[0] for key in _IMPORTED if ":" in self.settings.get(key, "")]
        files = [Path(each).expanduser() for each in named if each.endswith(".py")]
        homes = [self.folder.resolve(), *((self.folder / each).resolve().parent for each in files)]
        libraries = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
        installed = [Path(each).resolve() for each in libraries]
        packages, found = {each.partition(".")[0] for each in named}, set()
        for name, module in list(sys.modules.items()):
            file, package = getattr(module, "__dict__", {}).get("__file__"), name.partition(".")[0]
            if not isinstance(file, str) or package in ("autoreg", "__main__", "__mp_main__"):
                continue
            if name in named or not file.startswith(tuple(map(str, installed))):
                path = Path(file).resolve()
                is_near = any(map(path.is_relative_to, homes)) and not any(map(path.is_relative_to, installed))
                if path.is_file() and (is_near or package in packages):
                    found.add(str(path.relative_to(homes[0]) if path.is_relative_to(homes[0]) else path))
        return sorted(found)

    def _inputs(self) -> list[str]:
        tables = [self.settings[name] for name in ("data", "val", "test") if name in self.settings]
        return [*tables, *self.settings.get("watch", ())]

    def _path(self, name: str) -> Path:
        return self.folder / Path(name).expanduser()


def _checked(file: Path, name: str, value: Any) -> Any:
    if name not in _KINDS:
        raise InputError(f"{file} has the unknown key {name!r}. {did_you_mean(name, _KINDS)}")
    kind = _KINDS[name]
    if name == "command" and isinstance(value, str):
        try:
            return shlex.split(value)
        except ValueError as error:
            raise InputError(
                f"In {file}, command cannot be split into words ({error}). Give a list of them."
            ) from error
    if kind is list and isinstance(value, str):
        return [value]
    if name in ("gap", "positive") and isinstance(value, int | float):
        return value if name == "positive" else str(value)
    if name == "time" and value is False:
        return value
    fits = type(value) is kind or (kind is float and type(value) is int)
    if not fits or (kind is list and not all(isinstance(each, str) for each in value)):
        raise InputError(f"In {file}, {name} must be {_EXPECTED[kind]}, got {value!r}.")
    return value


def _digest(path: Path) -> str:
    """By content, so that a file exported again unchanged counts as unchanged."""
    if path.is_dir():
        files = sorted(each for each in path.rglob("*") if each.is_file() and each.suffix != ".pyc")
        listing = [(str(each.relative_to(path)), _digest(each)) for each in files]
        return hashlib.sha256(repr(listing).encode()).hexdigest()
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return "unreadable"  # whoever needs the file says why
