"""One run of a job: skip it if nothing changed, or else tune, keep the result, and promote it if it earned that."""

from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import autoreg
from autoreg.errors import InputError
from autoreg.jobs.history import Entry, History
from autoreg.jobs.imports import search_in
from autoreg.jobs.job import Job
from autoreg.jobs.outcome import Outcome, facts_of, gates_of_result
from autoreg.jobs.settings import GATES, Call, check_gates
from autoreg.saving.folder import check_destination, check_folder, holds_result, read_folder
from autoreg.search.durable import file_lock

if TYPE_CHECKING:
    from autoreg.result import Result


def run_job(job: Job, gates: Sequence[str], *, force: bool, progress: bool) -> Outcome:
    check_gates(gates, GATES, has_goal="goal" in job.settings)
    with _held(job) as history, chdir(job.folder):
        last = next((entry for entry in reversed(history.entries) if "files" in entry), None)
        # Taken before the data is read, so that a change made during this run counts in the next.
        files = job.fingerprint(last["code"] if last else ())
        if last and not force and _still_stands(last, files, history):
            text = f"Nothing has changed since run {last['run']}."
            return Outcome(text, {"status": "unchanged", "run": last["run"], "current": _current(history)})
        search_in(job.folder)
        call = Call.of(job.settings["data"], {"storage": str(job.out / "study"), **job.settings})
        files = job.digests(job.imported_code()) | files
        incumbent = history.current if holds_result(history.current) else None
        result = autoreg.tune(call.model, call.data, **call.options, incumbent=incumbent, progress=progress)

        # A first model has nothing to improve on.
        gates = [gate for gate in (*gates, *job.settings.get("fail_on", ())) if incumbent or gate != "no-improvement"]
        tripped, run, code = gates_of_result(result, gates), history.next_run(), job.imported_code()
        status, reason = _verdict(result, tripped)
        result.save(history.place_of(run))
        files |= job.digests(set(code) - files.keys())
        about = {"rows": len(result.provenance.rows), "metric": result.scores.metric, "score": result.score}
        history.add(_entry(run, status, reason) | about | {"files": files, "code": code})
        facts = {"status": status, "run": run, "reason": reason, "out": str(history.place_of(run))}
        facts["current"] = _current(history)
    text = f"{result}\n\nRun {run} is {'' if status == 'promoted' else 'not '}promoted: {reason}."
    return Outcome(f"{text}\nSaved in {facts['out']}.", facts | facts_of(result), tripped, status == "interrupted")


def promote_run(job: Job, run: int) -> Outcome:
    """By the user's word: to roll back, or to accept a model that the rule held back."""
    with _held(job) as history:
        earlier = next((entry for entry in history.entries if entry["run"] == run), None)
        if earlier is None:
            raise InputError(f"The job has no run {run}. See: autoreg run {job.file} --history")
        with read_folder(history.place_of(run)):  # a damaged one is refused before anything is written
            about = {name: earlier[name] for name in ("rows", "metric", "score")}
            history.add(_entry(run, "promoted", "chosen with --promote") | about)
        return Outcome(f"Run {run} is promoted.", {"status": "promoted", "run": run, "current": _current(history)})


def show_history(job: Job) -> Outcome:
    history = History(job.out)
    rows = [[f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in row] for row in history.rows()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return Outcome("\n".join(lines) if history.entries else "The job has not run yet.", {"runs": history.entries})


@contextmanager
def _held(job: Job) -> Iterator[History]:
    """Wait for any other run of this job, and finish a promotion that a kill broke into."""
    check_folder(job.out)
    job.out.mkdir(parents=True, exist_ok=True)
    with file_lock(job.out / ".job", "autoreg"):
        history = History(job.out)
        check_destination(history.current)
        history.settle()
        yield history


def _still_stands(last: Entry, files: dict[str, str], history: History) -> bool:
    is_lost = any(entry["status"] == "promoted" for entry in history.entries) and not holds_result(history.current)
    return last["status"] != "interrupted" and files.items() <= last["files"].items() and not is_lost


def _verdict(result: "Result", tripped: Sequence[str]) -> tuple[str, str]:
    comparison = result.comparison
    if result.record.interrupted:
        return "interrupted", "it was interrupted, and the next call continues it"
    if comparison is not None and not comparison.improved:
        return "rejected", comparison.reason
    if tripped:
        return "rejected", f"a gate tripped ({'; '.join(tripped)})"
    return "promoted", "there was no incumbent" if comparison is None else comparison.reason


def _entry(run: int, status: str, reason: str) -> dict[str, Any]:
    return {"run": run, "time": datetime.now(UTC).isoformat(timespec="seconds"), "status": status, "reason": reason}


def _current(history: History) -> str | None:
    return str(history.current) if holds_result(history.current) else None
