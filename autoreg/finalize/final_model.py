"""Refit the members and, given time, teach them what a larger blend says."""

import time
from functools import cache

from autoreg.finalize import trees
from autoreg.finalize.distil import distil
from autoreg.finalize.members import choose_members
from autoreg.finalize.refit import note_failures, refit
from autoreg.learners.runs import Run
from autoreg.search.candidate import Candidate
from autoreg.search.constants import HURRIED
from autoreg.search.loop import Search

_UNHURRIED = 0.9
"""A further teacher is worth having only if all still get this share of the time that they want."""
_MOST_FOR_DISTILLING, _MOST_FOR_TREES = 0.45, 0.4
"""Shares of the time for the finish."""
_TREES_OVERRUN = 0.15
"""Of the time for distilling."""


def finalize(search: Search, members: list[Candidate]) -> list[Run] | None:
    """The runs that make the returned model, or None if it is the members as they stand."""
    if search.interrupted:
        return None
    try:
        if len(teachers := _teachers(search)) > 1:
            return _distilled(search, teachers, len(members))
        runs = refit(search, members if search.options.refit else [], search.deadline)
    except KeyboardInterrupt:
        search.interrupted = True
        return None
    return [run for run in runs if run] if runs and all(runs) else None


def _teachers(search: Search) -> list[Candidate]:
    """The members, and as many more as there is time to refit, with enough left for distilling."""
    context, budget = search.context, search.budget
    if budget.teachers == 1 or not search.study.space.axes:
        return []
    teachers = choose_members(context, search.finalists, budget.teachers)
    return teachers[: search.resumption.settle("teachers", _how_many_have_time(search, teachers))]


def _how_many_have_time(search: Search, wanted: list[Candidate]) -> int:
    budget, teachers = search.budget, list(wanted)
    while len(teachers) >= search.options.ensemble and teachers:
        each = [search.refit_seconds(teacher) for teacher in teachers]
        needed = budget.side_by_side(each) + budget.distilling_seconds(each[0])
        share = _UNHURRIED if len(teachers) > max(2, search.options.ensemble) else HURRIED
        if share * needed < search.deadline - time.monotonic():
            return len(teachers)
        teachers.pop()
    return 0


def _distilled(search: Search, teachers: list[Candidate], count: int) -> list[Run] | None:
    context, seconds = search.context, search.deadline - time.monotonic()
    distilling = min(
        search.budget.distilling_seconds(search.refit_seconds(teachers[0])), _MOST_FOR_DISTILLING * seconds
    )
    size, deadline = trees.size_for(context, _MOST_FOR_TREES * seconds), search.deadline - distilling

    @cache
    def grown() -> trees.Trees | None:
        try:
            return size and trees.grow(context, teachers, size, deadline + _TREES_OVERRUN * distilling)
        except Exception as error:  # scikit-learn may refuse a fold, such as one whose rows all weigh nothing
            note_failures(search, "Fitting trees to distil from", [error])
            return None

    runs = refit(search, teachers, deadline, meanwhile=grown, taking=trees.likely_seconds(context, size) if size else 0)
    return distil(search, [run for run in runs if run], count, grown()) if all(runs[:count]) else None
