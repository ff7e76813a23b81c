"""A stacked autoencoder (Hinton and Salakhutdinov, 2006). It trains like any other builder's model."""

from torch import nn

_WIDEST = 256


def autoencoder(n_features: int, code: float = 0.5) -> nn.Module:
    """Two layers down to a code, whose size is the share `code` of the inputs, and two layers back."""
    hidden = min(max(2 * n_features, 32), _WIDEST)
    narrow = max(1, int(code * min(n_features, _WIDEST)))
    return nn.Sequential(
        *(nn.Linear(n_features, hidden), nn.SiLU(), nn.Linear(hidden, narrow)),
        *(nn.Linear(narrow, hidden), nn.SiLU(), nn.Linear(hidden, n_features)),
    )
