"""One function for each command, from its parsed arguments to its `CommandOutput`."""

import shlex
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

import autoreg
from autoreg.cli.imports import find_model, search_in
from autoreg.cli.output import CommandOutput, facts_of, gates_of_findings, gates_of_result
from autoreg.cli.settings import Call, find_training
from autoreg.core.errors import InputError
from autoreg.io.folder import check_destination, check_folder
from autoreg.report.commands import for_reader

if TYPE_CHECKING:
    from autoreg.result import Result


def tune(args: Namespace) -> CommandOutput:
    if args.out:
        check_destination(args.out)
    _check_file(args.report, args.data)
    call = _call(args)
    result = autoreg.tune(call.model, call.data, **call.options, incumbent=args.incumbent, progress=not args.quiet)
    tripped, interrupted = gates_of_result(result, args.fail_on), result.record.interrupted
    # Writing over the incumbent is a promotion, and must be earned.
    promotes = args.out and args.incumbent and Path(args.out).resolve() == Path(args.incumbent).resolve()
    if promotes and (not result.improved or tripped or interrupted):
        saved, ending = None, f"The incumbent in {args.out} stays."
    elif args.out:
        saved, ending = str(result.save(args.out)), f"Saved in {args.out}."
        if args.script:
            ending += f" To train with these settings: AUTOREG_SETTINGS={shlex.join([args.out, *args.script])}"
    else:
        saved, ending = None, f"The {'result' if args.script else 'model'} was not saved: pass --out FOLDER to keep it."
    if args.report:
        result.report(args.report)
    return CommandOutput(f"{result}\n\n{ending}", facts_of(result) | {"out": saved}, tripped, interrupted)


def diagnose(args: Namespace) -> CommandOutput:
    _check_file(args.out, args.data or args.log)
    if args.log:
        findings = autoreg.diagnose_history(args.log, names=args.names and tuple(args.names))
    else:
        call = _call(args)
        findings = autoreg.diagnose(call.model, call.data, **call.options, progress=not args.quiet)
    if args.out:
        findings.report(args.out)
    return CommandOutput(str(findings), {"findings": list(findings)}, gates_of_findings(findings, args.fail_on))


def needs(args: Namespace) -> CommandOutput:
    _check_file(args.out, args.data)
    call = _call(args)
    answer = autoreg.data_needs(call.model, call.data, **call.options, progress=not args.quiet)
    if args.out:
        answer.report(args.out)
    names = ("metric", "goal", "verdict", "probability", "supplied", "rows", "additional", "advice")
    counts = [times * answer.supplied for times in (1, 2, 4, 10) if answer.sizes]
    forecast = [{"rows": count, "score": answer.score_at(count)} for count in counts]
    facts = {name: getattr(answer, name) for name in names} | {"forecast": forecast, "notes": answer.notes}
    facts["next_step"] = for_reader(answer.next_step)
    missed = "goal" in args.fail_on and answer.verdict != "reachable"
    return CommandOutput(str(answer), facts, [f"the verdict on the goal is {answer.verdict}"] * missed)


def predict(args: Namespace) -> CommandOutput:
    from autoreg.cli.predictions import as_csv, predict_table, write_table

    _check_file(args.out, args.data)
    if args.out and Path(args.out).suffix.lower() in (".xlsx", ".xls", ".json", ".tsv", ".gz", ".zip"):
        raise InputError(f"predict writes CSV or Parquet, not {args.out}. End the name in .csv or .parquet.")
    table = predict_table(_load_model(args), args.data, args.keep)
    if not args.out:
        return CommandOutput(as_csv(table))
    write_table(table, Path(args.out).expanduser())
    return CommandOutput(f"Wrote {len(table):,} prediction{'s' * (len(table) != 1)} to {args.out}.")


def export(args: Namespace) -> CommandOutput:
    if bool(args.file) == bool(args.out):
        raise InputError(f"Name one file to write, as in: autoreg export {args.result} model.onnx")
    _check_file(file := args.file or args.out)
    return CommandOutput(f"Wrote {_load_model(args).export(file)}.")


def report(args: Namespace) -> CommandOutput:
    from autoreg.result import load_without_models

    _check_file(args.out)
    result = load_without_models(args.result)
    page = result.report(args.out)
    return CommandOutput(f"{result}\n\nWrote {page}.", facts_of(result) | {"out": str(page)})


def dashboard(args: Namespace) -> CommandOutput:
    from autoreg.cli.dashboard import serve

    serve(args.storage, args.port)
    return CommandOutput()


def run(args: Namespace) -> CommandOutput:
    from autoreg.cli.jobs.job import Job
    from autoreg.cli.jobs.running import promote_run, run_job, show_history

    job = Job.read(args.job)
    if args.history:
        return show_history(job)
    if args.promote is not None:
        return promote_run(job, args.promote)
    return run_job(job, args.fail_on, force=args.force, progress=not args.quiet)


def _call(args: Namespace) -> Call:
    return Call.of_command(args.script, vars(args)) if args.script else Call.of(vars(args))


def _load_model(args: Namespace) -> "Result":
    if args.trust:
        search_in(Path.cwd())
    step = args.training and find_training(args.training).step
    result = autoreg.load(args.result, args.model and find_model(args.model), trust=args.trust, step=step)
    if result.predictor is None:
        raise InputError(f"{args.result} holds settings for your own code. Run it with AUTOREG_SETTINGS={args.result}.")
    return result


def _check_file(path: str | None, source: str | None = None) -> None:
    """Find out before the work that its output cannot be written, or would replace its input."""
    if path is None:
        return
    file = Path(path).expanduser()
    if file.is_dir():
        raise InputError(f"{file} is a folder. Name a file to write.")
    if source and file.resolve() == Path(source).expanduser().resolve():
        raise InputError(f"Writing {file} would replace the data that is read. Name another file.")
    if not file.exists():
        check_folder(file.parent)
