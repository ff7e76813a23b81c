"""One run of a job: skip it if nothing changed, or else tune, keep the result, and promote it if it earned that."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import autoreg
from autoreg.cli.imports import import_files, search_in
from autoreg.cli.jobs.history import Entry, History, is_suspect
from autoreg.cli.jobs.job import COMMAND, Job
from autoreg.cli.output import CommandOutput, facts_of, gates_of_result
from autoreg.cli.settings import GATES, Call, check_gates, data_of
from autoreg.core.errors import InputError
from autoreg.io.folder import check_destination, check_folder, holds_result, read_folder, replace_file
from autoreg.storage.durable import file_lock

if TYPE_CHECKING:
    from autoreg.cli.jobs.review import Conclusion
    from autoreg.data.vetting.snapshot import Snapshot
    from autoreg.result import Result

_KEEP_RUNS = 10
_Tuned = tuple["Result", "Snapshot | None", Callable[[], "Conclusion"]]
"""A night's result, its export, and what reviews them."""


def run_job(job: Job, gates: Sequence[str], *, force: bool, progress: bool) -> CommandOutput:
    check_gates(gates, GATES, has_goal="goal" in job.settings)
    with _held(job) as history, chdir(job.folder):
        last = next((entry for entry in reversed(history.entries) if "files" in entry), None)
        # Taken before the data is read, so that a change made during this run counts in the next.
        files = job.fingerprint(last["code"] if last else ())
        if last and not force and _still_stands(last, files, history):
            return _unchanged(last, history)
        return _run(job, history, files, [*gates, *job.settings.get("fail_on", ())], progress=progress)


def _unchanged(last: Entry, history: History) -> CommandOutput:
    """A retry fails as the suspect run did, unless that run has been accepted with --promote."""
    final_word = next(each for each in reversed(history.entries) if each["run"] == last["run"])
    facts = {"status": "unchanged", "run": last["run"], "current": _current(history)}
    suspicion = last["reason"] if is_suspect(final_word) else None
    return CommandOutput(
        f"Nothing has changed since run {last['run']}.", facts | {"suspect": suspicion}, refusal=suspicion
    )


def _run(job: Job, history: History, files: dict[str, str], gates: list[str], *, progress: bool) -> CommandOutput:
    search_in(job.folder)
    settings = {"storage": str(job.out / "study"), **job.settings}
    tune = _tune_command if "command" in settings else _tune_model
    has_incumbent, run = holds_result(history.current), history.next_run()
    result, export, conclude = tune(job, history, settings, files, progress)
    code, note = job.imported_code(), None
    status, reason = "interrupted", "it was interrupted, and the next call continues it"
    if not result.record.interrupted:
        from autoreg.finalize.incumbent import Comparison

        verdict, note = conclude()
        status, reason = "promoted" if verdict.promote else "rejected", verdict.reason
        if has_incumbent:  # the job has more evidence than `tune`, and its word is the one that counts
            found = result.comparison or Comparison(False, "")
            result.comparison = replace(found, improved=verdict.promote, reason=reason)
        if export:
            history.evidence_of(run).parent.mkdir(exist_ok=True)
            replace_file(history.evidence_of(run), export.sample().write)
    # A first model has nothing to improve on.
    tripped = gates_of_result(result, [gate for gate in gates if has_incumbent or gate != "no-improvement"])
    if tripped and status == "promoted":
        status, reason = "rejected", f"a gate tripped ({'; '.join(tripped)})"
    result.save(history.staging_of(run))
    files |= job.digests(set(code) - files.keys())
    about = {"rows": export and export.outline.rows, "metric": result.scores.metric, "score": result.score}
    history.add(_entry(run, status, reason) | about | {"files": files, "code": code, "export": note})

    suspicion, place = reason if note and note["suspect"] else None, str(history.place_of(run))
    facts = {"status": status, "run": run, "reason": reason, "suspect": suspicion, "out": place}
    facts |= {"current": _current(history)} | facts_of(result)
    text = f"{result}\n\nRun {run} is {'' if status == 'promoted' else 'not '}promoted: {reason}.\nSaved in {place}."
    return CommandOutput(text, facts, tripped, status == "interrupted", suspicion)


# These import on use, since a call with nothing to do must not wait for NumPy.
def _tune_model(job: Job, history: History, settings: dict[str, Any], files: dict[str, str], progress: bool) -> _Tuned:
    call = Call.of(settings)
    files |= job.digests(set(job.imported_code()) - files.keys())
    incumbent = _incumbent(job, history, call)
    result = autoreg.tune(call.model, call.data, **call.options, incumbent=incumbent, progress=progress)

    from autoreg.cli.jobs.model_review import ModelReview
    from autoreg.cli.jobs.review import Review
    from autoreg.data.vetting.snapshot import Snapshot

    assert result.context is not None
    export = Snapshot.of(result.context.problem)
    return result, export, lambda: ModelReview(Review(export, history, settings), result, incumbent).conclude()


def _tune_command(
    job: Job, history: History, settings: dict[str, Any], files: dict[str, str], progress: bool
) -> _Tuned:
    from autoreg.cli.jobs.command_review import read_export, review_settings
    from autoreg.cli.jobs.review import Review
    from autoreg.result import OwnResult

    export = read_export(data_of(settings)) if "target" in settings else None
    # A command's study is known by its code alone, and must not go on once the data has changed.
    data = job.digest_of_data(files)
    call = Call.of_command(
        settings["command"], settings | {"study_name": f"{settings.get('study_name', 'job')}-{data}"}
    )
    result = autoreg.tune(call.model, **call.options, progress=progress)
    assert isinstance(result, OwnResult)
    review, seconds = Review(export, history, settings), settings.get("timeout", math.inf)
    return result, export, lambda: review_settings(review, result, code=files[COMMAND], data=data, seconds=seconds)


def _incumbent(job: Job, history: History, call: Call) -> Any:
    from autoreg.result import load_incumbent

    if not holds_result(history.current):
        return None
    step = call.options["training"].step if "training" in call.options else None
    try:
        return load_incumbent(history.current, call.model, step)
    except InputError:
        # The job may have named another model since. Loading imports nothing from its folder, so that is done here.
        run = next((entry["run"] for entry in reversed(history.entries) if entry["status"] == "promoted"), None)
        for entry in history.entries:
            if entry["run"] == run:
                import_files(job.folder, entry.get("code", ()), never_from=job.out.resolve())
    try:
        return load_incumbent(history.current, call.model, step)
    except InputError as error:
        raise InputError(f"{error} If that code no longer exists, move {history.current} away.") from error


def promote_run(job: Job, run: int) -> CommandOutput:
    """By the user's word: to roll back, or to accept a model that the rule held back, and its export with it."""
    with _held(job) as history:
        earlier = next((entry for entry in history.entries if entry["run"] == run), None)
        if earlier is None:
            raise InputError(f"The job has no run {run}. See: autoreg run {job.file} --history")
        if not holds_result(history.place_of(run)):
            raise InputError(f"Run {run} has been deleted. Choose one that is in {history.place_of(run).parent}.")
        with read_folder(history.place_of(run)):  # a damaged one is refused before anything is written
            about = {name: earlier[name] for name in ("rows", "metric", "score")}
            note = earlier.get("export") and earlier["export"] | {"suspect": False, "sightings": {}}
            history.add(_entry(run, "promoted", "chosen with --promote") | about | {"export": note})
        facts = {"status": "promoted", "run": run, "current": _current(history)}
        return CommandOutput(f"Run {run} is promoted.", facts)


def show_history(job: Job) -> CommandOutput:
    history = History(job.out)
    cells = [["not measured" if cell is None else cell for cell in row] for row in history.rows()]
    rows = [[f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in row] for row in cells]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return CommandOutput("\n".join(lines) if history.entries else "The job has not run yet.", {"runs": history.entries})


@contextmanager
def _held(job: Job) -> Iterator[History]:
    """Wait for any other run of this job, finish what a kill broke into, and afterwards delete old runs."""
    check_folder(job.out)
    job.out.mkdir(parents=True, exist_ok=True)
    with file_lock(job.out / ".job", "autoreg"):
        history = History(job.out)
        check_destination(history.current)
        history.settle()
        yield history
        history.prune(job.settings.get("keep_runs", _KEEP_RUNS))


def _still_stands(last: Entry, files: dict[str, str], history: History) -> bool:
    is_lost = any(entry["status"] == "promoted" for entry in history.entries) and not holds_result(history.current)
    return last["status"] != "interrupted" and files.items() <= last["files"].items() and not is_lost


def _entry(run: int, status: str, reason: str) -> dict[str, Any]:
    return {"run": run, "time": datetime.now(UTC).isoformat(timespec="seconds"), "status": status, "reason": reason}


def _current(history: History) -> str | None:
    return str(history.current) if holds_result(history.current) else None
