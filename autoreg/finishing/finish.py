"""Refit the members and, given time, teach them what a larger blend says."""

import time
from functools import cache, partial

from autoreg.finishing import trees
from autoreg.finishing.members import choose_members
from autoreg.finishing.refit import refit
from autoreg.finishing.teaching import teach
from autoreg.learners.protocol import Run
from autoreg.search.budget import HURRIED, refit_seconds
from autoreg.search.candidate import Candidate
from autoreg.search.halving import Search

_LESSON_SHARE, _TREES_SHARE = 0.45, 0.7
"""At most, of the time for the finish and of the time for the refits."""


def finish(search: Search, members: list[Candidate]) -> list[Run] | None:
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
    """The members, and as many more as there is time to refit, with enough left for the lesson."""
    bench, budget = search.bench, search.budget
    if budget.teachers == 1 or len(search.finalists) == 1:
        return []
    teachers = choose_members(bench, search.finalists, budget.teachers)
    while len(teachers) >= search.options.ensemble and teachers:
        each = [refit_seconds(bench, teacher) for teacher in teachers]
        needed = max(sum(each) / bench.crew.hands, *each) + budget.lesson_seconds(each[0])
        if HURRIED * needed < search.deadline - time.monotonic():
            return teachers
        teachers.pop()
    return []


def _distilled(search: Search, teachers: list[Candidate], count: int) -> list[Run] | None:
    bench, seconds = search.bench, search.deadline - time.monotonic()
    lesson = min(search.budget.lesson_seconds(refit_seconds(bench, teachers[0])), _LESSON_SHARE * seconds)
    allowed = _TREES_SHARE * (seconds - lesson) if search.budget.timed else seconds
    grown = cache(partial(trees.grow, bench, teachers, allowed))
    taking = min(allowed, trees.likely_seconds(bench)) if trees.are_worth_trying(bench, allowed) else 0
    runs = refit(
        search, teachers, search.deadline - (lesson if search.budget.timed else 0), meanwhile=grown, taking=taking
    )
    if not all(runs[:count]):
        return None
    return teach(search, [run for run in runs if run], count, grown())
