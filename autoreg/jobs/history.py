"""What a job keeps: each run's result, the current model, and a line for every run."""

import csv
import io
import json
from pathlib import Path
from typing import Any

from autoreg.errors import InputError
from autoreg.jobs.outcome import as_json, plain
from autoreg.saving.folder import copy_result, replace_file

Entry = dict[str, Any]
_PROMOTING = "promoting"
_COLUMNS = ("run", "time", "status", "rows", "metric", "score", "low", "high", "reason")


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

    def next_run(self) -> int:
        kept = [int(each.name) for each in self.folder.glob("runs/*") if each.name.isdecimal()]
        return 1 + max([0, *kept, *(entry["run"] for entry in self.entries)])

    def add(self, entry: Entry) -> None:
        """A promotion is written down before it is made, so that the next call can finish it after a kill."""
        self.entries.append(plain(entry) | ({"status": _PROMOTING} if entry["status"] == "promoted" else {}))
        self._write()
        self.settle()

    def settle(self) -> None:
        if self.entries and (last := self.entries[-1])["status"] == _PROMOTING:
            copy_result(self.place_of(last["run"]), self.current)
            last["status"] = "promoted"
            self._write()

    def rows(self) -> list[list[Any]]:
        """A header, and a line for each entry."""
        flat = (entry | entry["score"] | {"score": entry["score"]["value"]} for entry in self.entries)
        return [list(_COLUMNS), *([entry[name] for name in _COLUMNS] for entry in flat)]

    def _write(self) -> None:
        csv.writer(table := io.StringIO()).writerows(self.rows())
        replace_file(self._file, lambda file: file.write(as_json({"runs": self.entries}).encode()))
        replace_file(self.folder / "history.csv", lambda file: file.write(table.getvalue().encode()))
