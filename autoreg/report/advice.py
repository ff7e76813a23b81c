"""The verdict on a result and the one next step. Every output takes them from here, so none can contradict another."""

from dataclasses import replace
from typing import Any

from autoreg.core.estimate import figure
from autoreg.core.finding import Finding
from autoreg.finalize.tuned import Tuned
from autoreg.report.document import describe_action
from autoreg.search.preference import SizedTrial, loss_of

_SETTLED_BY_THE_NEXT_STEP = ("needs_more_data", "search_boundary")
"""Findings whose advice holds only if the scores and the learning curve agree."""


def verdict(result: Tuned) -> str:
    """Whether the gain is real, in one sentence."""
    scores = result.scores
    gain, baseline = scores.gain, scores.baseline.value
    if shortfall := _shortfall(result):
        return f"The model is not fit for this decision: {shortfall}."
    if scores.doubt:
        return f"No gain is claimed: {scores.doubt}."
    is_traded = (trade := result.record.trade) and trade.saves_on(trade.best)
    if result.record.tuned == result.record.untuned and gain.value == 0:
        if is_traded:
            return "No gain: the untuned model was chosen for its size or speed."
        tried = "no other settings were tried" if result.record.n_trials == 1 else "no trial beat the untuned model"
        return f"No gain: {tried}."
    share = "" if scores.greater_is_better or baseline <= 0 else f" ({gain.value / baseline:.0%})"
    better = f"{scores.metric} is better by {figure(gain.value, 3)}{share} than the untuned model's"
    if result.record.score_basis and gain.value > 0:
        return f"On the data that chose the winner, {better}."
    if gain.low > 0:
        return f"The gain is real: {better}."
    if is_traded and result.record.score_basis:
        return f"No gain: the smaller model's {scores.metric} is {figure(-gain.value, 3)} behind the untuned model's."
    if result.record.score_basis or gain.low == gain.high == 0:
        return "No gain: the untuned model did as well as any that was tried."
    if gain.high < 0:
        return f"The tuned model scored worse than the untuned one, by {figure(-gain.value, 3)}."
    return "The gain is within noise: the tuned model is not clearly better than the untuned one."


def trade_verdict(result: Tuned) -> str | None:
    """What `prefer` saved and what that cost, in one sentence."""
    if (trade := result.record.trade) is None:
        return None
    best, chosen, untuned = trade.best, trade.chosen, trade.untuned

    def size(trial: SizedTrial) -> str:
        return figure(trial.size, 2) if trade.prefer == "fastest" else f"{trial.size:,}"

    if trade.saves_on(best):
        cost, loss = chosen.objective - best.objective, loss_of(best.objective)
        price = f"{figure(100 * cost / loss, 2)}% more loss" if cost and loss else "the same loss"
        scores = " against ".join(figure(trade.sign * each.objective) for each in (chosen, best))
        return (
            f"The chosen model needs {figure(100 * chosen.size / best.size, 2)}% of the best one's {trade.unit} "
            f"({size(chosen)} against {size(best)}) for {price} (validation "
            f"{result.record.objective.removeprefix('val_')} {scores})."
        )
    why = f"the best model is also the {trade.prefer} of those "
    why += (
        f"within {100 * trade.within:g}% of its loss"
        if any(each.size < chosen.size for each in trade.trials)
        else "that finished"
    )
    against = f", against the untuned model's {size(untuned)}" if untuned and untuned.size != chosen.size else ""
    return f"Nothing was traded, since {why}: it needs {size(chosen)} {trade.unit}{against}."


def goal_verdict(result: Tuned) -> str | None:
    goal, score = result.record.goal, result.scores.score
    if goal is None:
        return None
    if shortfall := _shortfall(result):
        return f"The goal of {goal:g} is not met, since {shortfall}."
    doubt = ", though it lies within the score's interval" * (score.low < goal < score.high)
    return f"The goal of {goal:g} is {'met' if result.scores.meets(goal) else 'not met'}{doubt}."


def next_step(result: Tuned) -> str:
    """The most pressing thing to do: mend a fault, finish the search, reach the goal, or use the better model."""
    return _mend_a_fault(result) or _finish_the_search(result) or _reach_the_goal(result) or _choose_a_model(result)


def findings_to_show(result: Tuned) -> list[Finding]:
    """Without what the verdict says already, and without advice that `next_step` has weighed."""
    return [
        replace(each, actions=()) if each.code in _SETTLED_BY_THE_NEXT_STEP else each
        for each in result.findings
        if each.code != "no_gain"
    ]


def _mend_a_fault(result: Tuned) -> str | None:
    for finding in findings_to_show(result):
        useful = [each for each in finding.actions if each.effect is None or each.effect.value > 0]
        if finding.severity != "info" and useful:
            return f"First deal with the finding {finding.code}. {describe_action(useful[0])}"
    return None


def _finish_the_search(result: Tuned) -> str | None:
    scores, baseline = result.scores, result.record.untuned
    if result.record.interrupted:
        return "Run the search again, to its end."
    if not scores.doubt or baseline.stop in ("diverged", "failed"):
        return None
    if scores.gain.value > 0:  # it beat the baseline, but not a guess
        return "Check the inputs and the labels: autoreg.diagnose(model, data) looks for the cause."
    if baseline.stop is None and "timeout" in result.record.call:
        return "Give it a longer timeout, so that the untuned model can finish and be compared."
    return "Check that the metric suits these rows and predictions."


def _reach_the_goal(result: Tuned) -> str | None:
    goal, needs = result.record.goal, _learning_curve(result)
    if goal is not None and result.scores.meets(goal):
        is_contested = needs and needs.for_goal(goal).advice != "done"
        return (
            "Confirm the score on more test rows: the learning curve falls short of the goal." if is_contested else None
        )
    if _shortfall(result):
        return "Do not act on its decisions yet. Give it better inputs or more rows, or ask less of the decision."
    if needs and goal is not None:
        needs = needs.for_goal(goal)
        if needs.advice == "done":
            return "Confirm the score on more test rows: the learning curve meets the goal, and these rows do not."
    if needs and needs.advice not in (None, "done"):
        return str(needs.next_step)
    if goal is None:
        return None
    if result.record.score_basis:
        return (
            "Search for longer or over more settings. If that gains little, the goal takes other data or another model."
        )
    return "Measure whether more rows would reach the goal, with result.data_needs()."


def _choose_a_model(result: Tuned) -> str:
    scores, record = result.scores, result.record
    if result.comparison and not result.comparison.improved:
        return "Keep the incumbent."
    if record.n_trials == 1 and not scores.gain.value > 0:
        return "Allow more trials, so that other settings are tried."
    # A model that was chosen for its size or speed need not score better.
    is_traded = record.trade and record.trade.saves_on(record.trade.untuned)
    if scores.gain.value <= 0 and not (result.comparison or is_traded):
        return "Keep the untuned model, or search for longer."
    step = "Use the tuned model, through result.predict(...) or result.export(path)."
    if record.score_basis:
        step = "Train the winner through `with autoreg.using(result):`, and confirm the gain on other data."
    elif not (scores.gain_is_real or scores.doubt or result.comparison or is_traded):
        return "Either model will do, and the tuned one is the likelier to be better. More test rows would tell."
    codes = {finding.code: finding for finding in result.findings if finding.actions}
    if "search_boundary" in codes:
        return f"{step} There may be more to gain. {codes['search_boundary'].actions[0].text}"
    if "needs_more_data" in codes and not _learning_curve(result) and record.goal is None:
        return f"{step} To see what more rows would bring, use result.data_needs()."
    return step


def _shortfall(result: Tuned) -> str | None:
    return result.scores.decision.shortfall if result.scores.decision else None


def _learning_curve(result: Tuned) -> Any:
    """The result's `DataNeeds`, if a curve was measured. That class lies in a layer above this one."""
    needs = getattr(result, "needs", None)
    return needs if needs and needs.sizes else None
