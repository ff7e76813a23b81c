"""`tune`: prepare, search, finalize, explain."""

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
from autoreg.diagnosis.own_code import explain_run
from autoreg.finalize.final_model import finalize
from autoreg.finalize.incumbent import Incumbent, Provenance, compare
from autoreg.finalize.members import choose_members
from autoreg.finalize.own import own_record, own_scores
from autoreg.finalize.predictor import Predictor
from autoreg.finalize.record import make_record
from autoreg.finalize.scoring import score, try_on_test_rows
from autoreg.io.checkpoints import checkpointed
from autoreg.learners.dispatch import open_runner
from autoreg.learners.own.runner import Runner, Trained
from autoreg.learners.own.settings import Settings
from autoreg.learners.runs import Run
from autoreg.report.progress import Progress, open_progress
from autoreg.result import OwnResult, Result, load_incumbent
from autoreg.search.candidate import Candidate
from autoreg.search.constants import MOST_ONE_BY_ONE
from autoreg.search.loop import Search
from autoreg.search.own_loop import open_own_search
from autoreg.search.own_preferring import PreferringOwnSearch
from autoreg.search.preferring import PreferringSearch
from autoreg.search.preparation import study_of
from autoreg.search.study import SearchStudy
from autoreg.training.context import Context, set_up

_FINDINGS_SHARE = 0.03
_SHORT_SECONDS = 3


def tune(model: Any, data: Any = None, **given: Any) -> Result:
    """Find the best regularisation for your model, and return it trained, with a score you can trust.

    Args:
        model: An `nn.Module`, a function or class that builds one, a scikit-learn estimator, or `"mlp"`. Or your own
            training code: a function, a `LightningModule`, a Hugging Face `Trainer`, or a command as a list of words.
        data: `(x, y)`, a `Dataset` or `DataLoader`, or an `autoreg.Data`. For a `LightningModule`, a data module or a
            pair of loaders. Other training code has its own.
    """
    options = Options.of(given)
    if runner := open_runner(model, data, options):
        return _tune_own(runner, options)
    # With torch loaded, a full garbage collection takes longer than a short timeout may be overrun. This is no context
    # manager, because leaving one allocates, which would start the collection within the call.
    paused = (options.timeout or math.inf) < _SHORT_SECONDS and gc.isenabled()
    try:
        if paused:
            gc.disable()
        with exclusive():  # before the clock starts
            context = set_up(model, data, options)
            return _tune(context, _open_incumbent(context, model))
    finally:
        if paused:
            gc.enable()


list_options(tune)


def _tune(context: Context, incumbent: Incumbent | None) -> Result:
    with (
        study_of(context) as study,
        checkpointed(context, study.opened),
        context.workers(),
        open_progress("tune", shown=context.options.progress) as bar,
    ):
        context.started += study.waited  # or a job that waited would have no time left to train
        provenance = Provenance.of(context.problem)
        study.inherited = [incumbent.params, *study.inherited] if incumbent else study.inherited
        kind = PreferringSearch if context.options.prefer else Search
        search = kind(context, study, context.deadline - _closing_seconds(context), partial(_show, bar))
        search.run()
        members = choose_members(context, search.finalists, context.options.ensemble)
        final = finalize(search, members)
        search.close(members)
        conclude = partial(_conclude, context, search, members, final, provenance, incumbent)
        try:
            result = conclude()
        except KeyboardInterrupt:  # the model is made, and one Ctrl-C must not lose it
            result = conclude()
        search.resumption.close(is_done=not search.interrupted)
        _publish(result, study, context.options, context.deadline)
    result.seconds = time.monotonic() - context.started
    return result


def _tune_own(runner: Runner, options: Options) -> OwnResult:
    with (
        exclusive(),
        open_progress("tune", shown=options.progress) as bar,
        open_own_search(runner, options, bar.update, PreferringOwnSearch if options.prefer else None) as search,
    ):
        search.run()
        record, scores, winner = own_record(search), own_scores(search), search.winner
        result = OwnResult(
            **dict.fromkeys(("predictor", "before_refit", "tested", "provenance", "comparison")),  # type: ignore[arg-type]
            scores=scores,
            record=record,
            findings=explain_run(record, search.discovery, scores),
            study=search.study.optuna_study,
            seconds=time.monotonic() - search.started,
            settings_json=Settings(winner.params, search.discovery).to_json(),
            trained=None if winner.outcome.model is None else Trained(winner.outcome.model),
            runner=runner,
        )
        _publish(result, search.study, options, search.deadline)
    return result


def _publish(result: Result, study: SearchStudy, options: Options, deadline: float) -> None:
    if options.storage is not None:
        from autoreg.report.dashboard import publish

        with suppress(KeyboardInterrupt):
            publish(result, study.opened.storage, deadline=deadline)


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
    scores = score(
        context, tested, search.baseline, finished=finished, interrupted=interrupted, members=members, final=final
    )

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
        comparison=compare(context, incumbent, tested, scores) if incumbent else None,
        context=context,
    )


def _closing_seconds(context: Context) -> float:
    """What scoring, exporting and explaining will take."""
    timeout, learner, members = context.options.timeout, context.learner, context.options.ensemble
    if timeout is None:
        return 0.0
    passes = members + 1 + 2 * (context.options.incumbent is not None)
    predicting = 1.3 * passes * len(context.problem.split.test) * learner.traits.seconds_per_row
    scoring = 0.006 if context.metric.scorer is None else 0.15
    exporting = members * learner.traits.state_bytes * 1e-9
    return min(0.5 * timeout, predicting + scoring + exporting + _FINDINGS_SHARE * timeout)


def _show(bar: Progress, search: Search) -> None:
    if not bar.shown:
        return
    options, budget, count = search.options, search.budget, search.study.count
    shares = [(time.monotonic() - search.context.started) / (options.timeout or math.inf)]
    if options.trainings and budget.baseline_epochs:
        shares.append(1 - budget.epochs_left / (options.trainings * budget.baseline_epochs))
    unlimited = math.inf if options.timeout or options.trainings else count + MOST_ONE_BY_ONE
    shares.append((search.study.told + count) / 2 / (budget.n_trials or unlimited))
    objective, leading = search.context.evaluator.objective, search.leading_objective
    best = f", best {objective.label} {objective.sign * leading:.4g}" if math.isfinite(leading) else ""
    bar.update(max(shares), f"{count} trials{best}")


def _open_incumbent(context: Context, model: Any = None) -> Incumbent | None:
    earlier = context.options.incumbent
    if isinstance(earlier, str | os.PathLike):
        earlier = load_incumbent(earlier, model, context.options.training.step)
    return None if earlier is None else Incumbent.of(earlier)
