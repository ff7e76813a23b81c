"""`compare_regularizers`: each at its own best strength, then the best three in pairs."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from autoreg.core.estimate import Estimate
from autoreg.core.exclusive import exclusive
from autoreg.core.options import check_number
from autoreg.core.randomness import private_randomness
from autoreg.experiments.arms import Arm, Experiment
from autoreg.experiments.inputs import LearnerOfInputs
from autoreg.experiments.results import ExperimentResult, estimate_in
from autoreg.experiments.treatments import NONE, Treatments
from autoreg.report.look import BLUE, GREY
from autoreg.report.plot import Plot, compact, named_axis, panel, points, upright
from autoreg.report.progress import open_progress
from autoreg.search.full_runs import options_without_search
from autoreg.training.context import set_up

_PAIRED = 3
_STRENGTHS_SHARE = 0.6
"""Of the timeout: that is about their share of the runs."""
_RELATIONS = {"complement": "complement each other", "conflict": "conflict", "unclear": "show no clear interplay"}


@dataclass(frozen=True)
class Pair:
    names: tuple[str, str]
    gain: Estimate
    """Of both together over the better of the two alone."""

    @property
    def relation(self) -> str:
        return "complement" if self.gain.low > 0 else "conflict" if self.gain.high < 0 else "unclear"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Ranking(ExperimentResult):
    """Regularisers from best to worst. Print it, or see `table`, `pairs` and `plot()`."""

    pairs: list[Pair]
    settings: dict[str, dict[str, Any]]
    """For each row by name, its parameters as a `space`."""
    predictions: dict[str, np.ndarray]
    """For each row by name, the labels or values predicted for the test rows, as (seeds, rows, ...)."""
    left_out: dict[str, str]
    """Regularisers that cannot act on this model or data, with the reason."""

    title = "Regularisers compared"

    @property
    def best(self) -> str:
        return str(self.table.regularizer.iloc[0])

    def _conclusions(self) -> list[str]:
        table = self.table
        helping = table.regularizer[table.gain_low > 0]
        hurting = table.regularizer[(table.gain_high < 0) | table.diverged]
        return [
            f"The best is {self.best}, with {self.metric} {estimate_in(table.iloc[0].to_dict(), 'score')}.",
            f"Clearly better than none: {', '.join(helping)}." if len(helping) else "Nothing clearly beats none.",
            *([f"Clearly worse: {', '.join(hurting)}."] if len(hurting) else []),
            *(
                f"{' and '.join(pair.names)} {_RELATIONS[pair.relation]}: {pair.gain:.2g} over the better one alone."
                for pair in self.pairs
            ),
            "Scores are means over seeds on test rows that played no part in choosing a strength, with 95% intervals.",
        ]

    def _cells(self, row: dict[str, Any]) -> dict[str, Any]:
        return {
            "regulariser": row["regularizer"],
            self.metric: f"{row['score']:.4g}",
            "gain over none": "" if row["regularizer"] == NONE else estimate_in(row, "gain", "gain_"),
            "verdict": row["verdict"],
            "seconds": f"{row['seconds']:.2g}",
            "strength": row["strength"],
        }

    def _plot_scores(self) -> Plot:
        table, title = self.table[~self.table.diverged], "Gain over no regulariser, with 95% intervals"
        gains = points("", table.gain, table.index, BLUE) | {
            "error_x": {"array": compact(table.gain_high - table.gain)}
        }
        axis = named_axis(self._labels) | {"range": [len(self.table) - 0.5, -0.5]}
        more = {"yaxis": axis, "shapes": [upright(0, GREY)], "height": 110 + 24 * len(self.table)}
        return Plot(title, self._off_the_scale(), [panel("", f"gain in {self.metric}", "", [gains], **more)])


@exclusive()
def compare_regularizers(
    model: Any,
    data: Any,
    *,
    regularizers: Sequence[str] | None = None,
    treatments: Mapping[str, Any] | None = None,
    pairs: bool = True,
    seeds: int = 3,
    **options: Any,
) -> Ranking:
    """Which regularisers help this model, alone and together?

    Each is added to the model with its weight decay and dropout turned off, and trained as `training` says. The
    validation rows choose its strength, and the test rows give its score.

    Args:
        model, data: As for `tune`.
        regularizers: Some of weight_decay, l1, dropout, batch_norm, input_noise, augmentation and autoencoder.
            By default all that can act. For a scikit-learn estimator, its own parameters.
        treatments: Your own, by name. Each is a dict of parameters, where a list holds strengths to choose from;
            or a function of all rows' inputs; or a scikit-learn transformer, which is fitted on the training rows.
        pairs: Whether to try the best three in pairs.
        seeds: Runs of each, at its chosen strength.
        options: Of `tune`'s: `metric`, `training`, `timeout`, `weights`, `n_jobs`, `device`, `seed`, `progress`,
            and `space` for values that all runs share.
    """
    check_number("seeds", seeds or 0, least=1, whole=True)
    context = set_up(model, data, options_without_search(options, "compare_regularizers"))
    with private_randomness(context.options.seed):
        plan = Treatments(context, model, regularizers, {} if treatments is None else treatments)
    if len(plan.learners) > 1:
        context = replace(context, learner=LearnerOfInputs(plan.learners))
    strengths = [arm for arms in plan.arms.values() for arm in arms]
    runs = len(strengths) + (seeds - 1) * len(plan.arms) + pairs * seeds * _PAIRED
    with context.workers(), open_progress("compare_regularizers", shown=context.options.progress) as bar:
        experiment = Experiment(context, context.problem.split.test, bar, runs)
        experiment.train(strengths, 1, _STRENGTHS_SHARE if pairs or seeds > 1 else 1)
        alone = {name: min(arms, key=lambda arm: arm.objective) for name, arms in plan.arms.items()}
        together = _pairs_of_the_best(plan, alone) if pairs else {}
        arms = alone | {" + ".join(names): arm for names, arm in together.items()}
        experiment.train(list(arms.values()), seeds)

    best = experiment.best_of(arms.values())
    table = pd.DataFrame([_row(name, arm, alone[NONE]) | experiment.summary(arm, best) for name, arm in arms.items()])
    table = table.sort_values("score", ascending=not context.metric.greater_is_better, kind="stable", ignore_index=True)
    left_out = [f"{name} is left out: {reason}." for name, reason in plan.left_out.items()]
    return Ranking(
        table=table,
        pairs=[
            Pair(names, min((arm.gain_over(alone[name]) for name in names), key=float))
            for names, arm in together.items()
            if arm.outcomes
        ],
        settings={name: dict(arm.settings) for name, arm in arms.items()},
        predictions={name: np.array([each.predictions for each in arm.in_order()]) for name, arm in arms.items()},
        left_out=plan.left_out,
        **experiment.common_fields([(name, arms[name]) for name in table.regularizer], seeds, left_out),
    )


def _pairs_of_the_best(plan: Treatments, alone: dict[str, Arm]) -> dict[tuple[str, str], Arm]:
    trained = [name for name in alone if name != NONE and alone[name].outcomes]
    leaders = sorted(trained, key=lambda name: alone[name].objective)
    return {
        (one, other): arm
        for one, other in itertools.combinations(leaders[:_PAIRED], 2)
        if (arm := plan.combined(alone[one], alone[other]))
    }


def _row(name: str, arm: Arm, none: Arm) -> dict[str, Any]:
    gain = arm.gain_over(none)
    gains = {"gain": gain.value, "gain_low": gain.low, "gain_high": gain.high}
    return {"regularizer": name, "strength": "" if arm is none else arm.label, **gains}
