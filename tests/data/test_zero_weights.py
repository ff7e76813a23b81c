"""Rows of weight 0 change nothing."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.utils.data import Dataset, IterableDataset

import autoreg
from autoreg import Data, Training

QUICK = {"n_trials": 2, "n_jobs": 1, "progress": False}
SHORT = {"training": Training(max_epochs=3)}
rng = np.random.default_rng(0)
X, WEIGHT = rng.normal(size=(600, 4)).astype(np.float32), rng.integers(3, size=600)
KEPT = WEIGHT > 0


def normed():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))


@pytest.mark.parametrize(("model", "options"), [("mlp", SHORT), (RandomForestRegressor(5), {})])
def test_a_table_gives_the_result_that_it_would_without_them(model, options):
    table = pd.DataFrame(X).add_prefix("c").assign(y=X[:, 0].astype(float), ward="east", w=WEIGHT)
    table.loc[~KEPT, ["c1", "y", "ward"]] = 1e4, -1e6, "closed"
    whole, without = (
        autoreg.tune(model, Data(rows, target="y", weight="w"), **QUICK, **options) for rows in (table, table[KEPT])
    )
    assert whole.score == without.score and whole.record.split == without.record.split
    assert whole.predict(table[KEPT]).tolist() == without.predict(table[KEPT]).tolist()


def test_a_class_that_only_they_have_is_no_class():
    y = np.where(KEPT, X[:, 0] > 0, 2)
    assert autoreg.tune(LogisticRegression(), Data((X, y), weight=WEIGHT), **QUICK).classes.tolist() == [0, 1]


class Items(Dataset):
    def __init__(self, spoilt):
        self.x = torch.as_tensor(np.where(KEPT[:, None], X, X + spoilt))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + 0.01 * torch.randn(4), self.x[index, 0]


class Streamed(IterableDataset):
    def __init__(self, spoilt):
        self.x = Items(spoilt).x

    def __iter__(self):
        return zip(self.x, self.x[:, 0], strict=True)


@pytest.mark.parametrize("dataset", [Items, Streamed])
def test_what_they_hold_in_a_dataset_does_not_reach_a_batch_norm(dataset):
    clean, spoilt = (autoreg.tune(normed(), Data(dataset(by), weight=WEIGHT), **QUICK, **SHORT) for by in (0, 1000))
    assert clean.predict(X).tolist() == spoilt.predict(X).tolist()
