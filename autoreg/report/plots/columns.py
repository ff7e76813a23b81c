"""Which of a table's columns the model relies on."""

from autoreg.finalize.tuned import Tuned
from autoreg.report.look import BLUE
from autoreg.report.plot import Plot, compact, named_axis, panel, with_unit

_TITLE, _SHOWN = "Which columns matter", 20


def of_result(result: Tuned) -> Plot:
    if not result.importances:
        return Plot(_TITLE, "They were not measured. For a table, call result.column_importances() before saving.")
    names, costs = zip(*list(result.importances.items())[:_SHOWN], strict=True)
    bars = {"type": "bar", "orientation": "h", "x": compact(each.value for each in costs), "marker": {"color": BLUE}}
    bars["error_x"] = {"type": "data", "array": compact(each.high - each.value for each in costs)}
    loss = with_unit("RMSE" if result.classes is None else "log loss")
    note = (
        "How much worse the test rows are predicted when one column is shuffled, with 95% intervals. Columns that "
        "repeat each other can each look unimportant."
    )
    if len(result.importances) > _SHOWN:
        note += f" These are the first {_SHOWN} of {len(result.importances):,}."
    axis = named_axis(list(map(str, names))) | {"autorange": "reversed"}
    return Plot(_TITLE, note, [panel("", f"rise in {loss}", "", [bars], height=110 + 22 * len(names), yaxis=axis)])
