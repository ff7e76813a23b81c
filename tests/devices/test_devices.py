"""What can be checked without an accelerator."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from autoreg.core import device
from autoreg.core.errors import InputError

ROOT = Path(__file__).parents[2]


def test_the_accelerator_tests_pass_on_the_second_device(with_second_device):
    elsewhere = ["tests/learners/torch/test_step.py", "tests/learners/torch/test_stack.py"]
    chosen = "accelerator and not (each_kind_of_target and not quantity)"  # stacks are slow here, so one is enough
    command = [sys.executable, "-m", "pytest", "-q", "-k", chosen, "tests/devices/test_on_accelerator.py"]
    done = subprocess.run(
        [*command, *elsewhere], cwd=ROOT, env=os.environ | with_second_device, capture_output=True, text=True
    )
    assert done.returncode == 0 and "skipped" not in done.stdout.splitlines()[-1], done.stdout + done.stderr


def test_only_one_module_names_an_accelerator():
    def names(node):
        text = getattr(node, "attr", None) or getattr(node, "module", None) or getattr(node, "name", None)
        text = node.value if isinstance(node, ast.Constant) else text
        return isinstance(text, str) and re.fullmatch(r"(torch\.|is_)?(cuda|cudnn|mps|xpu)(:\d*)?|CUDA_\w+", text)

    files = (ROOT / "autoreg").rglob("*.py")
    naming = [file for file in files if any(map(names, ast.walk(ast.parse(file.read_text(encoding="utf-8")))))]
    assert naming == [Path(device.__file__)]


@pytest.fixture
def machine(monkeypatch):
    """Makes torch report so many accelerators of a kind. Nothing can be computed on them."""

    def with_accelerators(kind, count):
        def empty(_, device):
            if device.type != "cpu" and (device.type != kind or (device.index or 0) >= count):
                raise RuntimeError("invalid device ordinal")
            return SimpleNamespace(
                device=torch.device(device.type, device.index or 0) if device.type == kind else device
            )

        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device(kind))
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: count)
        monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
        monkeypatch.setattr(torch, "empty", empty)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return with_accelerators


def test_the_default_is_every_visible_accelerator(machine):
    machine("cuda", 3)
    assert device.choose(None) == device.choose(None, home="cuda:0", most=-1) == ["cuda:0", "cuda:1", "cuda:2"]
    assert device.choose(None, most=2) == ["cuda:0", "cuda:1"]
    assert device.choose("cuda") == ["cuda:0"] and device.choose("cuda:2, cuda:1") == ["cuda:2", "cuda:1"]
    assert device.choose([torch.device("cuda:2"), "cpu"], most=1) == ["cuda:2", "cpu"]
    machine("mps", 1)
    assert device.choose(None) == ["mps:0"]
    machine("cuda", 0)  # a CUDA build on a machine with no GPU
    assert device.choose(None) == ["cpu"]


def test_a_model_on_another_gpu_trains_on_that_one(machine):
    machine("cuda", 3)
    home = torch.device("cuda:1")
    assert device.choose(None, home=home) == device.choose("cuda", home=home) == ["cuda:1"]
    assert device.choose("cuda:2", home=home) == ["cuda:2"]


@pytest.mark.parametrize("asked", [[], ["cuda:0", "cuda:7"], "gpu", 1.5])
def test_a_device_that_is_not_there_is_refused(asked, machine):
    machine("cuda", 2)
    with pytest.raises(InputError, match="leave it out"):
        device.choose(asked)


def test_a_new_process_is_shown_its_own_gpu(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert device.only("cuda:2") == {"CUDA_VISIBLE_DEVICES": "2"}
    assert device.in_place_of("cuda:2", "cuda:0") == ({"CUDA_VISIBLE_DEVICES": "2,1,0"}, "cuda:0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4, 5,GPU-ab")
    environment, name = device.in_place_of("cuda:2", "cuda:1")
    assert (environment, name) == ({"CUDA_VISIBLE_DEVICES": "4,GPU-ab,5"}, "cuda:1")
    assert device.in_place_of("cuda:2", "cpu") == ({}, "cuda:2")
    monkeypatch.setenv(*environment.popitem())  # as in that worker, when it starts a script
    assert device.only(name) == {"CUDA_VISIBLE_DEVICES": "GPU-ab"}


def test_cluster_workers_on_one_machine_claim_different_gpus(machine, monkeypatch, tmp_path):
    machine("cuda", 2)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(device, "_claims", [])
    monkeypatch.setattr(device, "_claim", device._claim.__wrapped__)  # each call is then as in a new process
    assert [device.claim(None) for _ in range(3)] == ["cuda:0", "cuda:1", f"cuda:{os.getpid() % 2}"]


@pytest.mark.parametrize(
    ("message", "misplaced"),
    [
        ("Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!", True),
        ("Input type (torch.cuda.FloatTensor) and weight type (torch.FloatTensor) should be the same", True),
        ("'lengths' argument should be a 1D CPU int64 tensor, but got 1D cuda:0 Long tensor", True),
        ("Expected x.is_cuda() to be true, but got false.", True),
        ("Input type (CPUByteType) and weight type (torch.FloatTensor) should be the same", False),
        ("\"addmm_impl_cpu_\" not implemented for 'Long'", False),
        ("mat1 and mat2 shapes cannot be multiplied (7x3 and 4x2)", False),
    ],
)
def test_errors_about_devices_are_told_from_others(message, misplaced, machine):
    machine("cuda", 1)
    assert device.is_misplaced(RuntimeError(message), "cpu") == misplaced
