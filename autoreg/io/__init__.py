"""Write a result to a folder, and read it back without running code from there."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autoreg.io.folder import read_folder, write_folder

if TYPE_CHECKING:
    from autoreg.result import Result


def save(result: "Result", path: str | os.PathLike[str]) -> Path:
    """Write `result` to a folder, atomically. An earlier result there is replaced, and other files are left alone."""
    from autoreg.io.contents import ResultPacker  # on use: the command line needs `folder` without NumPy

    packer = ResultPacker()
    packed = packer.pack(replace(result, context=None))
    return write_folder(path, packed, packer.writers())


def load(path: str | os.PathLike[str], model: Any = None, *, trust: bool = False, step: Any = None) -> "Result":
    """Read a result that `Result.save` wrote.

    Args:
        path: Its folder.
        model: What you gave to `tune`, if its classes or functions cannot be imported here. It lends only its code:
            sizes, dropout rates and weights come from the folder, and it is left unchanged.
        trust: Run the code that was saved with the model, in place of `model` and `step`. That is as dangerous as
            running a script from whoever made the folder.
        step: The function that you gave as `Training(step=...)`, which predicting needs.
    """
    from autoreg.io.contents import ResultUnpacker

    with read_folder(path) as saved:
        result: Result = ResultUnpacker(saved, model, step, trust=trust).unpack(saved.packed)
    return result


def load_account(path: str | os.PathLike[str]) -> "Result":
    """A result without its models: enough to print and report."""
    from autoreg.io.contents import AccountUnpacker

    with read_folder(path) as saved:
        result: Result = AccountUnpacker(saved).unpack(saved.packed)
    return result
