"""What a job keeps: each run's result, the current model, the evidence, and a line for every run."""

import csv
import io
import json
import shutil
from pathlib import Path
from typing import IO, Any

from autoreg.cli.output import as_json, plain
from autoreg.core.errors import InputError
from autoreg.io.folder import copy_result, read_folder, remove_parts, remove_result, replace_file

Entry = dict[str, Any]
_PROMOTING = "promoting"
_COLUMNS = ("run", "time", "status", "rows", "metric", "score", "low", "high", "reason")
_PROMOTED_KEPT = 3


class History:
    """Change it only while holding the job's lock."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.current, self._file = folder, folder / "current", folder / "history.json"
        try:
            self.entries: list[Entry] = json.loads(self._file.read_bytes())["runs"] if self._file.exists() else []
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self._file} is not a job's history. Move it away, or choose another out.") from error
        if not self.entries and (folder / "history.csv").exists():
            raise InputError(f"{folder / 'history.csv'} would be replaced. Move it away, or choose another out.")

    def place_of(self, run: int) -> Path:
        return self.folder / "runs" / f"{run:04}"

    def staging_of(self, run: int) -> Path:
        """Where a run is saved until the history names it, so that a kill leaves nothing in `runs`."""
        return self.folder / f".saving-{run:04}"

    def evidence_of(self, run: int) -> Path:
        return self.folder / "evidence" / f"{run:04}.npz"

    def next_run(self) -> int:
        kept = [int(each.name) for each in self.folder.glob("runs/*") if each.name.isdecimal()]
        return 1 + max([0, *kept, *(entry["run"] for entry in self.entries)])

    def last_reviewed(self) -> Entry | None:
        """The last finished run, if the history says what its export was like."""
        return _if_reviewed([entry for entry in self.entries if entry["status"] != "interrupted"])

    def last_accepted(self) -> Entry | None:
        """The same among the runs whose export was not suspect, whether or not their model was promoted."""
        return _if_reviewed([each for each in self.entries if each["status"] != "interrupted" and not is_suspect(each)])

    def add(self, entry: Entry) -> None:
        """A promotion is written down before it is made, so that the next call can finish it after a kill."""
        self.entries.append(plain(entry) | ({"status": _PROMOTING} if entry["status"] == "promoted" else {}))
        self._write()
        self.settle()

    def settle(self) -> None:
        """Finish what the last entry says was done, and clear away what a killed call left."""
        last = self.entries[-1] if self.entries else None
        if last and self.staging_of(last["run"]).exists():
            self.place_of(last["run"]).parent.mkdir(exist_ok=True)
            self.staging_of(last["run"]).rename(self.place_of(last["run"]))
        for staging in self.folder.glob(".saving-[0-9][0-9][0-9][0-9]*"):
            shutil.rmtree(staging)
        remove_parts(self.folder)
        remove_parts(self.folder / "evidence")
        if last and last["status"] == _PROMOTING:
            self._promote(last)
        table = self.folder / "history.csv"
        if last and not (table.exists() and table.read_bytes() == self._as_csv()):
            self._write()

    def prune(self, keep: int) -> None:
        """Delete all but the last `keep` runs and the last few that were promoted, and evidence that no night needs."""
        promoted = dict.fromkeys(entry["run"] for entry in reversed(self.entries) if entry["status"] == "promoted")
        made = [entry for entry in self.entries if "files" in entry]
        for entry in made[:-keep]:
            # A run without an "export" dates from when a job promised to keep them all.
            if "export" in entry and entry["run"] not in list(promoted)[:_PROMOTED_KEPT]:
                remove_result(self.place_of(entry["run"]))
        needed = {entry["run"] for entry in (self.last_accepted(), self.last_reviewed()) if entry}
        # The next run's is there if a kill came between its evidence and its entry.
        for run in {self.next_run(), *(entry["run"] for entry in made)} - needed:
            self.evidence_of(run).unlink(missing_ok=True)

    def rows(self) -> list[list[Any]]:
        """A header, and a line for each entry."""
        flat = (entry | entry["score"] | {"score": entry["score"]["value"]} for entry in self.entries)
        return [list(_COLUMNS), *([entry[name] for name in _COLUMNS] for entry in flat)]

    def _promote(self, entry: Entry) -> None:
        try:
            with read_folder(self.place_of(entry["run"])):
                pass
        except InputError:  # such as by someone who made room on a full disk
            entry |= {"status": "interrupted", "reason": "its files were deleted or damaged before it was promoted"}
        else:
            copy_result(self.place_of(entry["run"]), self.current)
            entry["status"] = "promoted"
        self._write()

    def _as_csv(self) -> bytes:
        csv.writer(table := io.StringIO()).writerows(self.rows())
        return table.getvalue().encode()

    def _write(self) -> None:
        """Two files cannot be replaced at once. So the table is away while the JSON changes, and never disagrees."""
        table = self.folder / "history.csv"

        def write_json(file: IO[bytes]) -> None:
            file.write(as_json({"runs": self.entries}).encode())
            file.flush()  # a full disk shows here, while the table still stands
            table.unlink(missing_ok=True)

        replace_file(self._file, write_json)
        replace_file(table, lambda file: file.write(self._as_csv()))


def is_suspect(entry: Entry) -> bool:
    return bool(entry.get("export") and entry["export"]["suspect"])


def _if_reviewed(entries: list[Entry]) -> Entry | None:
    return entries[-1] if entries and entries[-1].get("export") else None
