"""A study as plain data, and back in memory. Its storage, and so any password, is left behind."""

from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.samplers import RandomSampler
from optuna.trial import FrozenTrial, TrialState

from autoreg.storage.studies import open_study

_DISTRIBUTIONS = {each.__name__: each for each in (CategoricalDistribution, FloatDistribution, IntDistribution)}


def study_as_data(study: optuna.Study) -> dict[str, Any]:
    trials, distributions = [], []
    for trial in study.get_trials(deepcopy=False):
        params = {}
        for name, distribution in trial.distributions.items():
            if distribution not in distributions:
                distributions.append(distribution)
            params[name] = [distributions.index(distribution), distribution.to_internal_repr(trial.params[name])]
        trials.append(
            {
                "state": trial.state.name,
                "value": trial.value,
                "times": [trial.datetime_start, trial.datetime_complete],
                "params": params,
                "user_attrs": trial.user_attrs,
                "system_attrs": trial.system_attrs,
                "curve": trial.intermediate_values,
            }
        )
    return {
        "name": study.study_name,
        "direction": study.direction.name,
        "user_attrs": study.user_attrs,
        "distributions": [[type(each).__name__, vars(each)] for each in distributions],
        "trials": trials,
    }


def study_from_data(data: dict[str, Any]) -> optuna.Study:
    distributions = []
    for name, fields in data["distributions"]:
        # Not through the constructor, which would warn again of choices such as tuples.
        distributions.append(distribution := object.__new__(_DISTRIBUTIONS[name]))
        vars(distribution).update(fields)
    name, direction = data["name"], data["direction"]
    with open_study(None, name, identity=dict, direction=direction, sampler=RandomSampler(), pruner=None) as opened:
        study = opened.study
    for name, value in data["user_attrs"].items():
        study.set_user_attr(name, value)
    for number, trial in enumerate(data["trials"]):
        own = {name: distributions[place] for name, (place, _) in trial["params"].items()}
        params = {name: own[name].to_external_repr(value) for name, (_, value) in trial["params"].items()}
        study.add_trial(
            FrozenTrial(
                number=number,
                trial_id=number,
                state=TrialState[trial["state"]],
                value=trial["value"],
                datetime_start=trial["times"][0],
                datetime_complete=trial["times"][1],
                params=params,
                distributions=own,
                user_attrs=trial["user_attrs"],
                system_attrs=trial["system_attrs"],
                intermediate_values=trial["curve"],
            )
        )
    return study
