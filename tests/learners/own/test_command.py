import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from autoreg.core.errors import InputError
from autoreg.learners.own.command import CommandRunner
from autoreg.learners.own.settings import Settings
from tests.learners.own.loops import go_on, manifest_with

IMPORTS = "from autoreg.learners.own.calls import log, prepare, suggest\n"
QUADRATIC = """
from optuna.distributions import FloatDistribution
a = suggest("a", 2.0, FloatDistribution(0, 9))
for epoch in range(3):
    log(val_loss=a * a + epoch)
print(a)
"""
LINGERS = """
import os, signal, subprocess, sys, time
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(200)"], start_new_session=True)
open("pids", "w").write(f"{os.getpid()} {child.pid}")
"""
RANKS = """
import json, os, torch
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
model = prepare(torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.ReLU(), torch.nn.Linear(4, 1)))
wrapped = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(wrapped.parameters(), 0.1)
try:
    for epoch in range(50):
        optimizer.zero_grad()
        (loss := wrapped(torch.ones(2, 3)).square().mean()).backward()
        optimizer.step()
        log(val_loss=loss)
finally:
    open("rank" + os.environ["RANK"], "w").write(f"{epoch} {model[0].out_features} {os.getpid()}")
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)

    def write(code, *launcher):
        Path("train.py").write_text(IMPORTS + code)
        return CommandRunner([sys.executable, *launcher, "train.py"])

    return write


def is_running(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_script_is_discovered_set_stopped_and_repeated(script):
    runner = script(QUADRATIC)
    first = runner.run(None, go_on)
    assert first.curve("val_loss") == [4, 5, 6] and first.discovery.own == {"a": 2.0} and first.error is None
    settings = Settings({"a": 3.0}, first.discovery)
    second = runner.run(settings, lambda point: point["val_loss"] == 10)
    assert second.curve("val_loss") == [9, 10] and second.stopped and second.error is None
    Path("result.json").write_text(manifest_with(settings))
    assert subprocess.check_output(runner.command, env=os.environ | {"AUTOREG_SETTINGS": "."}) == b"3.0\n"


def test_a_crash_keeps_its_traceback_and_a_mistake_is_refused(script):
    assert 'raise MemoryError("no room")' in script('raise MemoryError("no room")').run(None, go_on).error
    killed = script("import os\nlog(val_loss=1)\nos.kill(os.getpid(), 9)").run(None, go_on)
    assert "out of memory" in killed.error and killed.curve("val_loss") == [1]
    with pytest.raises(InputError, match="one number"):
        script("log(val_loss='low')").run(None, go_on)
    with pytest.raises(InputError, match="python train"):
        CommandRunner(["no-such-program"])


def test_no_process_outlives_a_run_that_ends_or_is_interrupted(script):
    def interrupt(point):
        raise KeyboardInterrupt

    assert script(LINGERS).run(None, go_on).error is None
    assert not any(map(is_running, Path("pids").read_text().split()))
    with pytest.raises(KeyboardInterrupt):
        script(LINGERS + "log(val_loss=1)").run(None, interrupt)
    assert not any(map(is_running, Path("pids").read_text().split()))


def test_a_script_that_hangs_ends_at_the_time_limit(script):
    outcome = script("import time; time.sleep(200)").run(None, go_on, seconds=0.2)
    assert outcome.stopped and outcome.error is None


def test_no_process_outlives_a_caller_that_is_killed(script):
    command = script(LINGERS + "time.sleep(200)").command
    code = f"from autoreg.learners.own.command import CommandRunner; CommandRunner({command}).run(None, bool)"
    with subprocess.Popen([sys.executable, "-c", code]) as caller:
        wait_until(lambda: Path("pids").exists() and Path("pids").read_text())
        caller.send_signal(signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, Path("pids").read_text().split())))


def test_under_torchrun_every_rank_has_the_settings_and_stops_at_the_same_log(script, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    runner = script(RANKS, "-m", "torch.distributed.run", "--nproc-per-node=2", *local)
    first = runner.run(None, go_on)
    assert first.error is None and len(first.points) == 50
    seen = []
    outcome = runner.run(Settings({"width": 2.0}, first.discovery), lambda point: seen.append(point) or len(seen) == 3)
    ranks = [Path(f"rank{rank}").read_text().split() for rank in (0, 1)]
    assert outcome.stopped and [each[:2] for each in ranks] == [["2", "8"]] * 2
    assert not any(is_running(each[2]) for each in ranks)


def test_the_digest_follows_imports_and_configuration_but_not_outputs_or_comments(script):
    script("import nets")
    runner = CommandRunner([sys.executable, "train.py", "--config=a.yaml", "--out", "scores.json"])
    digests = []
    for name, text in [
        ("nets.py", "a = 1"),
        ("scores.json", "1"),
        ("nets.py", "a = 1  # why"),
        ("nets.py", "a = 2"),
        ("a.yaml", "b"),
    ]:
        Path(name).write_text(text)
        digests.append(runner.digest())
    assert [digests.index(each) for each in digests] == [0, 0, 0, 3, 4]


def test_a_command_sees_only_the_device_that_it_is_given(script, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
    runner = script("import os\nlog(val_loss=int(os.environ['CUDA_VISIBLE_DEVICES']))")
    runner.device = "cuda:1"
    assert runner.run(None, go_on).curve("val_loss") == [7]
