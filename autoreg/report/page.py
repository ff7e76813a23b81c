"""A result as one page: the summary, then the figures, then what is needed to repeat the run."""

import os
from dataclasses import replace
from pathlib import Path

from autoreg.finalize.tuned import Tuned
from autoreg.report.calls import source_of_call
from autoreg.report.document import Block, Code, Section, Table
from autoreg.report.figures import PLOTS
from autoreg.report.markup import write_page
from autoreg.report.summary import summarize

_SEARCH_OPTIONS = {"timeout", "n_trials", "trainings", "space", "sampler", "pruner", "study_name"}
_SEARCH_OPTIONS |= {"ensemble", "prefer", "within"}
_USING = "with autoreg.using(result):  # for a script, set AUTOREG_SETTINGS to the saved folder\n    train()"


def write_report(result: Tuned, needs: list[Block], path: str | os.PathLike[str]) -> Path:
    def plots(*names: str) -> list[Block]:
        return [plot for name in names if (plot := PLOTS[name](result)).panels]

    summary = summarize(result)
    searched = plots("size", "history", "trials", "importances", "effects") if result.record.n_trials > 1 else []
    sections = [
        *summary.sections,
        Section("Checks that found nothing", _passed_checks(result)),
        Section("How much data is needed", needs),
        Section("The model", plots("curves", "errors", "columns", "patience")),
        Section("The search", searched),
        Section("To repeat this run", _repeating(result)),
    ]
    return write_page(replace(summary, sections=sections), path)


def _passed_checks(result: Tuned) -> list[Block]:
    found = {code for finding in result.findings for code in (finding.code, *finding.explains)}
    passed = [code.replace("_", " ") for code in getattr(result.findings, "checks", ()) if code not in found]
    return [f"{', '.join(passed).capitalize()}."] if passed else []


def _repeating(result: Tuned) -> list[Block]:
    record = result.record
    facts = [
        ["Model", record.model],
        ["Training" if record.score_basis else "Rows", record.split],
        ["Search", f"{record.n_trials:,} trial{'s' * (record.n_trials != 1)} in {result.seconds:,.1f} s"],
        ["Chosen", f"trial {record.winner} of the study {result.study.study_name!r}"],
        ["Versions", ", ".join(f"{name} {version}" for name, version in record.versions.items())],
    ]
    space = [
        [name, values, record.own_params.get(name), record.best_params.get(name)]
        for name, values in record.space.items()
    ]
    arguments = "train" if record.score_basis else "model, data"
    retraining = {name: text for name, text in record.call.items() if name not in _SEARCH_OPTIONS}
    retrain = source_of_call(arguments, retraining | {"space": repr(record.best_params)})
    blocks: list[Block] = [
        Table(["", ""], facts),
        "The call, with the same model and data. Unless the clock has a say, it gives the same result:",
        Code(source_of_call(arguments, {"seed": "0"} | record.call)),
        "To train the chosen settings with no search:",
        Code(_USING if record.score_basis else retrain),
        Table(["Parameter", "Searched", "Untuned", "Chosen"], space),
    ]
    return blocks + [Table(["Not searched", "Why"], list(record.left_out.items()))] * bool(record.left_out)
