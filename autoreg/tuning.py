"""`tune`: prepare, search, finish, explain."""

import gc
import math
import os
import time
from contextlib import suppress
from functools import partial
from typing import Any

from autoreg.core.exclusive import exclusive
from autoreg.core.options import Options, list_options
from autoreg.diagnosis.after_tuning import explain
from autoreg.finalize.final_model import finalize
from autoreg.finalize.incumbent import Incumbent, Provenance, compare
from autoreg.finalize.members import choose_members
from autoreg.finalize.predictor import Predictor
from autoreg.finalize.record import make_record
from autoreg.finalize.scoring import score, try_on_test_rows
from autoreg.learners.runs import Run
from autoreg.report.progress import Progress, open_progress
from autoreg.result import Result, load_incumbent
from autoreg.search.candidate import Candidate
from autoreg.search.constants import MOST_ONE_BY_ONE
from autoreg.search.loop import Search
from autoreg.search.preparation import study_of
from autoreg.training.context import Context, set_up

_FINDINGS_SHARE = 0.03
_SHORT_SECONDS = 3


def tune(model: Any, data: Any, **given: Any) -> Result:
    """Find the best regularisation for your model, and return it trained, with a score you can trust.

    Args:
        model: An `nn.Module`, a function or class that builds one, a scikit-learn estimator, or `"mlp"`.
        data: `(x, y)`, a `Dataset` or `DataLoader`, or an `autoreg.Data`.
    """
    options = Options.of(given)
    # With torch loaded, a full garbage collection takes longer than a short timeout may be overrun. This is no context
    # manager, because leaving one allocates, which would start the collection within the call.
    paused = (options.timeout or math.inf) < _SHORT_SECONDS and gc.isenabled()
    try:
        if paused:
            gc.disable()
        with exclusive():  # before the clock starts
            context = set_up(model, data, options)
            return _tune(context, open_incumbent(context, model))
    finally:
        if paused:
            gc.enable()


list_options(tune)


def _tune(context: Context, incumbent: Incumbent | None) -> Result:
    with (
        study_of(context) as study,
        context.workers(),
        open_progress("tune", shown=context.options.progress) as bar,
    ):
        context.started += study.waited  # or a job that waited would have no time left to train
        provenance = Provenance.of(context.problem)
        study.inherited = [incumbent.params, *study.inherited] if incumbent else study.inherited
        search = Search(context, study, context.deadline - _closing_seconds(context), partial(_show, bar))
        search.run()
        members = choose_members(context, search.finalists, context.options.ensemble)
        final = finalize(search, members)
        search.close(members)
        conclude = partial(_conclude, context, search, members, final, provenance, incumbent)
        try:
            result = conclude()
        except KeyboardInterrupt:  # the model is made, and one Ctrl-C must not lose it
            result = conclude()
        if context.options.storage is not None:
            from autoreg.report.dashboard import publish

            with suppress(KeyboardInterrupt):
                publish(result, study.opened.storage, deadline=context.deadline)
    result.seconds = time.monotonic() - context.started
    return result


def _conclude(
    context: Context,
    search: Search,
    members: list[Candidate],
    final: list[Run] | None,
    provenance: Provenance,
    incumbent: Incumbent | None,
) -> Result:
    problem, tested = context.problem, try_on_test_rows(context, members)
    finished, interrupted = search.baseline_finished, search.interrupted
    scores = score(context, tested, search.baseline, finished=finished, interrupted=interrupted, members=members)

    def predictor(runs: list[Run], *, refitted: bool) -> Predictor:
        return Predictor.of(problem, context.learner.export(runs), tested.threshold, refitted=refitted)

    before_refit = predictor([each.run for each in members], refitted=False)
    record, now = make_record(context, search, members, final), time.monotonic()
    return Result(
        predictor=predictor(final, refitted=True) if final else before_refit,
        before_refit=before_refit,
        scores=scores,
        record=record,
        tested=tested,
        findings=explain(context, search, scores, record, deadline=now + _FINDINGS_SHARE * (now - context.started)),
        study=search.study.optuna_study,
        seconds=now - context.started,
        provenance=provenance,
        comparison=compare(context, incumbent, tested, scores, provenance) if incumbent else None,
        context=context,
    )


def _closing_seconds(context: Context) -> float:
    """What scoring, exporting and explaining will take."""
    timeout, learner, members = context.options.timeout, context.learner, context.options.ensemble
    if timeout is None:
        return 0.0
    predicting = (
        1.3
        * (members + 1 + 2 * (context.options.incumbent is not None))
        * len(context.problem.split.test)
        * learner.traits.seconds_per_row
    )
    scoring = 0.006 if context.metric.scorer is None else 0.15
    return min(
        0.5 * timeout, predicting + scoring + members * learner.traits.state_bytes * 1e-9 + _FINDINGS_SHARE * timeout
    )


def _show(bar: Progress, search: Search) -> None:
    if bar.shown:
        options, objective, count = search.options, search.context.evaluator.objective, search.study.count
        by_time = (time.monotonic() - search.context.started) / (options.timeout or math.inf)
        by_trials = (
            (search.study.told + count)
            / 2
            / (options.n_trials or (math.inf if options.timeout else count + MOST_ONE_BY_ONE))
        )
        best = f", best {objective.label} {objective.sign * search.leading_objective:.4g}" * math.isfinite(
            search.leading_objective
        )
        bar.update(max(by_time, by_trials), f"{count} trials{best}")


def open_incumbent(context: Context, model: Any = None) -> Incumbent | None:
    earlier = context.options.incumbent
    if isinstance(earlier, str | os.PathLike):
        earlier = load_incumbent(earlier, model, context.options.training.step)
    return None if earlier is None else Incumbent.of(earlier)
