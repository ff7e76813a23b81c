"""The schedule and the budget, on curves that are written down. Nothing is trained."""

import math
from dataclasses import replace

import numpy as np
import pytest

from autoreg.search import schedule
from autoreg.search.budget import Budget
from autoreg.search.schedule import Allowance, Baseline, Rung, Standing

UNTIMED = Budget(rows=2000, max_epochs=100, guessed_epoch_seconds=0.1)
TIMED = replace(UNTIMED, seconds=100)


def standing(number, curve, **more):
    return Standing(number=number, curve=list(curve), objective=min(curve), **more)


def falling(floor, pace=8, epochs=100):
    return (floor + np.exp(-np.arange(epochs) / pace)).tolist()


def test_a_bracket_finds_the_best_curve_in_a_fraction_of_the_epochs():
    curves = dict(enumerate(falling(floor) for floor in np.random.default_rng(0).permutation(18) / 10))
    trained, alive, complete = {}, set(curves), []
    for rung in schedule.rungs(UNTIMED, 18, is_first=True):
        trained |= dict.fromkeys(alive, rung.epochs)
        trials = [standing(number, curves[number][: rung.epochs]) for number in alive]
        complete += schedule.completed(rung, trials, UNTIMED, math.inf)
        alive -= {*complete, *(schedule.beaten(trials, rung.keep) if rung.then == "halve" else ())}
    assert not alive and sorted(round(min(curves[number]), 1) for number in complete) == [0, 0.1]
    assert sorted(trained.values()) == [12] * 12 + [36] * 4 + [100] * 2


def test_a_first_bracket_keeps_enough_trials_for_a_blend():
    budget = replace(TIMED, can_distil=True)
    assert [schedule.rungs(budget, 18, is_first=first)[-2].keep for first in (True, False)] == [6, 2]


def test_halving_spares_the_best_the_promising_and_an_earlier_winner():
    trials = [
        standing(1, [1.0] * 4),
        standing(2, [3, 2, 1.5, 1.1]),
        standing(3, [1.05] * 4),
        standing(4, [5] * 4, protected=True),
        standing(5, [6] * 4, stopped=True),
    ]
    assert schedule.beaten(trials, keep=1) == [3]


def test_only_a_leader_that_reached_the_last_epoch_trains_on():
    budget = replace(UNTIMED, max_epochs=4, may_train_on=True)
    rungs = schedule.rungs(budget, 2, is_first=True)
    assert [(rung.epochs, rung.then) for rung in rungs] == [(4, "keep leaders"), (8, "keep leaders"), (16, "end")]
    trials = [standing(1, [4, 3, 2, 1]), standing(2, [2] * 4), standing(3, [1] * 3)]
    assert schedule.completed(rungs[0], trials, budget, math.inf) == [2, 3]
    assert schedule.completed(rungs[0], trials, budget, 0.5) == [1, 2, 3]


@pytest.mark.parametrize(
    ("budget", "seconds", "is_first", "size"),
    [
        (UNTIMED, math.inf, True, 18),
        (replace(UNTIMED, n_trials=8, trials_begun=1), math.inf, True, 7),
        (replace(UNTIMED, state_bytes=1 << 30), math.inf, True, 4),
        (replace(UNTIMED, one_by_one=2), math.inf, True, 2),
        (TIMED, 43, True, 10),
        (replace(TIMED, timed_epoch_seconds=0.2), 43, False, 5),
        (replace(TIMED, workers=4), 10, False, 8),
        (TIMED, 1, True, 1),
        (TIMED, 1, False, 0),
    ],
)
def test_a_bracket_is_as_large_as_trials_time_and_memory_allow(budget, seconds, is_first, size):
    assert schedule.bracket_size(budget, seconds, is_first=is_first) == size


def test_the_baseline_shares_the_time_only_while_it_can_finish():
    def allowance(budget, baseline, in_step=False, share=0.1):
        rung = Rung(5, share, "halve")
        return schedule.baseline_allowance(budget, baseline, rung, 10, until_deadline=100, in_step=in_step)

    quick, slow = Baseline(10, 10, 1.0, 10), Baseline(10, 10, 10.0, 10)
    assert allowance(TIMED, quick) == Allowance(100, 2)
    assert allowance(TIMED, quick, share=1).seconds == pytest.approx(1.2 * 6)  # all it needs, in the last rung
    assert allowance(TIMED, slow).epochs == 0
    assert allowance(TIMED, slow._replace(best_epoch=4)) == Allowance(100, 2)
    assert allowance(TIMED, slow, in_step=True) == Allowance(15, 10)
    assert allowance(replace(TIMED, guessed_epoch_seconds=5), Baseline(0, 0, 0, 10)) == Allowance(1, 0.2, 1)


def test_the_search_leaves_the_refit_what_it_needs_and_no_more():
    assert [TIMED.reserved_seconds(refits) for refits in ([], [5], [500])] == [40, 6, 40]
    assert replace(TIMED, can_distil=True).reserved_seconds([2]) == 8 * 2 + 3
    assert replace(TIMED, has_epochs=False, max_epochs=3, guessed_epoch_seconds=50).reserved_seconds([]) == 0
    assert replace(TIMED, refit=False).reserved_seconds([5]) == UNTIMED.reserved_seconds([5]) == 0


@pytest.mark.parametrize(
    ("objectives", "ends"), [([1], False), ([1, 0.9], False), ([1, 0.995], True), ([5, 4, 3, 2, 1], True)]
)
def test_without_a_budget_it_ends_when_a_bracket_gains_little(objectives, ends):
    assert schedule.has_converged(UNTIMED, objectives) == ends


def test_a_further_fold_takes_as_many_finalists_as_fit_but_never_too_few():
    assert [schedule.rivals_for_fold(TIMED, [1] * 6, seconds) for seconds in (10, 4.5, 2.5)] == [6, 4, 0]


def stopped_at(curve, others, annealed):
    ends = range(1, len(curve) + 1)
    return next((n for n in ends if schedule.should_stop(curve[:n], others, length=30, annealed=annealed)), None)


@pytest.mark.parametrize("annealed", [False, True])
def test_a_trial_far_behind_stops_early_and_a_leader_never(annealed):
    own = falling(0.5, 3, 30)
    assert stopped_at(falling(2, 3, 30), [own], annealed) == (8 if annealed else 3)
    assert stopped_at(falling(0.4, 3, 30), [own], annealed) is None
    assert stopped_at(own, [[], [math.nan]], annealed) is None


def test_under_a_falling_rate_a_trial_may_trail_until_the_last_third():
    own = falling(0.5, 5, 30)
    late = np.minimum(falling(0.75, 5, 30), np.linspace(2, 0.3, 30)).tolist()
    assert min(late[:20]) > own[19] and min(late) < min(own)
    assert stopped_at(late, [own], annealed=True) is None
    assert stopped_at(late, [own], annealed=False) < 20


def test_a_search_does_not_end_for_further_folds_that_it_has_no_time_for():
    finalists = [10.0, 10.0, 10.0]
    assert [schedule.must_check_now(TIMED, finalists, left) for left in (500, 50, 20)] == [False, True, False]
