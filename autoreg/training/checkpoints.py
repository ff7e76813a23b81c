"""Keep each run's progress in a file, so that the call after a kill carries on from there.

A file is named for all that decides how its run trains. So it is only ever found by a run that would have reached it.
"""

import errno
import logging
import math
import shutil
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autoreg.learners.identity import digest_of
from autoreg.learners.runs import Run

_logger = logging.getLogger("autoreg")
_SHARE, _FINALISTS_SHARE = 0.02, 0.1
"""Of the training that it preserves, what a save may take. Few runs become finalists, and each is needed to the end."""
_MOST_TRAINING, _MOST_WAITING = 60.0, 3.0
"""The unsaved seconds that a run may have, whatever a save takes. Some twenty runs may wait for their turn at once."""
_SPARE_BYTES = 16 << 20
"""Left free on the disk, since the study may need it."""
_SUFFIX = ".checkpoint"


@dataclass
class Saver:
    """Writes checkpoints as often as that pays. Each process that trains has its own copy."""

    folder: Path
    write: Callable[[Path, dict[str, Any]], None]
    state_bytes: int
    seconds: float
    """What one save takes. It starts as a guess."""
    began: float
    deadline: float
    """These two are the call's, on `time.time`, which machines share."""
    has_warned: bool = False

    def is_due(self, runs: Sequence[Run], next_epoch_seconds: float) -> bool:
        """For runs that are training together."""
        enough = min(len(runs) * self.seconds / _SHARE, _MOST_TRAINING - next_epoch_seconds)
        return sum(run.unsaved_seconds for run in runs) >= enough

    def save_waiting(self, runs: Iterable[Run], share: float = _SHARE) -> None:
        """For runs that stop for now. In a call's first minute, they cannot have a minute to lose."""
        most = _MOST_WAITING if time.time() - self.began >= _MOST_TRAINING else _MOST_TRAINING
        self.save([run for run in runs if run.unsaved_seconds >= min(self.seconds / share, most)])

    def save(self, runs: Iterable[Run]) -> None:
        """A failure costs only the checkpoint."""
        for run in runs:
            if not run.checkpoint or run.state is None or run.error or time.time() + 3 * self.seconds > self.deadline:
                continue
            run.unsaved_seconds, start = 0.0, time.monotonic()
            try:
                if shutil.disk_usage(self.folder).free < 2 * self.state_bytes + _SPARE_BYTES:
                    raise OSError(errno.ENOSPC, "The disk is almost full")
                self.write(self.folder / run.checkpoint, run.progress())
            except Exception as error:
                if not self.has_warned:
                    _logger.warning("Training goes on, but no checkpoint was saved in %s: %s", self.folder, error)
                self.has_warned = True
            # One slow save, such as a first that had to import, must not make the later ones rare.
            taken = time.monotonic() - start
            self.seconds = min(taken, math.sqrt(taken * self.seconds))


class Checkpoints:
    """The folder of one study, for the process that holds its lock."""

    def __init__(self, saver: Saver, read: Callable[[Path], dict[str, Any]], identity: str) -> None:
        """`identity` digests all that a run's training depends on, but its spec."""
        self.saver, self._read, self._identity = saver, read, identity
        self._earlier: set[str] = set()
        self.last_saved = 0.0
        """When an earlier call last wrote one, on `time.time`."""
        with suppress(OSError):  # the first save will say what is wrong
            saver.folder.mkdir(parents=True, exist_ok=True)
            files = list(saver.folder.glob(f"*{_SUFFIX}"))
            self._earlier = {file.name for file in files}
            self.last_saved = max((file.stat().st_mtime for file in files), default=0.0)

    def restore(self, runs: Iterable[Run]) -> None:
        """Give each new run the name of its file, and the progress that an earlier call left there."""
        for run in (run for run in runs if run.checkpoint is None):
            spec = vars(replace(run.spec, distillation_set=None)) | {"distils": bool(run.spec.distillation_set)}
            run.checkpoint = name = digest_of([self._identity, spec])[:32] + _SUFFIX
            if name not in self._earlier:
                continue
            self._earlier.remove(name)
            try:
                progress = self._read(self.saver.folder / name)
                # A deadline broke into a `cut` run, which a call without one must not inherit.
                if progress["checkpoint"] == name and (self.saver.deadline < math.inf or not progress["cut"]):
                    vars(run).update(progress)
            except Exception as error:
                _logger.warning("A run starts afresh, since %s cannot be read: %s", self.saver.folder / name, error)

    def keep_only(self, runs: Iterable[Run]) -> None:
        """Delete the other runs' files, and what a kill left half written. No run may be training."""
        kept = {run.checkpoint for run in runs}
        self._earlier &= kept
        with suppress(OSError):
            for file in self.saver.folder.iterdir():
                if file.suffix in (_SUFFIX, ".part") and file.name not in kept:
                    file.unlink()

    def save(self, finalists: Iterable[Run], others: Iterable[Run]) -> None:
        """Between requests. This also serves a cluster whose workers cannot see the folder."""
        self.saver.save_waiting(finalists, _FINALISTS_SHARE)
        self.saver.save_waiting(others)

    def close(self, *, keep: bool) -> None:
        if not keep:
            self.keep_only([])
        with suppress(OSError):
            self.saver.folder.rmdir()
