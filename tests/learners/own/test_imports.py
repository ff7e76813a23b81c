import subprocess
import sys


def test_a_trial_of_a_script_imports_none_of_the_search():
    code = "import sys, autoreg.learners.own.channel, autoreg.learners.own.models; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "torch" in loaded and not {"optuna", "scipy", "sklearn", "pandas"} & set(loaded)
