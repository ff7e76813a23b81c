import pickle
import time

import optuna
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from autoreg import InputError, RefiningGrid
from autoreg.storage.studies import open_study

SPACE = {
    "fixed": FloatDistribution(0.5, 0.5),
    "decay": FloatDistribution(1e-4, 1, log=True),
    "depth": IntDistribution(0, 20),
    "act": CategoricalDistribution(["relu", None]),
}


def loss(params):
    return abs(params["decay"] - 0.02) + abs(params["depth"] - 7) + (params["act"] == "relu")


def near_21(trial):
    return abs(trial.suggest_float("x", 0, 100) - 21)


def optimized(objective, points=3, depth=3, n_jobs=1, **options):
    study = optuna.create_study(sampler=RefiningGrid(points, depth), **options)
    study.optimize(objective, n_trials=500, n_jobs=n_jobs, catch=ZeroDivisionError)
    return study


def tried(study, name="x"):
    return [trial.params[name] for trial in study.trials if name in trial.params]


PATH_TO_21 = [0, 50, 100, 12.5, 25, 37.5, 18.75, 31.25]


@pytest.mark.parametrize(("direction", "sign"), [("minimize", 1), ("maximize", -1)])
def test_it_zooms_in_and_stops(direction, sign):
    study = optimized(lambda trial: sign * near_21(trial), direction=direction)
    assert tried(study) == PATH_TO_21 and len(study.trials) == 8
    assert study.best_params == {"x": 18.75}


def test_a_level_lies_strictly_between_the_neighbours_and_skips_the_best():
    study = optimized(lambda trial: abs(trial.suggest_float("x", 0, 10_000) - 5000), points=5, depth=2)
    assert [round(x) for x in tried(study)] == [0, 2500, 5000, 7500, 10_000, 3333, 4167, 5833, 6667]


def test_a_log_range_is_split_on_its_own_scale():
    study = optimized(lambda trial: abs(trial.suggest_float("x", 1e-5, 1e-1, log=True) - 1e-3) ** 0.5, depth=2)
    assert tried(study) == pytest.approx([1e-5, 1e-3, 1e-1, 1e-4, 1e-2])


@pytest.mark.parametrize(
    ("distribution", "target"),
    [
        (IntDistribution(0, 100), 21),
        (IntDistribution(0, 1), 1),
        (IntDistribution(3, 99, step=4), 99),
        (IntDistribution(1, 1024, log=True), 3),
        (FloatDistribution(0.1, 0.9, step=0.1), 0.3),
        (FloatDistribution(-1, 1), 0),
    ],
)
def test_a_deep_grid_reaches_the_optimum_without_repeats(distribution, target):
    study = optimized(lambda trial: abs(trial._suggest("x", distribution) - target), depth=9)
    assert study.best_params["x"] == pytest.approx(target)
    assert len({round(x, 9) for x in tried(study)}) == len(study.trials) <= study.sampler.size({"x": distribution})


def test_conditional_parameters_are_tried_only_where_they_are_asked_for():
    def objective(trial):
        return near_21(trial) if trial.suggest_categorical("kind", ["off", "on"]) == "on" else 90

    study = optimized(objective)
    assert tried(study) == PATH_TO_21 and tried(study, "kind").count("off") == 1


def test_failed_and_pruned_points_count_as_tried_but_do_not_win():
    def objective(trial):
        value = near_21(trial)
        if trial.params["x"] == 0:
            trial.report(-1, 0)
            raise optuna.TrialPruned
        return value / (trial.params["x"] != 100)

    assert tried(optimized(objective, depth=2)) == [0, 50, 100, 25, 75]
    assert tried(optimized(lambda trial: near_21(trial) / 0)) == [0, 50, 100]


def test_pruned_trials_lead_when_none_completed_whatever_the_pruner():
    def objective(trial):
        trial.report(near_21(trial), 0)
        raise optuna.TrialPruned

    assert tried(optimized(objective, pruner=optuna.pruners.HyperbandPruner(1, 9))) == PATH_TO_21


def test_threads_wait_for_their_level():
    def objective(trial):
        value = near_21(trial)
        time.sleep(0.002 * (trial.number % 3))
        return value

    assert sorted(tried(optimized(objective, n_jobs=4))) == sorted(PATH_TO_21)


def test_it_resumes_past_a_dead_trial_and_trains_nothing_once_done(tmp_path):
    url = f"sqlite:///{tmp_path}/grid.db"
    first = optuna.create_study(storage=url, study_name="s", sampler=RefiningGrid(3, 3))
    first.optimize(near_21, n_trials=4)
    near_21(first.ask())
    for _ in range(2):
        study = optimized(near_21, storage=url, study_name="s", load_if_exists=True)
        completed = study.get_trials(states=[TrialState.COMPLETE])
        assert sorted(trial.params["x"] for trial in completed) == sorted(PATH_TO_21)
    assert len(study.trials) == 10


def test_waves_of_ask_and_tell_follow_remaining_and_ignore_the_baseline():
    grid = pickle.loads(pickle.dumps(RefiningGrid(3, 3)))
    study = optuna.create_study(sampler=grid)
    study.enqueue_trial({"decay": 1.0, "depth": 20, "act": "relu"}, user_attrs={"baseline": True})
    study.tell(study.ask(SPACE), -1)
    waves = []
    while wave := grid.remaining(study, SPACE):
        trials = [study.ask(SPACE) for _ in wave]
        assert [trial.params for trial in trials] == wave
        for trial in reversed(trials):
            study.tell(trial, loss(trial.params))
        waves.append(wave)
    assert [len(wave) for wave in waves] == [18, 8, 8] and grid.size(SPACE) == 36
    assert {point["depth"] for point in waves[1]} == {5, 10, 15}
    assert {point["act"] for point in waves[2]} == {None}
    with pytest.raises(InputError, match="grid is done"):
        study.ask(SPACE)


@pytest.mark.parametrize("space", [{}, {"fixed": SPACE["fixed"]}])
def test_a_space_with_nothing_to_search_is_one_point(space):
    grid = RefiningGrid(3, 3)
    study = optuna.create_study(sampler=grid)
    assert grid.size(space) == len(grid.remaining(study, space)) == 1
    study.tell(study.ask(space), 0)
    assert grid.remaining(study, space) == []


def test_an_orphans_point_is_still_to_be_tried(tmp_path):
    grid, space = RefiningGrid(3, 1), {"x": FloatDistribution(0, 100)}
    options = {"identity": dict, "direction": "minimize", "sampler": grid, "pruner": None}
    with open_study(tmp_path, None, **options) as opened:
        opened.study.tell(opened.study.ask(space), 1)
        opened.study.ask(space)
    with open_study(tmp_path, None, **options) as opened:
        assert grid.remaining(opened.study, space) == [{"x": 50}, {"x": 100}]


def test_a_grid_over_budget_is_refused_with_its_count():
    with pytest.raises(InputError, match="36 trials, but the budget is 20"):
        RefiningGrid(3, 3).check_budget(SPACE, 20)
    study = optuna.create_study(sampler=RefiningGrid(5, 1, max_trials=100))
    with pytest.raises(InputError, match="125 trials"):
        study.optimize(lambda trial: sum(trial.suggest_float(name, 0, 1) for name in "abc"))


@pytest.mark.parametrize(("points", "depth"), [(1, 1), (3, 0), (2.5, 1), (3, True), (10**9, 1)])
def test_bad_arguments_are_refused(points, depth):
    with pytest.raises(InputError):
        RefiningGrid(points, depth)
