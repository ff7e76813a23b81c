"""A baseline outside the user's space is no candidate, in any version of Optuna."""

import optuna
import pytest
from optuna.distributions import FloatDistribution
from sklearn.linear_model import LogisticRegression

import autoreg


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_the_best_trial_is_within_the_space_and_a_sampler_that_models_constraints_runs(rings):
    x, _ = rings
    space, sampler = (
        {"C": FloatDistribution(1e-5, 1e-4, log=True)},
        optuna.samplers.GPSampler(seed=0, n_startup_trials=2),
    )
    options = {"space": space, "sampler": sampler, "n_trials": 4, "n_jobs": 1, "progress": False}
    study = autoreg.tune(LogisticRegression(), (x, x[:, 0] > 0), **options).study
    baseline, *others = study.trials
    assert baseline.value < min(trial.value for trial in others) == study.best_value
    assert study.best_trials == [study.best_trial]
