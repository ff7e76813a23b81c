import copy

import numpy as np
import pytest
import torch
from optuna.distributions import FloatDistribution
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge
from torch import nn
from torch.utils.data import Dataset

import autoreg
from autoreg.core.estimate import Estimate
from autoreg.core.intervals import Scored
from autoreg.core.metrics import resolve_metric
from autoreg.core.options import Options
from autoreg.core.target import Target
from autoreg.experiments.inputs import reconstructions
from autoreg.experiments.regularizers import Pair
from autoreg.experiments.uncertainty import mean_gain
from autoreg.training.context import set_up

QUIET = {"n_jobs": 1, "progress": False}
QUICK = autoreg.Training(lr=2e-2, max_epochs=6, batch_size=128)


def sparse(rows=300, features=30, seed=0):
    """One input matters, and the others invite overfitting."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, features)).astype(np.float32)
    return x, x[:, 0] + 0.3 * rng.normal(size=rows)


def network(n_features, hidden=32):
    return nn.Sequential(nn.Linear(n_features, hidden), nn.ReLU(), nn.Dropout(0.1), nn.Linear(hidden, 1))


@pytest.fixture(scope="module")
def u_curve():
    training = autoreg.Training(lr=1e-2, max_epochs=60, patience=None)
    return autoreg.sweep(network, sparse(200, 60), "l1", [0, 0.01, 1], training=training, **QUIET)


def test_a_sweep_finds_the_bottom_of_the_u(u_curve):
    none, some, much = u_curve.table.itertuples()
    assert u_curve.best == 0.01 and some.low < some.score < some.high
    assert none.behind_low > 0 and much.behind_low > 0 and some.behind == 0
    assert none.gap == pytest.approx(none.score - none.train_score) and none.gap > some.gap
    assert "The best l1 is 0.01" in str(u_curve) and "Clearly worse: 0, 1." in " ".join(u_curve.lead())


def test_a_sweep_keeps_and_plots_each_values_curves(u_curve, tmp_path):
    assert [[len(curves.val_loss) for curves in seeds] for seeds in u_curve.curves] == [[60] * 3] * 3
    first, second, _ = u_curve.curves[0]
    assert first.val_loss != second.val_loss
    assert u_curve.plot("gap").data[0].y == pytest.approx(np.subtract(first.val_loss, first.train_loss), rel=1e-5)
    assert u_curve.plot().data[1].y == pytest.approx(tuple(u_curve.table.score), rel=1e-5)
    assert "The best l1 is 0.01" in u_curve.report(tmp_path / "sweep.html").read_text()
    with pytest.raises(autoreg.InputError, match="'curves'"):
        u_curve.plot("curve")


def test_a_sweep_scores_the_validation_rows_as_a_plain_fit_does():
    parts = [sparse(60, seed=seed) for seed in range(3)]
    found = autoreg.sweep(Ridge(), autoreg.Data(*parts), "alpha", np.array([0.1, 1e3]), seeds=1, **QUIET)
    errors = [Ridge(alpha).fit(*parts[0]).predict(parts[1][0]) - parts[1][1] for alpha in (0.1, 1e3)]
    assert found.table.score.tolist() == pytest.approx(np.sqrt(np.mean(np.square(errors), axis=1)), rel=1e-4)


def test_patience_stops_that_many_epochs_after_the_best():
    training = autoreg.Training(lr=2e-2)
    table = autoreg.sweep(network, sparse(100), "patience", [2, 7], seeds=1, training=training, **QUIET).table
    assert (table.epochs - table.best_epoch).tolist() == [2, 7]


def test_a_sweep_is_repeatable_and_leaves_the_users_things_alone():
    model = network(30)
    weights, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    one, two = (autoreg.sweep(model, sparse(), "width", [0.5, 2], training=QUICK, **QUIET) for _ in range(2))
    assert one.table.score.tolist() == two.table.score.tolist()
    assert all(torch.equal(weights[name], value) for name, value in model.state_dict().items())
    assert torch.equal(state, torch.get_rng_state())


def test_a_value_that_diverges_spoils_only_its_own_row():
    training = autoreg.Training(torch.optim.SGD, max_epochs=3, batch_size=16)
    found = autoreg.sweep(network, sparse(), "lr", [1e9, 1e-2], training=training, **QUIET)
    assert found.best == 1e-2 and found.table.verdict[0] == "no model" and found.table.seeds.tolist() == [0, 3]
    assert "gave no model" in str(found) and len(found.plot().data[0].x) == 2
    with pytest.raises(autoreg.InputError, match="No run gave a model"):
        autoreg.sweep(network, sparse(), "lr", [1e9], training=training, **QUIET)


def test_a_timeout_still_gives_an_answer_and_says_so():
    endless = {"training": autoreg.Training(max_epochs=10**6, patience=None), "timeout": 0.5}
    for found in (
        autoreg.sweep(network, sparse(), "l1", [0, 0.01], **endless, **QUIET),
        autoreg.compare_regularizers(network, sparse(), **endless, **QUIET),
    ):
        assert found.table.score.notna().any() and "The timeout cut training short" in str(found)


@pytest.mark.parametrize(
    ("name", "values", "options", "message"),
    [
        ("weight_decy", [0], {}, "Did you mean 'weight_decay'"),
        ("dropout_conv", [0.1], {}, "no hidden conv layer"),
        ("dropout_linear", [0.1, 1.5], {}, "dropout_linear=1.5: it must be a number from 0 to 0.99"),
        ("hidden", [-4, 8], {}, "cannot try hidden=-4"),
        ("l1", [], {}, "at least one value"),
        ("l1", [0.1, 0.1], {}, "none twice"),
        ("l1", 0.1, {}, "must be a list"),
        ("l1", [0], {"seeds": 0}, "seeds must be"),
        ("l1", [0], {"space": {"lr": FloatDistribution(0.1, 1)}}, "only tune searches"),
        ("l1", [0], {"storage": "somewhere"}, "would do nothing in sweep"),
    ],
)
def test_mistakes_in_a_sweep_are_named(name, values, options, message):
    with pytest.raises(autoreg.InputError, match=message):
        autoreg.sweep(network, sparse(), name, values, **options, **QUIET)


@pytest.fixture(scope="module")
def parts():
    return sparse(100, 40), sparse(100, 40, seed=1), sparse(400, 40, seed=2)


@pytest.fixture(scope="module")
def ranking(parts):
    training = autoreg.Training(lr=2e-2, max_epochs=40, batch_size=50, patience=None)
    return autoreg.compare_regularizers(network, autoreg.Data(*parts), seeds=2, training=training, **QUIET)


def test_every_regulariser_is_ranked_and_l1_wins_where_most_inputs_are_noise(ranking):
    table = ranking.table.set_index("regularizer")
    alone = {"none", "weight_decay", "l1", "dropout", "batch_norm", "input_noise", "augmentation", "autoencoder"}
    assert set(table.index) == alone | {" + ".join(pair.names) for pair in ranking.pairs}
    assert len(ranking.pairs) == 3 and len({name for pair in ranking.pairs for name in pair.names}) == 3
    assert table.score.is_monotonic_increasing and table.score.nunique() == len(table)
    assert "l1" in ranking.best and table.gain_low["l1"] > 0
    assert table.gain.tolist() == pytest.approx((table.score["none"] - table.score).tolist())
    assert not any(ranking.settings["none"].values()) and "dropout_linear" in ranking.settings["none"]


def test_a_pair_is_both_strengths_against_the_better_one(ranking):
    score = ranking.table.set_index("regularizer").score
    for pair in ranking.pairs:
        both, (one, other) = " + ".join(pair.names), (ranking.settings[name] for name in pair.names)
        assert ranking.settings[both] == {name: one.get(name) or other.get(name, 0) for name in one | other}
        assert pair.gain.value == pytest.approx(score[list(pair.names)].min() - score[both])
    relations = [Pair(("a", "b"), Estimate(value, value - 1, value + 1)).relation for value in (2, 0.5, -2)]
    assert relations == ["complement", "unclear", "conflict"]


def test_scores_are_those_of_the_predictions_on_the_test_rows(ranking, parts):
    errors = ranking.predictions[ranking.best] - parts[2][1]
    assert errors.shape == (2, 400)
    assert ranking.table.score[0] == pytest.approx(np.sqrt((errors**2).mean(1)).mean())
    assert ranking.plot().data[0].x == pytest.approx(tuple(ranking.table.gain), rel=1e-5)


def test_verdicts_tell_overfitting_from_underfitting():
    x, y = sparse(300)
    labels = y + np.random.default_rng(1).normal(size=300) > 0
    training = autoreg.Training(lr=1e-2, max_epochs=50, patience=None)
    found = autoreg.sweep(network, (x, labels), "weight_decay", [0, 50], seeds=1, training=training, **QUIET)
    assert found.table.verdict.tolist() == ["overfits", "underfits"]


def test_own_treatments_change_the_inputs_but_not_the_users_array(parts, tmp_path):
    def first_column(x):
        x[:, 1:] = 0
        return x[:, :2]

    before = parts[0][0].copy()
    treatments = {"<b>first</b>": first_column, "pca": PCA(2), "rate": {"lr": [1e-9, 3e-2]}}
    found = autoreg.compare_regularizers(
        network,
        autoreg.Data(*parts),
        regularizers=[],
        treatments=treatments,
        training=autoreg.Training(lr=2e-2, max_epochs=20),
        **QUIET,
    )
    table = found.table.set_index("regularizer")
    assert table.score["<b>first</b>"] < 0.4 < 0.8 < table.score["pca"]
    assert table.strength["rate"] == "lr=0.03" and len(found.pairs) == 2  # two transforms make no pair
    assert np.array_equal(parts[0][0], before) and not hasattr(treatments["pca"], "components_")
    assert "<b>first" not in found.report(tmp_path / "ranking.html").read_text()


def test_workers_give_the_same_ranking(parts):
    options = {"regularizers": ["l1"], "treatments": {"first": lambda x: x[:, :2]}, "training": QUICK}
    one, two = (
        autoreg.compare_regularizers(network, autoreg.Data(*parts), n_jobs=n_jobs, **options) for n_jobs in (1, 2)
    )
    assert one.table.score.tolist() == pytest.approx(two.table.score.tolist())


def test_the_autoencoder_keeps_the_structure_and_drops_noise():
    rng = np.random.default_rng(0)
    clean = 100 + rng.normal(size=(800, 2)) @ rng.normal(size=(2, 12))
    noisy = clean + 0.3 * rng.normal(size=clean.shape)
    context = set_up(network, (noisy, clean[:, 0]), Options(n_jobs=1))
    _, rebuilt, _ = reconstructions(context)[-1]
    assert np.std(rebuilt - clean) < 0.75 * np.std(noisy - clean)


class Rows(Dataset):
    x, y = sparse(100, 4)

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        return self.x[row], self.y[row]


def test_what_cannot_act_is_left_out_with_the_reason():
    found = autoreg.compare_regularizers(nn.Linear(4, 1), Rows(), seeds=1, pairs=False, training=QUICK, **QUIET)
    assert {"dropout", "batch_norm"} <= found.left_out.keys() and "dropout is left out" in str(found)
    assert not found.left_out.keys() & set(found.table.regularizer)


def test_an_estimators_own_parameters_are_its_regularisers(parts):
    found = autoreg.compare_regularizers(Ridge(1e5), autoreg.Data(*parts), seeds=1, **QUIET)
    assert found.table.regularizer.tolist() == ["alpha", "none"] and found.table.gain_low[0] > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regularizers": ["dropuot"]}, "Did you mean 'dropout'"),
        ({"regularizers": []}, "nothing to compare"),
        ({"treatments": {"short": lambda x: x[:5]}}, "'short' cannot be used. It turned 300 rows into 5"),
        ({"treatments": {"odd": 3}}, "Pass a dict of parameters"),
        ({"treatments": {"odd": {"l1": [-1]}}}, "must be a number from 0"),
        ({"treatments": [np.abs]}, "must be a dict"),
    ],
)
def test_mistakes_in_a_comparison_are_named(options, message):
    with pytest.raises(autoreg.InputError, match=message):
        autoreg.compare_regularizers(network, sparse(), **options, **QUIET)


@pytest.mark.parametrize("seed_spread", [0.0, 0.3])
def test_a_gains_interval_covers_the_truth_whether_rows_or_seeds_are_the_noise(seed_spread):
    rng, metric, covered = np.random.default_rng(0), resolve_metric("mae", Target("regression")), []
    y, blocks = np.zeros(100), np.arange(100) % 10
    for _ in range(200):
        ours, theirs = (
            [Scored.of(metric, y, errors + rng.normal(0, seed_spread), blocks) for _ in range(3)]
            for errors in (rng.normal(10, 1, 100), rng.normal(11, 1, 100))
        )
        gain = mean_gain(ours, theirs)
        covered.append(gain.low < 1 < gain.high)
    assert 0.89 < np.mean(covered) < 0.99
