"""`"mlp"`: the built-in network for tables."""

from torch import nn


def mlp(n_features: int, n_outputs: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Linear(n_features, 128), nn.SiLU(), nn.Dropout(0.1)),
        *(nn.Linear(128, 128), nn.SiLU(), nn.Dropout(0.1)),
        nn.Linear(128, n_outputs),
    )
