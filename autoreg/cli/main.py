"""The `autoreg` command: its flags, its streams and its exit codes."""

import argparse
import gc
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any, NoReturn

from autoreg import __version__
from autoreg.cli import commands
from autoreg.cli.output import CommandOutput, as_json
from autoreg.cli.settings import GATES, SETTINGS, check_command_settings, check_gates, flag_of, parse_pair, with_flags
from autoreg.core.errors import InputError, did_you_mean
from autoreg.report.commands import advising_commands
from autoreg.storage.durable import hide_passwords

DONE, FAILED, WRONG_CALL, GATE_TRIPPED = range(4)
_EPILOG = "exit codes: 0 done; 1 failed or interrupted; 2 a wrong call or bad input; 3 a gate or a suspect export"
_TAKE_A_SCRIPT = ("tune", "diagnose")
_TITLES = {"data": "the data", "model": "the model", "training": "how you train today", "search": "the search"}


def as_program() -> int:
    """`main` for a process of its own. Walking all that torch and scikit-learn define takes a fifth of a short
    command's time, once while they are imported and again at exit."""
    gc.set_threshold(200_000)
    try:
        return main()
    finally:
        gc.freeze()


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    try:
        args = _parse(argv)
        # Whatever the user's model or a library prints must not spoil the JSON or CSV.
        with _sigterm_as_interrupt(), redirect_stdout(sys.stderr), advising_commands():
            outcome: CommandOutput = getattr(commands, args.command)(args)
        _show(as_json(outcome.facts | {"tripped": outcome.tripped}) if args.json else outcome.text)
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) else _complain(str(stop.code), FAILED)
    except InputError as error:
        return _complain(with_flags(str(error)), WRONG_CALL)
    except KeyboardInterrupt:
        return _complain("interrupted.", FAILED)
    except Exception as error:
        is_foreseen = isinstance(error, OSError | MemoryError) or type(error).__module__.startswith("autoreg.")
        return _complain(str(error) or repr(error) if is_foreseen else traceback.format_exc(), FAILED)
    if outcome.interrupted:
        return _complain("interrupted before the search ended.", FAILED)
    if outcome.refusal:
        return _complain(f"nothing is promoted, since {outcome.refusal}.", GATE_TRIPPED)
    return _complain(f"a gate tripped: {'; '.join(outcome.tripped)}.", GATE_TRIPPED) if outcome.tripped else DONE


def _complain(message: str, code: int) -> int:
    print("autoreg:", "\n".join(map(hide_passwords, message.splitlines())), file=sys.stderr)
    return code


def _show(text: str) -> None:
    try:
        print(text, end="\n" if text and not text.endswith("\n") else "", flush=True)
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    """SIGTERM acts as one Ctrl-C. Repeats are ignored: `timeout` and some schedulers send it twice."""

    def interrupt(*_: Any) -> NoReturn:
        signal.signal(signal.SIGTERM, lambda *_: None)
        raise KeyboardInterrupt

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}\nSee: {self.prog} --help")


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    words = list(sys.argv[1:] if argv is None else argv)
    end = words.index("--") if "--" in words and words[0] in _TAKE_A_SCRIPT else len(words)
    args, unknown = _parser().parse_known_args(words[:end])
    if unknown and not unknown[0].startswith("-") and args.command in _TAKE_A_SCRIPT and not args.target:
        raise InputError(f"To run a command, put -- before it, as in: autoreg {args.command} -- python train.py")
    if unknown:
        flags = [flag_of(name) for name in vars(args)]
        near = did_you_mean(unknown[0].partition("=")[0], flags)
        remedy = near if near.startswith("Did") else f"See: autoreg {args.command} --help"
        raise InputError(f"{args.command} does not take {unknown[0]}. {remedy}")
    if hasattr(args, "target"):
        _check_source(args, words[end + 1 :])
    if getattr(args, "space", None):
        args.space = dict(parse_pair("space", pair) for pair in args.space)
    if getattr(args, "costs", None):
        args.costs = dict(parse_pair("costs", pair) for pair in ",".join(args.costs).split(","))
    if hasattr(args, "gates"):
        args.fail_on = [gate.strip() for given in args.fail_on for gate in given.split(",")]
        check_gates(args.fail_on, args.gates, has_goal=getattr(args, "goal", "the job's") is not None)
    return args


def _check_source(args: argparse.Namespace, rest: list[str]) -> None:
    """What follows -- is a command to run, unless it is the table of a call with --target."""
    if args.target and args.data is None and len(rest) == 1:
        args.data = rest.pop()
    args.script = rest
    if getattr(args, "log", None):
        if rest or args.data or any(vars(args).get(name) is not None for name in SETTINGS):
            raise InputError("--log only reads the curves of a past run. Leave out the table, command and settings.")
        return
    if rest and args.data is not None:
        raise InputError(f"A command reads its own data, so leave {args.data} out, or pass it to the command after --.")
    if rest:
        check_command_settings(vars(args), has_table=False, spell=flag_of)
    elif args.data is None or not args.target:
        otherwise = ", or a command after --" * (args.command in _TAKE_A_SCRIPT)
        raise InputError(
            f"{args.command} needs a table and --target COLUMN{otherwise}. See: autoreg {args.command} --help"
        )


def _parser() -> argparse.ArgumentParser:
    description = "Tune the regularisation of a PyTorch or scikit-learn model, with a score you can trust."
    root = _Parser(prog="autoreg", description=description, epilog=_EPILOG, allow_abbrev=False)
    root.add_argument("--version", action="version", version=f"autoreg {__version__}")
    root.set_defaults(json=False)
    subparsers = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *, gates: Sequence[str] = (), json: bool = True) -> argparse.ArgumentParser:
        parser = subparsers.add_parser(name, help=summary, description=summary, epilog=_EPILOG, allow_abbrev=False)
        if json:
            parser.add_argument("--json", action="store_true", help="print the result as JSON")
        if gates:
            parser.set_defaults(gates=gates)
            meaning = f"exit with 3 on any of: {', '.join(gates)}"
            parser.add_argument("--fail-on", action="append", default=[], metavar="GATE", help=meaning)
            parser.add_argument("--quiet", action="store_true", help="show no progress")
        return parser

    tune = command("tune", "find the best settings, and train the model", gates=GATES)
    tune.add_argument("--out", metavar="FOLDER", help="save the result here")
    tune.add_argument("--report", metavar="FILE", help="write an HTML report")
    tune.add_argument("--incumbent", metavar="FOLDER", help="an earlier result to start from and compare with")
    _add_settings(tune)

    predict = command("predict", "predict new rows with a saved result", json=False)
    export = command("export", "write a saved model as one file that runs without autoreg", json=False)
    for parser in (predict, export):
        parser.add_argument("result", help="the folder of a saved result")
        parser.add_argument("--model", help="as given to tune, if its code cannot be imported from here")
        parser.add_argument("--training", metavar="NAME", help="as given to tune, if it has a step")
        parser.add_argument("--trust", action="store_true", help="run code saved in the folder, in place of those two")
    export.add_argument("file", nargs="?", help="ends in .onnx or .joblib")
    export.add_argument("--out", metavar="FILE", help="another way to name the file")
    predict.add_argument("data", help="a CSV, Parquet or .xlsx file")
    predict.add_argument("--out", metavar="FILE", help="a CSV or Parquet file (default: CSV on standard output)")
    predict.add_argument("--keep", action="append", default=[], metavar="COLUMN", help="carry this column along too")

    diagnose = command("diagnose", "find what holds the model back", gates=("error", "warning"))
    needs = command("needs", "estimate how many rows a score needs", gates=("goal",))
    for parser in (diagnose, needs):
        parser.add_argument("--out", metavar="FILE", help="write an HTML report")
        _add_settings(parser, without="search")
    diagnose.usage = f"{diagnose.usage}\n       %(prog)s --log PATH"
    diagnose.add_argument("--log", metavar="PATH", help="read a past run's curves from a CSV or TensorBoard log")
    diagnose.add_argument("--names", nargs=2, metavar=("TRAIN", "VAL"), help="what that log calls its two losses")

    report = command("report", "write a saved result's HTML report")
    report.add_argument("result", help="the folder of a saved result")
    report.add_argument("--out", metavar="FILE", default="report.html", help="default: report.html")

    dashboard = command("dashboard", "show studies in optuna-dashboard, on this machine only", json=False)
    dashboard.add_argument("storage", help="the folder or database URL that was given to tune")
    dashboard.add_argument("--port", type=int, default=8080, help="default: 8080; 0 takes any free one")

    run = command("run", "run a job file if anything changed, and promote a better model", gates=GATES)
    run.add_argument("job", help="a TOML file")
    modes = run.add_mutually_exclusive_group()
    modes.add_argument("--force", action="store_true", help="run even if nothing changed")
    modes.add_argument("--history", action="store_true", help="show the score of every run so far")
    modes.add_argument("--promote", type=int, metavar="RUN", help="make this run's model the current one")
    return root


def _add_settings(parser: argparse.ArgumentParser, without: str = "") -> None:
    parser.usage = "%(prog)s DATA --target COLUMN [options]"
    if parser.prog.split()[-1] in _TAKE_A_SCRIPT:
        parser.usage += "\n       %(prog)s [options] -- COMMAND..."
    parser.add_argument("data", nargs="?", help="a CSV, Parquet or .xlsx file")
    groups = {name: parser.add_argument_group(title) for name, title in _TITLES.items() if name != without}
    for name, setting in SETTINGS.items():
        how: dict[str, Any] = {"type": setting.kind, "metavar": setting.metavar}
        if setting.kind is bool:
            how = {"action": argparse.BooleanOptionalAction}
        elif setting.kind in (list, dict):
            how = {"action": "append", "metavar": setting.metavar}
        if setting.group in groups:
            groups[setting.group].add_argument(flag_of(name), help=setting.help, **how)
