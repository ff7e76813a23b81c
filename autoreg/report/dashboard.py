"""Put a result's summary and figures into its study, where optuna-dashboard shows them.

The dashboard keeps both as system attributes of the study. They are written here directly, since importing it and
plotly would take longer than many a whole search.
"""

import json
import re
import time
from typing import Any

from optuna.storages import BaseStorage

from autoreg.finalize.tuned import Tuned
from autoreg.report.figures import PLOTS
from autoreg.report.markdown import to_markdown
from autoreg.report.summary import summarize
from autoreg.storage.studies import in_pieces

_NOTE, _NOTE_VERSION, _FIGURE = "dashboard:note_str:", "dashboard:note_ver", "dashboard:plot_data:"
_SHOWN = ("curves", "errors", "patience")
"""The dashboard draws the history, the trials' curves, the importances and each parameter's effect by itself."""
_GRACE_SECONDS = 0.03
"""Well within the 0.1 s by which a call may pass its timeout."""
_OPENS, _CLOSES = "[//]: # (autoreg rewrites from here)", "[//]: # (to here)"
_OURS = re.compile(f"{re.escape(_OPENS)}.*{re.escape(_CLOSES)}", re.DOTALL)


def publish(result: Tuned, storage: BaseStorage, *, deadline: float) -> None:
    """The note is always written, and figures while there is time. `deadline` is on `time.monotonic`."""
    study_id = storage.get_study_id_from_name(result.study.study_name)
    stored = dict(storage.get_study_system_attrs(study_id))

    def write(prefix: str, text: str) -> bool:
        changes = _changed_pieces(stored, prefix, text)
        for key, piece in changes.items():
            storage.set_study_system_attr(study_id, key, piece)
        return bool(changes)

    # The dashboard's "best trial" is the one that leads on a single split, which need not be the one chosen.
    summary = f"{to_markdown(summarize(result))}\n\nThe chosen settings are those of trial {result.record.winner}."
    if write(_NOTE, _with_summary("".join(_pieces(stored, _NOTE)), summary)):
        storage.set_study_system_attr(study_id, _NOTE_VERSION, stored.get(_NOTE_VERSION, 0) + 1)
    for name in ("size", *_SHOWN) if result.record.trade else _SHOWN:
        if time.monotonic() > deadline + _GRACE_SECONDS:
            break
        plot = PLOTS[name](result)
        # The dashboard gives each figure a card of one size, which has room for two panels.
        for number, panel in enumerate([plot.as_one()] if len(plot.panels) == 2 else plot.panels):
            panel["layout"].pop("height", None)
            write(f"{_FIGURE}autoreg-{name}-{number}:", json.dumps(panel, separators=(",", ":")))


def _with_summary(note: str, summary: str) -> str:
    """What people have written in the note, above or below the summary, stays."""
    ours = f"{_OPENS}\n\n{summary}\n\n{_CLOSES}"
    return _OURS.sub(lambda _: ours, note) if _OURS.search(note) else f"{ours}\n\n{note}"


def _pieces(stored: dict[str, Any], prefix: str) -> list[str]:
    return [stored[f"{prefix}{number}"] for number in range(sum(key.startswith(prefix) for key in stored))]


def _changed_pieces(stored: dict[str, Any], prefix: str, text: str) -> dict[str, str]:
    """The dashboard joins all numbered pieces, so spare ones are blanked. A journal grows with every write, so a
    piece that is the same is not written again."""
    cut = in_pieces(text)
    cut += [""] * (len(_pieces(stored, prefix)) - len(cut))
    pieces = {f"{prefix}{number}": piece for number, piece in enumerate(cut)}
    return {key: piece for key, piece in pieces.items() if stored.get(key) != piece}
