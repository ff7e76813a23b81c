"""Advice is written for Python. For someone at the command line, it names the commands and flags instead."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_AT_COMMAND_LINE = ContextVar("at_command_line", default=False)
_COMMANDS = {
    r"result\.data_needs\(\)|\bdata_needs(?= says)": "`autoreg needs`",
    r"autoreg\.(diagnose|tune)\(model, data\)": r"`autoreg \1`",
    r"autoreg\.sweep": "a sweep from Python",
    r"result\.recipe\(\)": "autoreg.load(FOLDER).recipe() in Python",
    r"result\.findings": "the output of --json",
    r"result\.predict\(\.\.\.\)": "`autoreg predict`",
    r"result\.export\(path\)": "`autoreg export`",
    r"`with autoreg\.using\(result\):`": "AUTOREG_SETTINGS=FOLDER, where FOLDER is what --out saved",
    r"Training\(loss=\.\.\.\)": "a loss through --training",
    r"Data\((weight|groups|time|id)=\.\.\.\)": r"--\1 COLUMN",
    r'\bmetric="(\w+)"': r"--metric \1",
    r"\b(space|timeout|val|test)=(?=[ .,])": r"--\1",
    r"\bat max_epochs\b(?=,)": "at --max-epochs",
}


@contextmanager
def advising_commands() -> Iterator[None]:
    token = _AT_COMMAND_LINE.set(True)
    try:
        yield
    finally:
        _AT_COMMAND_LINE.reset(token)


def for_reader(text: str) -> str:
    """`text` as it is, except within `advising_commands`."""
    if _AT_COMMAND_LINE.get():
        for python, command in _COMMANDS.items():
            text = re.sub(python, command, text)
    return text
