import contextlib
import math
import subprocess
import sys
from functools import partial

import cloudpickle
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution

from autoreg.core.errors import InputError
from autoreg.learners.own.calls import log, prepare, suggest
from autoreg.learners.own.runner import FunctionRunner, check_baseline
from autoreg.learners.own.settings import Settings
from tests.learners.own.loops import go_on, mlp, run, same_weights, train


def test_outside_a_trial_the_calls_change_nothing():
    anything = object()
    assert prepare(anything) is anything and suggest("a", anything, None) is anything and log(val_loss="?") is None


def test_suggest_and_log_need_no_torch():
    code = """
import sys
from optuna.distributions import FloatDistribution
from autoreg.learners.own.calls import log, suggest
from autoreg.learners.own.runner import FunctionRunner
from autoreg.learners.own.settings import Settings

runner = FunctionRunner(lambda: log(val_loss=suggest("a", 2.0, FloatDistribution(0, 9)) ** 2))
first = runner.run(None, bool)
runner.digest()
print(first.points, runner.run(Settings({"a": 3}, first.discovery), bool).points, "torch" in sys.modules)
"""
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed.strip() == "[{'val_loss': 4.0}] [{'val_loss': 9.0}] False"


def test_a_run_stops_when_told_even_if_the_user_catches_the_exception():
    def stubborn():
        for epoch in range(5):
            with contextlib.suppress(Exception):
                log(val_loss=epoch)
        return mlp()

    for function in (stubborn, train):
        seen = []
        outcome = FunctionRunner(function).run(None, lambda point, seen=seen: seen.append(point) or len(seen) == 2)
        assert outcome.stopped and outcome.points == seen and len(seen) == 2
        assert outcome.model is None and outcome.error is None
    assert "dropout_linear" in outcome.discovery.own


def test_a_run_that_is_out_of_time_stops_at_its_next_step():
    outcome = FunctionRunner(train).run(None, go_on, seconds=0)
    assert outcome.stopped and not outcome.points


def test_the_users_failure_is_kept_but_the_callers_is_raised():
    def fails():
        log(val_loss=1)
        raise MemoryError("too large")

    outcome = FunctionRunner(fails).run(None, go_on)
    assert outcome.curve("val_loss") == [1] and "in fails" in outcome.error and "too large" in outcome.error
    with pytest.raises(ZeroDivisionError):
        FunctionRunner(train).run(None, lambda point: 1 / 0)


def test_a_runner_gives_the_same_run_after_pickling():
    runner, first = FunctionRunner(lambda: (train(), "history")), run(train)
    settings = Settings({"width": 2.0}, first.discovery)
    copy = cloudpickle.loads(cloudpickle.dumps(runner))
    assert same_weights(runner.run(settings, go_on).model, copy.run(settings, go_on).model)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: None, "ended without logging"),
        (lambda: log(val_los=1), "never logged 'val_loss'.*Did you mean 'val_los'"),
        (lambda: log(val_loss=math.nan), "nan from the first log"),
        (lambda: log(val_loss=[1, 2]), "one number for each name"),
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: prepare("mlp"), "takes an nn.Module"),
        (lambda: suggest("a", 1, (0, 2)), "Optuna distribution"),
        (lambda: suggest("a", len, CategoricalDistribution(["len"])), "cannot store"),
        (lambda: [suggest("a", own, FloatDistribution(0, 2)) for own in (1, 2)], "its own name"),
    ],
)
def test_bad_code_is_refused_after_one_run(function, message):
    with pytest.raises(InputError, match=message):
        check_baseline(FunctionRunner(function).run(None, go_on))


def test_a_loss_that_is_nan_only_at_first_is_accepted():
    outcome = run(lambda: [log(val_loss=value) for value in (math.nan, 1)])
    check_baseline(outcome)
    assert outcome.curve("val_loss")[1] == 1 and outcome.model is None


def test_the_digest_follows_the_code_and_not_its_runs_or_environment(monkeypatch):
    runner = FunctionRunner(partial(train, epochs=2))
    before = runner.digest()
    run(runner)
    monkeypatch.setenv("ANYTHING", "1")
    assert before == runner.digest() != FunctionRunner(partial(train, epochs=3)).digest()
