"""Tune a whole script, with one process for each trial, and then run it with the winner's settings.

    autoreg tune --trainings 5 --out tuned -- python examples/script.py
    AUTOREG_SETTINGS=tuned python examples/script.py

`autoreg.suggest` adds a setting of the script's own to the search.
"""

import torch
from optuna.distributions import FloatDistribution
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

import autoreg

torch.manual_seed(0)
digits = load_digits()
x, y = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32), torch.tensor(digits.target)
smoothing = autoreg.suggest("label_smoothing", 0.0, FloatDistribution(0, 0.2))

model = autoreg.prepare(nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 6 * 6, 10)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=1e-4)
for step in range(1, 201):
    model.train()
    rows = torch.randint(600, (50,))
    optimizer.zero_grad()
    F.cross_entropy(model(x[rows]), y[rows], label_smoothing=smoothing).backward()
    optimizer.step()
    if step % 20 == 0:
        with torch.no_grad():
            val_loss = F.cross_entropy(model.eval()(x[600:]), y[600:]).item()
        autoreg.log(val_loss=val_loss)
print(f"The validation loss is {val_loss:.4f}.")
