"""`plan`: what `tune` would do, without searching."""

import math
import time
from dataclasses import dataclass
from typing import Any

from autoreg.core.errors import InputError
from autoreg.core.estimate import NOT_MEASURED
from autoreg.core.exclusive import exclusive
from autoreg.core.options import Options
from autoreg.finalize.record import describe_split
from autoreg.learners.dispatch import open_runner
from autoreg.learners.own.runner import Runner, check_baseline
from autoreg.search.constants import BRACKET
from autoreg.search.own_loop import USUAL_TRAININGS
from autoreg.search.own_preferring import check_preference, own_preference
from autoreg.search.own_space import LoggedMetric, check_options, plan_own_space
from autoreg.search.preferring import preference_of
from autoreg.search.preparation import budget_of, plan_search
from autoreg.training.context import Context, set_up
from autoreg.training.requests import TrainRequest

_TIMING_SECONDS = 2.0


@dataclass(frozen=True, repr=False)
class Plan:
    task: str
    metric: str
    split: str
    space: dict[str, str]
    left_out: dict[str, str]
    notes: tuple[str, ...]
    seconds: float
    """Roughly what the call would take."""

    def __repr__(self) -> str:
        lines = [f"Task: {self.task}, scored by {self.metric}.", f"Split: {self.split}.", "Search space:"]
        lines += [f"  {name:20} {values}" for name, values in self.space.items()]
        lines += ["Left out:"] * bool(self.left_out) + [f"  {name:20} {why}" for name, why in self.left_out.items()]
        expected = NOT_MEASURED if math.isnan(self.seconds) else f"about {float(f'{self.seconds:.2g}'):g} s"
        return "\n".join([*lines, *self.notes, f"Expected time: {expected}."])

    def _ipython_display_(self) -> None:
        """`plan` has printed it already."""


@exclusive()
def plan(model: Any, data: Any = None, **options: Any) -> Plan:
    """Run `tune`'s checks, and print the split, the space and the expected time. It takes `tune`'s options."""
    given = Options.of(options)
    runner = open_runner(model, data, given)
    print(found := _plan_own(runner, given) if runner else _plan(set_up(model, data, given)))
    return found


def _plan_own(runner: Runner, options: Options) -> Plan:
    """Only a run shows the space. A long one is stopped at a log, and so its length stays unknown."""
    check_options(options)
    check_preference(options)
    metric, enough = LoggedMetric.of(options), time.monotonic() + _TIMING_SECONDS
    outcome = runner.run(None, lambda point: metric.name in point and time.monotonic() > enough)
    check_baseline(outcome, metric.name)
    space, _ = plan_own_space(outcome.discovery, options)
    if options.prefer:
        own_preference(outcome.discovery, space, options, metric.sign)  # for its checks
    trainings = min(options.trainings or math.inf, options.n_trials or math.inf)
    trainings = USUAL_TRAININGS if math.isinf(trainings) and not options.timeout else trainings
    seconds = min(math.inf if outcome.stopped else trainings * outcome.seconds, options.timeout or math.inf)
    budget = [f"The search will train for at most {trainings:g} times as long as your code."] * (trainings < math.inf)
    return Plan(
        "your own training code",
        metric.name,
        "made by your code",
        space.describe(),
        space.left_out,
        (*runner.notes, *budget),
        seconds if seconds < math.inf else math.nan,
    )


def _plan(context: Context) -> Plan:
    space, _ = plan_search(context)
    learner, budget, run = context.learner, budget_of(context), context.baseline()
    with context.workers(alone=True):
        if context.options.prefer:
            preference_of(context, space)  # for its checks
        context.train([TrainRequest(run, 2, deadline=time.monotonic() + _TIMING_SECONDS, insist=True)])
    if run.error:
        error = InputError(f"The model fails in training: {run.error}")
        error.add_note(run.traceback or "")
        raise error
    epoch = run.seconds / run.epochs if not run.cut else max(run.seconds, learner.traits.seconds_per_epoch)
    options = context.options
    trials = options.n_trials or (math.inf if options.timeout or options.trainings else 3 * BRACKET)
    # With halving, a trial trains for about a third of the usual epochs. The baseline and the refit train for all.
    training = epoch * budget.usual_epochs if budget.has_epochs else epoch
    trainings = min(1 + trials / 3, options.trainings or math.inf)
    seconds = training * (budget.folds * trainings / context.cores + 1)
    replayed = {"patience": "3 to 50, replayed on the winner's curve"} if budget.has_epochs else {}
    return Plan(
        str(context.problem.target),
        context.metric.label,
        describe_split(context, budget.folds),
        space.describe() | replayed | space.describe(),
        space.left_out,
        (*context.problem.notes, *learner.traits.notes),
        min(seconds, context.options.timeout or math.inf),
    )
