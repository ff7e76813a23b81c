"""`sweep`: one parameter over given values, with several seeds."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from autoreg.core.errors import InputError, did_you_mean
from autoreg.core.estimate import figure
from autoreg.core.exclusive import exclusive
from autoreg.core.options import check_number
from autoreg.experiments.arms import Arm, Experiment
from autoreg.experiments.results import ExperimentResult, estimate_in
from autoreg.report.document import show
from autoreg.report.look import BLUE, ORANGE, VERMILION
from autoreg.report.plot import Plot, band, line, named_axis, padded, panel, points
from autoreg.report.progress import open_progress
from autoreg.search.full_runs import fixed_settings, options_without_search
from autoreg.search.preparation import parameters_of
from autoreg.training.context import Context, set_up


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Sweep(ExperimentResult):
    """The score at each value of one parameter. Print it, or see `table` and `plot()`."""

    name: str
    best: Any
    """The value with the best mean score."""

    title = "Sweep"

    def _conclusions(self) -> list[str]:
        rows = list(zip(self._labels, self.table.to_dict("records"), strict=True))
        best = next(row for _, row in rows if row["value"] is self.best)
        worse = [label for label, row in rows if row["behind_low"] > 0 or row["diverged"]]
        return [
            f"The best {self.name} is {show(self.best)}, with {self.metric} {estimate_in(best, 'score')}.",
            f"Clearly worse: {', '.join(worse)}." if worse else "No other value is clearly worse.",
            "Scores are means over seeds on the validation rows, with 95% intervals.",
        ]

    def _cells(self, row: dict[str, Any]) -> dict[str, Any]:
        return {
            self.name: show(row["value"]),
            self.metric: estimate_in(row, "score"),
            "on training rows": figure(row["train_score"], 3) if row["seeds"] else "-",
            "gap": figure(row["gap"], 3) if row["seeds"] else "-",
            "epochs": f"{row['epochs']:.0f}",
            "verdict": row["verdict"],
        }

    def _plot_scores(self) -> Plot:
        table, diverged = self.table[~self.table.diverged], self.table.index[self.table.diverged]
        traces = [band("95% interval", list(table.index), table.low, table.high)]
        for column, name, color in (("score", "validation rows", BLUE), ("train_score", "training rows", ORANGE)):
            traces.append(line(name, table.index, table[column], color) | {"mode": "lines+markers"})
        if len(diverged):
            drawn = [y for trace in traces for y in trace["y"] if y is not None]
            edge = padded(drawn)[not self.greater_is_better]
            traces.append(points("diverged", diverged, [edge] * len(diverged), VERMILION, symbol="x", size=11))
        axis = named_axis(self._labels)  # a log axis has no place for 0
        drawing = panel("", self.name, self.metric, traces, xaxis=axis)
        return Plot(f"{self.metric} by {self.name}", self._off_the_scale(), [drawing])


@exclusive()
def sweep(model: Any, data: Any, name: str, values: Iterable[Any], *, seeds: int = 3, **options: Any) -> Sweep:
    """Train the model as `training` says, once for each value of one parameter and each seed.

    Args:
        model, data: As for `tune`. The test rows are neither trained on nor scored.
        name: Any parameter that `tune`'s `space` takes.
        values: Its values, in the order to show them.
        seeds: Runs of each value. All values share the seeds and the rows, so their differences are paired.
        options: Of `tune`'s: `metric`, `training`, `timeout`, `weights`, `n_jobs`, `device`, `seed`, `progress`,
            and `space` to fix other parameters.
    """
    check_number("seeds", seeds or 0, least=1, whole=True)
    given, values = options_without_search(options, "sweep"), _listed(values)
    if not isinstance(name, str):
        raise InputError(f'name must be the name of one parameter, such as "weight_decay", got {name!r:.60}.')
    # A builder's argument may have no default, and some parameters are looked into only when `space` names them.
    context = set_up(model, data, replace(given, space={**given.space, name: values[-1]}))
    with context.workers(), open_progress("sweep", shown=given.progress) as bar:
        arms = [_arm(context, name, value) for value in values]
        experiment = Experiment(context, context.problem.split.val, bar, seeds * len(arms))
        experiment.train(arms, seeds)
    best = experiment.best_of(arms)
    summaries = [experiment.summary(arm, best) for arm in arms]
    for arm, summary in zip(arms, summaries, strict=True):
        behind = best.gain_over(arm)
        summary |= {"behind": behind.value, "behind_low": behind.low, "behind_high": behind.high}
    table = pd.DataFrame(summaries)
    table.insert(0, "value", pd.Series(values, dtype=object))
    fields = experiment.common_fields([(arm.label, arm) for arm in arms], seeds)
    return Sweep(name=name, best=values[arms.index(best)], table=table, **fields)


def _listed(values: Any) -> list[Any]:
    if not isinstance(values, Iterable) or isinstance(values, str | Mapping):
        raise InputError(f"values must be a list of the values to try, got {values!r:.60}.")
    listed = values.tolist() if hasattr(values, "tolist") else list(values)
    if not listed or len(set(map(repr, listed))) < len(listed):
        raise InputError(f"values must hold at least one value and none twice, got {listed!r:.80}.")
    return listed


def _arm(context: Context, name: str, value: Any) -> Arm:
    learner, known = context.learner, list(parameters_of(context))
    if name in learner.tunables.left_out:
        raise InputError(f"{name} cannot act here: {learner.tunables.left_out[name]}. Sweep another parameter.")
    if name not in known:
        raise InputError(f"This model has no parameter {name!r}. {did_you_mean(name, known)}")
    try:
        settings = fixed_settings(context, {**context.options.space, name: value})
        learner.tunables.n_parameters(settings)  # builds the model, if the value changes its structure
    except Exception as error:
        reason = str(error).replace(f"space gives {name}={value!r}, but ", "")
        raise InputError(f"The sweep cannot try {name}={value!r}: {reason}") from error
    return Arm(f"{name}={show(value)}", settings)
