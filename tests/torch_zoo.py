"""Tiny models and data with a known rule, shared by the PyTorch tests."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import autoreg
from autoreg.core.options import Options
from autoreg.training.context import set_up
from autoreg.training.requests import TrainRequest

VOCABULARY, LENGTH = 12, 6


def table(rows=400, seed=0):
    """Three classes: the largest of the first three columns."""
    x = np.random.default_rng(seed).normal(size=(rows, 5)).astype(np.float32)
    return x, x[:, :3].argmax(1)


def images(rows=200):
    """Three classes: the brightest channel."""
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=rows)
    return (rng.normal(size=(rows, 3, 8, 8)) + np.eye(3)[y][:, :, None, None]).astype(np.float32), y


def tokens(rows=300, seed=0):
    """Three classes: the last token, modulo 3. No token is 0, which pads."""
    x = np.random.default_rng(seed).integers(1, VOCABULARY, size=(rows, LENGTH))
    return x, x[:, -1] % 3


def seeded(make, *args, **kwargs):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return make(*args, **kwargs)


def mlp(*end, outputs=3):
    return nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, outputs), *end)


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 8, 3, padding=1), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(128, 8), nn.ReLU(), nn.Linear(8, 3)),
    )


class Net(nn.Module):
    """As PyTorch's tutorials write one. `forward` may be replaced by any function of (self, x)."""

    def __init__(self):
        super().__init__()
        self.fc1, self.fc2, self.fc3 = nn.Linear(5, 16), nn.Linear(16, 8), nn.Linear(8, 3)

    def forward(self, x):
        return self.fc3(torch.tanh(self.fc2(F.relu(self.fc1(x)))))


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.relu = nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(inplace=True)
        self.conv1, self.bn1 = nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)
        self.conv2, self.bn2 = nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)
        self.fc = nn.Linear(4, 3)

    def forward(self, x):
        x = self.relu(self.stem(x))
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += x
        return self.fc(self.relu(out).mean((2, 3)))


class Recurrent(nn.Module):
    def __init__(self, layers=1, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 8, padding_idx=0)
        self.lstm, self.head = nn.LSTM(8, 8, layers, batch_first=True), nn.Linear(8, 3)
        self.lstm.dropout = dropout

    def forward(self, x):
        return self.head(self.lstm(self.embed(x))[1][0][-1])


class Transformer(nn.Module):
    def __init__(self, d_model=8, nhead=4, num_layers=2, dim_feedforward=16):
        super().__init__()
        self.embed, self.places = nn.Embedding(VOCABULARY, d_model), nn.Parameter(torch.zeros(LENGTH, d_model))
        layer = nn.TransformerEncoderLayer(d_model, nhead, dim_feedforward, dropout=0.1, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, num_layers, enable_nested_tensor=False)
        self.head = nn.Linear(d_model, 3)

    def forward(self, x):
        return self.head(self.encoder(self.embed(x) + self.places)[:, -1])


def tune(model, data, *, epochs=8, training=None, **options):
    """One quick trial beside the baseline."""
    training = autoreg.Training(**{"max_epochs": epochs, "lr": 0.02} | (training or {}))
    return autoreg.tune(model, data, training=training, **{"n_trials": 2, "n_jobs": 1, "progress": False} | options)


def context_of(model, data, **options):
    return set_up(model, data, Options.of({"n_jobs": 1} | options))


def train(context, epochs=1, **params):
    """A run with these parameters and otherwise as the user trains, and its exported model."""
    run = context.baseline(params=params)
    with context.workers():
        context.train([TrainRequest(run, epochs)])
        assert run.error is None, run.error
        return run, context.learner.export([run]).model


def accuracy(result, x, y):
    return (result.predict(x) == np.asarray(y)).mean()


def same_weights(model, state):
    return all(torch.equal(tensor, state[name]) for name, tensor in model.state_dict().items())
