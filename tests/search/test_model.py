"""The model of results, and the choices that rest on it, on curves whose truth is known."""

import math
import pickle

import numpy as np
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution

import autoreg
from autoreg.core.options import Options
from autoreg.learners.parameters import Parameter
from autoreg.search import gaussian_process as gp
from autoreg.search.model_sampler import ModelSampler
from autoreg.search.priors import Prior, Symptoms
from autoreg.search.space import build_space
from autoreg.search.stopping import should_stop
from autoreg.search.study import open_search_study
from autoreg.search.surrogate import Curves, Observation
from autoreg.search.winner import beats

EPOCHS = 30
TIME = np.arange(1, EPOCHS + 1) / EPOCHS
PLANE = build_space(
    {name: Parameter(0.5, (0.5,)) for name in "abc"}, {}, {name: FloatDistribution(0, 1) for name in "abc"}
)
NETWORK = build_space(
    {
        "lr_scale": Parameter(1.0, (0.1, 0.2, 0.3, 0.5, 1.0, 2.0, 3.0, 5.0, 10.0), log=True),
        "weight_decay": Parameter(0.01, (0.0, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0), log=True),
        "dropout_linear": Parameter(0.1, (0.0, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5)),
    },
    {},
    {},
)


def end_of(params):
    return 0.2 + (params["a"] - 0.9) ** 2 + (params["b"] - 0.15) ** 2


def honest(params):
    return (end_of(params) * (2 - TIME)).tolist()


def misleading(params):
    """The better it ends, the worse it starts."""
    return (end_of(params) * TIME + (4 - 2 * end_of(params)) * (1 - TIME)).tolist()


def search(train, trainings, symptoms=None, *, space=PLANE, seed=0, sign=1, epoch_seconds=None):
    """Run a study as a loop over run-and-report trials does. Gives its trials, the winner and the budget left."""
    options, timed = Options.of({"seed": seed}), epoch_seconds is not None
    with open_search_study(space, None, options, metric="loss", sign=sign, identity=dict) as study:
        price = epoch_seconds or (lambda params: 1)
        first = study.baseline()
        study.tell(first.number, train(first.params), attributes={"seconds": EPOCHS * price(first.params)})
        study.start_model(symptoms or Symptoms(), timed=timed)
        left = (trainings - 1) * EPOCHS * price(first.params)
        while asked := study.ask_within(left):
            (number, params), forecast = asked[0], pickle.loads(pickle.dumps(asked[1]))
            curve, each = train(params), price(params)
            ran = next((n for n in range(1, EPOCHS) if should_stop(forecast, curve[:n], left - n * each)), EPOCHS)
            left -= ran * each
            study.tell(number, curve[:ran], cut_short=ran < EPOCHS, attributes={"seconds": ran * each})
        return study.optuna_study.trials, study.optuna_study.trials[study.winner()], left


def test_the_slope_of_the_likelihood_matches_finite_differences():
    rng = np.random.default_rng(0)
    trial = np.repeat(np.arange(5), 3)
    points = gp.Points(rng.random((5, 2))[trial], np.tile([0, 0.4, 1], 5), trial, rng.normal(0, 0.05, 15))
    values, scales = rng.normal(0, 0.1, 15), gp.Scales(0.1, 0.03, 0.02, 1.5, 0.7, np.array([1.0, 2.0]))

    def likelihood(logs):
        fitted = gp.Posterior.of(points, values, gp.Scales.from_logs(logs))
        return (np.linalg.slogdet(fitted.inverse)[1] - (values - points.expected) @ fitted.weights) / 2

    steps = 1e-6 * np.eye(7)
    expected = [(likelihood(scales.logs() + step) - likelihood(scales.logs() - step)) / 2e-6 for step in steps]
    assert gp.likelihood_slope(points, values, scales) == pytest.approx(expected, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_five_trainings_go_on_many_short_looks_where_early_points_foretell_the_end(seed):
    trials, winner, left = search(honest, 5, seed=seed)
    assert len(trials) > 15 and 0 <= left < EPOCHS
    assert winner.value < 0.21


def test_under_a_falling_rate_a_slow_start_is_not_held_against_a_trial():
    trials, winner, left = search(misleading, 8, Symptoms(annealed=True))
    assert min(len(trial.intermediate_values) for trial in trials) > EPOCHS / 4
    assert winner.value < 0.3 and 0 <= left < EPOCHS


def test_it_learns_that_early_points_mislead():
    trials, winner, _ = search(misleading, 20)
    lengths = [len(trial.intermediate_values) for trial in trials]
    assert lengths[1] < EPOCHS / 4 < np.median(lengths[-5:])
    assert winner.value < 0.25


def test_a_hopeless_trial_stops_unless_nothing_else_could_use_its_budget():
    sampler = ModelSampler(PLANE, Symptoms(annealed=True), seed=0, timed=False)
    own = honest(PLANE.own)
    sampler.learn(Observation(params=PLANE.own, curve=own, finished=True))
    forecast = sampler.propose(4 * EPOCHS).forecast

    def stops(curve, left):
        return any(should_stop(forecast, curve[:n], left) for n in range(1, EPOCHS))

    assert stops([3 * each for each in own], 100) and stops([math.nan] * EPOCHS, 100)
    assert not stops([3 * each for each in own], EPOCHS - 1)
    assert not stops([0.95 * each for each in own], 100)


def first_choice(train_loss, steps=1000):
    val_loss = np.linspace(2, 1, EPOCHS).tolist()
    training = {"optimizer": "AdamW", "decoupled": True, "peak_lr": 1e-3, "last_lr": 0.0, "steps": steps}
    sampler = ModelSampler(NETWORK, Symptoms.of(val_loss, [train_loss], training), seed=0, timed=False)
    sampler.learn(Observation(params=NETWORK.own, curve=val_loss, finished=True))
    return sampler.propose(4 * EPOCHS).params


def test_the_baseline_s_curves_say_which_way_to_go():
    underfit, overfit = first_choice(train_loss=1.0), first_choice(train_loss=0.05)
    assert underfit["lr_scale"] > 1 and underfit["dropout_linear"] < 0.1 <= overfit["dropout_linear"]
    assert overfit["weight_decay"] > 0.01


def test_a_longer_training_needs_less_decay():
    assert first_choice(0.05, steps=30_000)["weight_decay"] <= first_choice(0.05)["weight_decay"] / 10


def test_the_user_s_settings_win_where_nothing_but_noise_differs():
    rng = np.random.default_rng(0)
    noise = 0.02 * rng.standard_normal(EPOCHS)
    trials, winner, _ = search(lambda _: (1 + noise + 0.003 * rng.standard_normal()).tolist(), 6)
    assert winner.number == 0 and min(trial.value for trial in trials) < winner.value


@pytest.mark.parametrize(("own", "other"), [(0.3, 0.294), (-0.9, -0.902)])
def test_a_small_gain_counts_only_where_the_baseline_does_not_overfit(own, other):
    baseline, trial = (Observation(params={}, curve=[each] * 9, finished=True) for each in (own, other))
    assert beats(trial, baseline, overfit=0.1) and not beats(trial, baseline, overfit=0.9)


def test_dear_settings_are_not_started_without_the_time_to_finish():
    trials, winner, left = search(honest, 6, epoch_seconds=lambda params: 0.1 * math.exp(params["a"]))
    assert left > -0.1 and trials[-1].state.name == "COMPLETE" and winner.value < 0.25


@pytest.mark.parametrize("shift", [-0.9, -50])
def test_scores_that_rise_choices_and_failures_are_modelled_too(shift):
    kinds = CategoricalDistribution(["fails", None, "good"])
    parameters = {"a": Parameter(0.5, (0.5,)), "kind": Parameter(None, (None,))}
    space = build_space(parameters, {}, {"a": FloatDistribution(0, 1), "kind": kinds})

    def train(params):
        end = {"fails": math.nan, None: 0.3, "good": 0.1}[params["kind"]] + 0.2 * abs(params["a"] - 0.7)
        return (shift + end * (2 - TIME)).tolist()

    _, winner, _ = search(train, 6, space=space, sign=-1)
    assert winner.params["kind"] == "good" and winner.value > -shift - 0.14


def test_trials_that_run_at_once_differ_and_a_small_space_ends():
    space = build_space({"a": Parameter(1, (1, 2, 3))}, {}, {})
    sampler, running = ModelSampler(space, Symptoms(), seed=0, timed=False), []
    sampler.learn(Observation(params=space.own, curve=[2, 1], finished=True))
    while plan := sampler.propose(running=running):
        running.append(plan.params)
    assert sorted(each["a"] for each in running) == [2, 3]


@pytest.mark.parametrize("searched", [FloatDistribution(0, 0.1), 0.05])
def test_a_space_that_excludes_the_user_s_better_settings_still_gives_a_winner(searched):
    def train():
        a, b = (autoreg.suggest(name, 0.9, FloatDistribution(0, 1)) for name in "ab")
        for loss in honest({"a": a, "b": b}):
            autoreg.log(val_loss=loss)

    result = autoreg.tune(train, n_trials=3, space={"a": searched, "b": 1.0}, progress=False)
    assert result.best_params["a"] <= 0.1 and result.best_params["b"] == 1.0


def test_a_validation_loss_that_rises_again_asks_for_other_remedies_than_a_gap():
    space = build_space(
        {
            "lr_scale": Parameter(1.0, (0.3, 0.5, 1.0, 2.0, 3.0, 5.0), log=True),
            "dropout_input": Parameter(0.0, (0.0, 0.02, 0.05, 0.1, 0.2)),
        },
        {},
        {},
    )
    falling, rising = 2 - TIME, 1 + 4 * (TIME - 0.5) ** 2
    gap, rebound = (Prior(space, Symptoms.of(each.tolist(), [0.1], {})).likeliest() for each in (falling, rising))
    assert gap["lr_scale"] > 1 and gap["dropout_input"] == 0
    assert rebound["lr_scale"] == 1 and rebound["dropout_input"] >= 0.05


def test_a_curve_that_merely_wavers_has_not_risen_again():
    wavering = 1 + 0.05 * (-1) ** np.arange(EPOCHS) + 0.02 * (TIME > 0.9)
    assert Symptoms.of(wavering.tolist(), [0.1], {}).rebound == 0


@pytest.mark.parametrize("by_last_point", [False, True])
def test_a_rise_counts_against_a_trial_only_where_the_last_point_is_the_score(by_last_point):
    own = (1 + 0.2 * (TIME - 0.5) ** 2).tolist()
    baseline = Observation(params={}, curve=own, finished=True, value=own[-1] if by_last_point else min(own))
    rising = [*own[:15], *np.linspace(1, 2, 12)]
    assert (Curves([baseline], EPOCHS).scaled(rising)[-1] > 0.1) == by_last_point


def test_one_lucky_score_among_poor_neighbours_promises_less_than_steady_ones():
    ends = {(3.0, 0.0): 1.03, (3.0, 0.01): 1.06, (3.0, 0.03): 0.93, (3.0, 0.1): 1.04, (5.0, 0.03): 1.25}
    ends |= {(2.0, 0.0): 0.97, (2.0, 0.01): 0.96, (2.0, 0.03): 0.96, (2.0, 0.1): 0.97}
    with open_search_study(NETWORK, None, Options(), metric="loss", sign=1, identity=dict) as study:
        study.tell(study.baseline().number, (2 - TIME).tolist())
        study.start_model(Symptoms(overfit=0.1, annealed=True, shrinkage=1.5), timed=False)
        numbers = {}
        for (rate, decay), end in ends.items():
            numbers[rate, decay] = study.ask_for(NETWORK.own | {"lr_scale": rate, "weight_decay": decay}).number
            study.tell(numbers[rate, decay], (end * (2 - TIME)).tolist())
        lucky, steady, poor = numbers[3.0, 0.03], numbers[2.0, 0.03], numbers[3.0, 0.1]
        assert study.winner() == lucky
        assert study.promises_more(steady, than=lucky) and not study.promises_more(lucky, than=steady)
        assert study.promises_more(poor, than=lucky) is None
