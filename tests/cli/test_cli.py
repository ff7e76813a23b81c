import io
import json
import re
import signal
import subprocess
import sys
import urllib.request

import numpy as np
import pandas as pd
import pytest

import autoreg
from autoreg.cli.main import main
from autoreg.cli.output import as_json
from autoreg.cli.predictions import as_csv
from autoreg.cli.settings import with_flags
from autoreg.report.commands import advising_commands

QUICK = ["--n-jobs", "1", "--max-epochs", "3"]


def table(rows=400, seed=0):
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(2, rows)).round(4)
    columns = {"key": [f"{i:05}" for i in range(rows)], "a": a, "b": b, "town": rng.choice(["Oslo", "Bern"], rows)}
    return pd.DataFrame(columns | {"y": np.where(a + b > 0, "=yes", "no")})


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("cli")
    table().to_csv(home / "train.csv", index=False)
    table(30, seed=1).drop(columns="y").to_csv(home / "new.csv", index=False)
    flags = ["--target", "y", "--id", "key", "--n-trials", "3", "--storage", str(home / "study"), *QUICK]
    assert main(["tune", str(home / "train.csv"), *flags, "--out", str(home / "run")]) == 0
    return home


@pytest.fixture
def call(home, capsys, monkeypatch):
    monkeypatch.chdir(home)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def call(line, *more):
        capsys.readouterr()
        return main([*line.split(), *more]), *capsys.readouterr()

    return call


def test_tune_prints_only_json_and_saves_what_it_printed(call, home):
    (home / "chatty.py").write_text(
        "from torch import nn\n"
        "def build(n_features, n_outputs, hidden=4):\n"
        "    print('building')\n"
        "    return nn.Sequential(nn.Linear(n_features, hidden), nn.ReLU(), nn.Linear(hidden, n_outputs))\n"
    )
    flags = "--model chatty:build --metric f1 --positive =yes --space hidden=[6,7] --space lr={low=0.01,high=0.02}"
    code, out, err = call(f"tune train.csv --target y --n-trials 3 --out own --json {flags}", *QUICK)
    said, saved = strict(out), autoreg.load("own")

    assert code == 0 and "building" in err
    for name in ("score", "baseline", "gain"):
        assert autoreg.Estimate(**said[name]) == getattr(saved, name)
    assert said["best_params"] == saved.best_params
    assert said["best_params"]["hidden"] in (6, 7) and 0.01 <= said["best_params"]["lr"] <= 0.02
    assert [each["code"] for each in said["findings"]] == [each.code for each in saved.findings]


def test_json_is_strict():
    said = strict(as_json({"gain": autoreg.Estimate(np.float32(0.5), -np.inf, np.nan), 1: np.arange(2)}))
    assert said == {"gain": {"value": 0.5, "low": None, "high": None, "level": 0.95}, "1": [0, 1]}


def test_predict_carries_ids_as_written_and_is_safe_in_a_spreadsheet(call):
    assert call("predict run new.csv --out said/new.csv --keep town")[0] == 0
    said, result = pd.read_csv("said/new.csv", dtype={"key": str}), autoreg.load("run")

    assert said.columns.tolist() == ["key", "town", "prediction", "probability_=yes", "probability_no"]
    assert said["key"].tolist() == table(30)["key"].tolist()
    assert said["prediction"].tolist() == [{"=yes": "'=yes", "no": "no"}[each] for each in result.predict("new.csv")]
    np.testing.assert_allclose(said.iloc[:, 3:], result.predict_proba("new.csv"))
    assert pd.read_csv(io.StringIO(call("predict run new.csv --keep town")[1]), dtype={"key": str}).equals(said)
    assert call("predict run new.csv --out said.parquet")[0] == 0
    assert pd.read_parquet("said.parquet")["prediction"].tolist() == result.predict("new.csv").tolist()


def test_predict_warns_of_a_line_of_units_and_of_a_lost_column(call, home):
    (home / "gaps.csv").write_text("a,b,town\n-,-,\n0.5,1.5,\n")
    code, out, err = call("predict run gaps.csv")
    assert code == 0 and len(out.splitlines()) == 3
    assert "first row 1 below" in err and "empty in 'town'" in err
    assert call("predict run new.csv")[2] == ""


def test_only_formulas_are_escaped():
    cells = {"=1+1": "'=1+1", " @a": "' @a", "-2+3": "'-2+3", "\t1": "'\t1", "-5": "-5", "a=b": "a=b", "a\r=1": "a\r=1"}
    written = as_csv(pd.DataFrame({"+name": list(cells), "number": -1.5}))
    back = pd.read_csv(io.StringIO(written, newline=""))
    assert back.to_dict("list") == {"'+name": list(cells.values()), "number": [-1.5] * len(cells)}


def test_an_estimator_with_two_targets_predicts_a_column_for_each(call):
    table().assign(y=lambda t: 2 * t.a, z=lambda t: 100 - t.b).to_csv("two.csv", index=False)
    line = "tune two.csv --target y --target z --model sklearn.linear_model:Ridge --n-trials 3 --n-jobs 1 --out two"
    assert call(line)[0] == 0
    said, new = pd.read_csv(io.StringIO(call("predict two new.csv")[1])), pd.read_csv("new.csv")

    np.testing.assert_allclose(said[["prediction_y", "prediction_z"]], np.c_[2 * new.a, 100 - new.b], atol=0.1)


def test_a_gate_exits_with_3_and_an_incumbent_is_not_overwritten_by_its_equal(call, home):
    line = "tune train.csv --target y --id key --n-trials 3 --json --incumbent run"
    before = (home / "run" / "result.json").read_bytes()

    code, out, err = call(f"{line} --out run --goal 0.0001 --fail-on goal,no-improvement", *QUICK)
    assert code == 3 and "misses the goal" in err and "no improvement on the incumbent" in err
    assert (strict(out)["improved"], len(strict(out)["tripped"])) == (False, 2)
    assert (home / "run" / "result.json").read_bytes() == before
    assert call(f"{line} --goal 5 --fail-on goal", *QUICK)[0] == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required: COMMAND"),
        ("tune train.csv", "--target"),
        ("tune trian.csv --target y", "Did you mean 'train.csv'"),
        ("tune train.csv --target twon", "Did you mean 'town'"),
        ("tune train.csv --target y --trials 3", "Did you mean '--n-trials'"),
        ("tune train.csv --target y --timeout soon", "invalid float"),
        ("tune train.csv --target y --timeout -1", "timeout must be"),
        ("tune train.csv --target y --model build", "pkg.mod:name"),
        ("tune train.csv --target y --model absent:build", "absent cannot be imported"),
        ("tune train.csv --target y --model sklearn.svm:SVZ", "has no 'SVZ'"),
        ("tune train.csv --target y --fail-on goal", "needs a goal"),
        ("tune train.csv --target y --fail-on eror", "Did you mean 'error'"),
        ("tune train.csv --target y --space lr", "NAME=VALUE"),
        ("tune train.csv --target y --space lr={low=2,high=1}", "The space of lr"),
        ("tune train.csv --target y --out new.csv", "is a file"),
        ("tune train.csv --target y postgresql://me:s3cret@db/x", r"me:\*\*\*@"),
        ("predict nowhere new.csv", "no saved result"),
        ("predict run new.csv --out new.csv", "would replace the data"),
        ("predict run new.csv --keep towm", "Did you mean 'town'"),
        ("dashboard run", "no study in run"),
    ],
)
def test_a_wrong_call_exits_with_2_and_says_why(call, line, message):
    code, out, err = call(line)
    assert (code, out) == (2, "") and re.search(message, err) and "Traceback" not in err


def test_an_error_advises_flags_and_leaves_the_users_own_text():
    python = "Pass Data(..., time='day'), Data(positive=...), task=\"regression\" or time=False. Drop metric=."
    flags = "Pass --time 'day', --positive CLASS, --task regression or --time false. Drop --metric."
    assert with_flags(python) == flags
    own = "The column 'time=' fails with lr=0.1:\n\nfit(x, task=\"a\", id=False)"
    assert with_flags(own) == own


def test_a_failure_exits_with_1(call, home):
    (home / "broken.py").write_text("def build():\n    return 1 / 0\n")
    code, _, err = call("tune train.csv --target y --model broken.py:build")
    assert code == 1 and "ZeroDivisionError" in err


def test_report_writes_the_page_of_a_saved_result(call, home):
    code, out, _ = call("report run --out page.html")
    with advising_commands():
        assert code == 0 and str(autoreg.load("run")) in out
    assert "weight_decay" in (home / "page.html").read_text()


def test_report_needs_neither_torch_nor_scikit_learn(home):
    code = (
        "import sys; sys.modules['torch'] = sys.modules['sklearn'] = None; from autoreg.cli.main import as_program;"
        "sys.argv[1:] = ['report', 'run', '--out', 'light.html']; sys.exit(as_program())"
    )
    printed = subprocess.run([sys.executable, "-c", code], cwd=home, check=True, capture_output=True, text=True).stdout
    with advising_commands():
        shown = str(autoreg.load(home / "run"))
    assert "".join(printed.split()).startswith("".join(shown.split()))  # the lines may differ in width


def test_diagnose_fails_on_a_leak(call, home):
    table().assign(hint=lambda t: (t.y == "no") * 1.0).to_csv("leaky.csv", index=False)
    code, out, _ = call("diagnose leaky.csv --target y --id key --json --fail-on warning --out d.html", *QUICK)
    assert code == 3 and "leakage" in [each["code"] for each in strict(out)["findings"]]
    assert "hint" in (home / "d.html").read_text()


def test_needs_says_that_an_easy_goal_is_met(call):
    code, out, _ = call("needs train.csv --target y --metric accuracy --goal 0.6 --json --fail-on goal", *QUICK)
    said = strict(out)
    assert (code, said["verdict"], said["additional"]["value"]) == (0, "reachable", 0)
    assert [each["rows"] for each in said["forecast"]] == [400, 800, 1600, 4000]


def test_help_imports_nothing_heavy():
    shown = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "autoreg", "--help"], capture_output=True, text=True
    )
    assert shown.returncode == 0 and "exit codes" in shown.stdout
    assert not re.search(r"\b(numpy|torch|optuna|pandas|sklearn)\b", shown.stderr)


def test_a_missing_dashboard_names_its_install_command(call, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna_dashboard", None)
    code, _, err = call("dashboard study")
    assert code == 2 and 'pip install "optuna-dashboard' in err


def test_the_dashboard_serves_the_study_on_loopback_until_sigterm(home):
    pytest.importorskip("optuna_dashboard")
    command = [sys.executable, "-m", "autoreg", "dashboard", str(home / "study"), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(found for line in server.stderr if (found := re.search(r"http://127\.0\.0\.1:\d+/", line)))
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            assert len(json.load(direct.open(f"{address[0]}api/studies/0"))["trials"]) == 3
        finally:
            server.send_signal(signal.SIGTERM)
    assert server.returncode == 0
