"""Real Dask and Ray on the loopback address. The workers have the second device, and the caller does not."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import joblib
import numpy as np
import pytest
import torch
from torch import nn

import autoreg


class Signed(nn.Module):
    """Leaves a file named for each kind of device that it trains on."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.layer = str(folder), nn.Linear(3, 2)

    def forward(self, x):
        if len(x) == 100 and torch.is_grad_enabled():
            Path(self.folder, x.device.type).touch()
        return self.layer(x)


def check_workers_use_their_device(folder, backend, **options):
    x = np.random.default_rng(0).normal(size=(600, 3)).astype(np.float32)
    model, data = Signed(folder), (x, x[:, 0] > 0)
    training = autoreg.Training(torch.optim.Adam, lr=0.05, batch_size=100, max_epochs=3)
    common = {"training": training, "n_trials": 1, "refit": False, "progress": False}
    with backend:
        there = autoreg.tune(model, data, **common, **options)
    assert [file.name for file in Path(folder).iterdir()] == ["second"]
    here = autoreg.tune(model, data, n_jobs=1, device="cpu", **common)
    np.testing.assert_allclose(there.predict_proba(x), here.predict_proba(x), atol=1e-4)


def test_a_dask_worker_picks_its_own_device(with_second_device, tmp_path):
    distributed = pytest.importorskip("distributed", reason="needs Dask")
    settings = {"host": "127.0.0.1", "dashboard_address": None, "n_workers": 1, "threads_per_worker": 1}
    with (
        mock.patch.dict(os.environ, with_second_device),
        distributed.LocalCluster(**settings) as cluster,
        distributed.Client(cluster),
    ):
        check_workers_use_their_device(tmp_path, joblib.parallel_config("dask"), device="second")


def test_a_ray_worker_picks_its_own_device(with_second_device, tmp_path):
    if importlib.util.find_spec("ray") is None:
        pytest.skip("needs Ray")
    # Ray reads these as it is imported, so it gets a process of its own. The first keeps it to the loopback address.
    settings = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    environment = os.environ | settings | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, __file__, tmp_path, with_second_device["PYTHONPATH"]]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def on_ray(folder, workers_path):
    import psutil
    import ray
    from ray.util.joblib import register_ray

    register_ray()
    # Its API server asks the clouds' metadata addresses where it is, even with usage statistics off. So does a TPU.
    with mock.patch("ray._private.node.Node.start_api_server"):
        ray.init(
            "local",
            num_cpus=2,
            num_gpus=0,
            resources={"TPU": 0},
            object_store_memory=80 << 20,
            include_dashboard=False,
        )
    try:
        sockets = [each for child in psutil.Process().children(True) for each in child.net_connections("tcp")]
        assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets} == {"127.0.0.1"}, sockets
        worker = {"runtime_env": {"env_vars": {"PYTHONPATH": workers_path}}}
        check_workers_use_their_device(folder, joblib.parallel_config("ray", ray_remote_args=worker), n_jobs=2)
    finally:
        ray.shutdown()


if __name__ == "__main__":
    on_ray(*sys.argv[1:])
