"""A result's folder: one manifest, and the files that it names. Replacing the manifest replaces the result."""

import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from autoreg.core.errors import InputError
from autoreg.io.migrations import FORMAT_VERSION, migrate
from autoreg.storage.durable import sync_folder

MANIFEST = "result.json"
_LOCK = ".autoreg.lock"
_OURS = re.compile(r"autoreg-[0-9a-f]{16}\.(npz|pt|skops|pkl|part)")

Writer = Callable[[IO[bytes]], object]


@dataclass(frozen=True)
class Saved:
    folder: Path
    packed: Any
    files: dict[str, IO[bytes]]
    """By suffix, open and checked."""


def write_folder(path: str | os.PathLike[str], packed: Any, writers: Mapping[str, Writer]) -> Path:
    """`writers` make the files beside the manifest, by suffix."""
    from filelock import FileLock

    folder, stem = check_destination(path), f"autoreg-{secrets.token_hex(8)}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / _LOCK):
            _sweep(folder)
            try:
                named = {f"{stem}.{suffix}": write for suffix, write in writers.items()}
                files = {name: _write_and_digest(folder / name, write) for name, write in named.items()}
                manifest = {"autoreg_format": FORMAT_VERSION, "files": files, "result": packed}
                _write(folder / f"{stem}.part", lambda file: file.write(json.dumps(manifest, allow_nan=False).encode()))
                sync_folder(folder)
                (folder / f"{stem}.part").replace(folder / MANIFEST)
                sync_folder(folder)
            finally:
                _sweep(folder)
    except OSError as error:
        raise OSError(
            error.errno, f"Cannot save to {folder}: {error.strerror or error}. Any earlier result there is intact."
        ) from error
    return folder


def check_destination(path: str | os.PathLike[str]) -> Path:
    """Refuse a place where saving would cost someone a file. Nothing is written."""
    folder = Path(path).expanduser()
    check_folder(folder)
    if (folder / MANIFEST).exists():
        _manifest(folder, remedy="It is left alone: choose another folder, or move that file away.")
    return folder


def check_folder(folder: Path) -> None:
    """Refuse a folder that could not be made, or written to."""
    nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file, where a folder is needed. Choose another name.")
    if not os.access(nearest, os.W_OK):
        raise InputError(f"{nearest} may not be written to. Choose another folder.")


def holds_result(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


@contextmanager
def read_folder(path: str | os.PathLike[str]) -> Iterator[Saved]:
    """Takes no lock, so it works on a read-only folder, and while another process saves there."""
    folder = Path(path).expanduser()
    folder = folder.parent if folder.name == MANIFEST else folder
    if not holds_result(folder):
        raise InputError(f"There is no saved result in {folder}. Pass the folder that was given to save, or to --out.")
    while True:
        manifest = _manifest(folder, remedy="Pass the folder that was given to save.")
        with ExitStack() as stack:
            try:
                files = {name: stack.enter_context((folder / name).open("rb")) for name in manifest["files"]}
            except FileNotFoundError as error:
                if _manifest(folder)["files"] != manifest["files"]:
                    continue  # replaced since the manifest was read
                raise InputError(f"{error.filename} is missing. Copy the whole folder again.") from error
            for name, file in files.items():
                if _digest(file) != manifest["files"][name]:
                    raise InputError(f"{folder / name} is damaged or was changed. Copy the whole folder again.")
            packed = migrate(manifest["result"], manifest["autoreg_format"])
            yield Saved(folder, packed, {name.rpartition(".")[2]: file for name, file in files.items()})
            return


def copy_result(source: Path, destination: Path) -> None:
    """Atomically, and without loading the model."""
    with read_folder(source) as saved:
        writers = {suffix: partial(shutil.copyfileobj, file) for suffix, file in saved.files.items()}
        write_folder(destination, saved.packed, writers)


def remove_result(folder: Path) -> None:
    """Only the files that a save wrote. The folder stays if someone put more there, and so does a link."""
    if folder.is_dir() and not folder.is_symlink():
        (folder / MANIFEST).unlink(missing_ok=True)
        _sweep(folder)
        (folder / _LOCK).unlink(missing_ok=True)
        if not any(folder.iterdir()):
            folder.rmdir()


def remove_parts(folder: Path) -> None:
    """What a `replace_file` that was killed left there."""
    for part in folder.glob(f".{'[0-9a-f]' * 16}.part"):
        part.unlink()


def replace_file(path: Path, write: Writer) -> None:
    """Whatever happens, `path` holds either all that it held, or all that `write` wrote."""
    part = path.with_name(f".{secrets.token_hex(8)}.part")
    try:
        _write(part, write)
        part.replace(path)
    finally:
        part.unlink(missing_ok=True)
    sync_folder(path.parent)


def _manifest(folder: Path, remedy: str = "") -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
        if (version := manifest["autoreg_format"]) > FORMAT_VERSION:
            raise InputError(
                f"The result in {folder} has format {version}, and this autoreg reads up to {FORMAT_VERSION}. "
                "Upgrade autoreg, or use another folder."
            )
        if "result" not in manifest or not all(map(_OURS.fullmatch, manifest["files"])):
            raise KeyError("files")
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, IsADirectoryError) as error:
        raise InputError(f"{folder / MANIFEST} is damaged, or was not written by autoreg. {remedy}") from error
    return manifest


def _sweep(folder: Path) -> None:
    """Delete our files that the manifest does not name: an earlier result's, and those of a save that was killed."""
    kept = _manifest(folder)["files"] if holds_result(folder) else {}
    for file in folder.iterdir():
        if _OURS.fullmatch(file.name) and file.name not in kept:
            file.unlink()


def _write(path: Path, write: Writer) -> None:
    with path.open("xb+") as file:
        write(file)
        file.flush()
        os.fsync(file.fileno())


def _write_and_digest(path: Path, write: Writer) -> str:
    _write(path, write)
    with path.open("rb") as file:
        return _digest(file)


def _digest(file: Any) -> str:
    file.seek(0)
    digest = hashlib.file_digest(file, "sha256").hexdigest()
    file.seek(0)
    return digest
