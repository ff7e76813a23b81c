import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import autoreg

EXAMPLES = Path(__file__).parents[3] / "examples"


def run(name):
    with torch.random.fork_rng():
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def assert_reloaded(names):
    winner, reloaded = (each.cpu().state_dict() for each in (names["result"].model, names["reloaded"]))
    assert all(torch.equal(winner[name], reloaded[name]) for name in winner)
    assert names["result"].gain.value > 0


def test_plain_loop(capsys):
    result = run("plain_loop.py")["result"]
    assert result.gain.value > 0 and f"loss of {result.score.value:.4f}." in capsys.readouterr().out


def test_script(tmp_path):
    command = [sys.executable, str(EXAMPLES / "script.py")]
    result = autoreg.tune(command, trainings=2, space={"lr_scale": 2, "width": 0.5, "depth": autoreg.OFF})
    printed = subprocess.check_output(command, env=os.environ | {"AUTOREG_SETTINGS": str(result.save(tmp_path))})
    assert result.record.winner == 1 and f"is {result.score.value:.4f}." in printed.decode()


@pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
def test_lightning_module():
    pytest.importorskip("lightning")
    assert_reloaded(run("lightning_module.py"))


@pytest.mark.skipif(os.environ.get("CI") != "true", reason="it downloads a model")
def test_minilm_trainer():
    assert_reloaded(run("minilm_trainer.py"))
