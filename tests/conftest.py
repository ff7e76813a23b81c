import os

import numpy as np
import pytest


@pytest.fixture
def postgres_url():
    """The URL of a PostgreSQL server that tests may create databases in."""
    url = os.environ.get("AUTOREG_TEST_POSTGRES")
    if not url:
        pytest.skip("needs PostgreSQL: set AUTOREG_TEST_POSTGRES to the URL that `.ci/postgres start DIR` prints")
    pytest.importorskip("psycopg")
    return url


@pytest.fixture(scope="session")
def rings():
    """Rows that a small network learns in a few epochs, with some noise in the labels."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(700, 6)).astype(np.float32)
    return x, (x[:, 0] ** 2 + x[:, 1] ** 2 + rng.normal(0, 0.3, len(x)) > 1.4).astype(np.int64)


@pytest.fixture
def network():
    """A fresh network for `rings`, with the same weights each time."""
    import torch
    from torch import nn

    with torch.random.fork_rng():
        torch.manual_seed(0)
        hidden = [nn.Linear(6, 24), nn.ReLU(), nn.Dropout(0.3), nn.Linear(24, 24), nn.ReLU(), nn.Dropout(0.3)]
        return nn.Sequential(*hidden, nn.Linear(24, 2))


@pytest.fixture(params=["cpu", "accelerator"])
def device(request):
    import torch

    if request.param == "cpu":
        return "cpu"
    if not torch.accelerator.is_available():
        pytest.skip("needs an accelerator; tests/devices runs this on the second device")
    return torch.accelerator.current_accelerator().type
