import dataclasses
import json
import os
import pickle
import signal
import subprocess
import sys
from functools import partial
from pkgutil import resolve_name

import numpy as np
import pandas as pd
import pytest
import torch
from optuna.distributions import CategoricalDistribution
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from torch import nn

import autoreg
from autoreg import InputError
from autoreg.io import folder as folders
from autoreg.io.tags import CLASSES

RNG = np.random.default_rng(0)
X = RNG.normal(size=(600, 6)).astype("float32")
Y = (X[:, 0] + X[:, 1] * X[:, 2] > 0).astype(int)
TABLE = pd.DataFrame(X).add_prefix("x").assign(town=RNG.choice(["Oslo", "Bern"], 600), y=np.array(["no", "yes"])[Y])


def tune(model, data=(X, Y), step=None, **options):
    training = autoreg.Training(max_epochs=2, step=step) if not hasattr(model, "fit") else None
    options = {"n_trials": 2, "n_jobs": 1, "progress": False, "training": training} | options
    return autoreg.tune(model, data, **options)


def chain():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 2))


def python(code, **options):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)


def assert_same(one, other):
    if dataclasses.is_dataclass(one):
        assert type(one) is type(other)
        for field in dataclasses.fields(one):
            assert_same(getattr(one, field.name), getattr(other, field.name))
    elif isinstance(one, dict):
        assert list(one) == list(other)
        assert_same(list(one.values()), list(other.values()))
    elif isinstance(one, list | tuple):
        for pair in zip(one, other, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_equal(one, other)


@pytest.fixture(scope="module")
def result():
    result = tune(chain(), n_trials=4, incumbent=tune(chain()))
    result.data_needs(goal=0.3, progress=False)
    return result


def test_a_loaded_result_has_everything_but_the_context(result, tmp_path):
    state = torch.get_rng_state()
    loaded = autoreg.load(result.save(tmp_path / "run"))

    assert loaded.context is None and result.context is not None
    assert str(loaded) == str(result)
    for name in ("scores", "record", "tested", "findings", "provenance", "comparison", "needs"):
        assert_same(getattr(result, name), getattr(loaded, name))
    assert str(loaded.data_needs(goal=0.2)) == str(result.needs.for_goal(0.2))
    assert loaded.study.trials == result.study.trials
    assert np.array_equal(loaded.predict_proba(X), result.predict_proba(X))
    assert np.array_equal(loaded.before_refit.outputs(X), result.before_refit.outputs(X))
    assert repr(loaded.model) == repr(result.model) and not loaded.model.training
    assert torch.equal(state, torch.get_rng_state())
    assert not list((tmp_path / "run").glob("*.pkl"))
    again = pickle.loads(pickle.dumps(autoreg.load(loaded.save(tmp_path / "again"))))
    assert np.array_equal(again.predict(X), result.predict(X))


def test_a_reshaped_blend_on_a_table_loads_with_no_arguments(tmp_path):
    result = tune("mlp", autoreg.Data(TABLE, target="y"), space={"width": 0.5, "depth": 1}, ensemble=2)
    loaded = autoreg.load(result.save(tmp_path))

    assert np.array_equal(loaded.predict_proba(TABLE), result.predict_proba(TABLE))
    assert loaded.classes.tolist() == ["no", "yes"]
    inputs = torch.tensor(loaded.preprocessor.transform(TABLE), dtype=torch.float32)
    assert torch.equal(loaded.model(inputs), result.model(inputs))


def notebook_class():
    class Net(nn.Module):
        def __init__(self, hidden=8, power=1):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(6, hidden), nn.ReLU(), nn.Dropout(0.1))
            self.head = nn.Linear(hidden, 2)
            self.squash = lambda x: torch.tanh(x) ** power
            self.finish = self._finish

        def _finish(self, x):
            return self.head(x)

        def forward(self, x):
            return self.finish(self.squash(self.body(x)))

    return Net


def test_a_class_that_cannot_be_imported_needs_the_model_or_trust(tmp_path):
    result = tune(notebook_class(), space={"hidden": 12, "power": 2, "dropout_linear": 0.3, "width": 2})
    result.save(tmp_path)

    with pytest.raises(InputError, match=r"Net.*model=.*trust=True"):
        autoreg.load(tmp_path)
    with pytest.raises(InputError, match="is a Net, but model= gives a Sequential"):
        autoreg.load(tmp_path, chain())
    lent = notebook_class()(power=2)
    before = lent.head.weight.clone()
    for options in ({"model": notebook_class()}, {"model": lent}, {"trust": True}):
        loaded = autoreg.load(tmp_path, **options)
        assert np.array_equal(loaded.predict_proba(X), result.predict_proba(X))
        assert (loaded.model.body[2].p, loaded.model.head.in_features) == (0.3, 24)
    assert torch.equal(lent.head.weight, before) and lent.body[2].p == 0.1


ZOO = """
import dataclasses, torch
from torch import nn

@dataclasses.dataclass
class Config:
    width: int = 8

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.config, self.act = Config(), torch.tanh
        self.first = nn.utils.parametrizations.weight_norm(nn.Linear(1, 8))
        self.lstm = nn.LSTM(8, 8, batch_first=True)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
        self.one, self.twin, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 2)
        self.twin.weight = self.one.weight
        self.register_buffer("scale", torch.rand(8), persistent=False)

    def forward(self, x):
        x = self.block(self.lstm(self.first(x[..., None]))[0]).mean(1) * self.scale / self.config.width
        return self.head(self.twin(self.act(self.one(x))))
"""


def test_a_class_is_imported_from_a_library_but_not_from_near_the_result_or_the_working_folder(tmp_path, monkeypatch):
    (library := tmp_path / "library").mkdir()
    (library / "zoo.py").write_text(ZOO)
    monkeypatch.syspath_prepend(library)
    result = tune(__import__("zoo").Net())
    del sys.modules["zoo"]

    for folder, working in [
        ("library", "."),
        ("library/run", "."),
        ("library/a/b", "."),
        (".", "/"),
        ("run", "library"),
    ]:
        monkeypatch.chdir(tmp_path / working)
        with pytest.raises(InputError, match="zoo:Net"):
            autoreg.load(result.save(tmp_path / folder))
        assert "zoo" not in sys.modules
    monkeypatch.chdir(tmp_path)
    loaded = autoreg.load("run")
    del sys.modules["zoo"]
    assert np.array_equal(loaded.predict_proba(X), result.predict_proba(X))
    assert loaded.model.twin.weight is loaded.model.one.weight
    assert loaded.model.state_dict().keys() == result.model.state_dict().keys()


def test_a_traced_module_takes_its_weights_into_the_lent_model(tmp_path):
    def traced():
        return nn.Sequential(torch.fx.symbolic_trace(nn.Sequential(nn.Linear(6, 8), nn.Tanh())), nn.Linear(8, 2))

    result = tune(traced(), space={"width": autoreg.OFF, "depth": autoreg.OFF})
    for options in ({"model": traced()}, {"trust": True}):
        assert np.array_equal(autoreg.load(result.save(tmp_path), **options).predict_proba(X), result.predict_proba(X))


def test_a_step_is_supplied_again_or_trusted(tmp_path):
    def step(model, batch):
        return model(-batch[0]), batch[1]

    result = tune(chain(), step=step)
    result.save(tmp_path)

    with pytest.raises(InputError, match="step=your_step"):
        autoreg.load(tmp_path).predict(X)
    for options in ({"step": step}, {"trust": True}):
        assert np.array_equal(autoreg.load(tmp_path, **options).predict_proba(X), result.predict_proba(X))


def test_a_hugging_face_model_loads_with_its_tuned_config(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.LlamaConfig(vocab_size=20, pad_token_id=0, attention_dropout=0.1, **sizes)
    tokens = RNG.integers(1, 20, (600, 5))
    model = transformers.LlamaForSequenceClassification(config)
    result = tune(model, (tokens, Y), space={"dropout_attention": 0.25}, weights="keep")
    states = result.model(torch.tensor(tokens[:2]), output_hidden_states=True).hidden_states
    result.save(tmp_path / "run")
    if capturing := getattr(transformers.utils, "output_capturing", None):  # in transformers 5
        capturing._CAN_RECORD_REGISTRY.clear()  # as in a process that has built no model
    loaded = autoreg.load(tmp_path / "run", None if capturing else model)  # in 4, Llama holds a function

    assert np.array_equal(loaded.predict_proba(tokens), result.predict_proba(tokens))
    again = loaded.model(torch.tensor(tokens[:2]), output_hidden_states=True).hidden_states
    assert torch.equal(torch.stack(again), torch.stack(states))
    loaded.model.save_pretrained(tmp_path / "hub")
    assert json.loads((tmp_path / "hub" / "config.json").read_text())["attention_dropout"] == 0.25


def booster(package, name, **settings):
    return getattr(pytest.importorskip(package), name)(n_estimators=5, n_jobs=1, **settings)


@pytest.mark.parametrize(
    "make",
    [
        partial(RandomForestClassifier, 5),
        partial(HistGradientBoostingClassifier, max_iter=5),
        partial(booster, "xgboost", "XGBClassifier"),
        partial(booster, "lightgbm", "LGBMClassifier", verbose=-1),
    ],
)
def test_an_estimator_loads_without_trust(make, tmp_path):
    result = tune(make(), autoreg.Data(TABLE, target="y"))
    loaded = autoreg.load(result.save(tmp_path))

    assert np.array_equal(loaded.predict_proba(TABLE), result.predict_proba(TABLE))
    assert type(loaded.model) is type(result.model)
    assert not list(tmp_path.glob("*.pkl"))


def test_a_pipeline_with_a_lambda_needs_the_model_or_trust(tmp_path):
    def pipeline():
        return make_pipeline(FunctionTransformer(lambda x: x**3), LogisticRegression())

    result = tune(pipeline())
    result.save(tmp_path)

    with pytest.raises(InputError, match=r"lambda.*model=.*trust=True"):
        autoreg.load(tmp_path)
    for options in ({"model": pipeline()}, {"trust": True}):
        assert np.array_equal(autoreg.load(tmp_path, **options).predict_proba(X), result.predict_proba(X))


def test_a_scikit_learn_result_loads_without_torch(tmp_path):
    result = tune(LogisticRegression(), ensemble=2, n_trials=3)
    result.save(tmp_path)
    code = f"import autoreg, sys; r = autoreg.load({str(tmp_path)!r}); p = r.predict_proba({X[:1].tolist()})"
    shown = python(f"{code}; print('torch' in sys.modules, p[0, 1])")

    assert shown.stdout.split()[0] == "False", shown.stderr
    assert float(shown.stdout.split()[1]) == pytest.approx(result.predict_proba(X[:1])[0, 1], rel=1e-5)


def test_a_setting_that_is_an_object_is_kept_as_text(tmp_path):
    def build(n_features, n_outputs, activation=nn.ReLU, sizes=(4, 4)):
        return nn.Sequential(nn.Linear(n_features, sizes[0]), activation(), nn.Linear(sizes[0], n_outputs))

    with pytest.warns(UserWarning):
        space = {"activation": nn.Tanh, "sizes": CategoricalDistribution([(8, 8), (9, 9)])}
    result = tune(build, space=space)
    for loaded in (autoreg.load(result.save(tmp_path)), autoreg.load(tmp_path, build)):
        assert np.array_equal(loaded.predict_proba(X), result.predict_proba(X))
        assert loaded.best_params["sizes"] == result.best_params["sizes"]
        assert "Tanh" in loaded.best_params["activation"]


def test_the_storage_is_not_saved(tmp_path):
    result = tune(chain(), storage=f"sqlite:///{tmp_path}/s3cret.db")
    result.save(tmp_path / "run")
    (tmp_path / "s3cret.db").unlink()

    assert all(b"s3cret" not in file.read_bytes() for file in (tmp_path / "run").iterdir())
    assert len(autoreg.load(tmp_path / "run").study.trials) == 2


def test_saving_replaces_only_an_earlier_result(result, tmp_path):
    (tmp_path / "model.pt").write_text("mine")
    first = {each.name for each in result.save(tmp_path).glob("autoreg-*")}
    second = {each.name for each in result.save(tmp_path).glob("autoreg-*")}
    assert len(first) == len(second) and not first & second
    assert (tmp_path / "model.pt").read_text() == "mine"

    (tmp_path / "result.json").write_text('{"accuracy": 0.9}')
    with pytest.raises(InputError, match="not written by autoreg"):
        result.save(tmp_path)
    with pytest.raises(InputError, match="is a file"):
        result.save(tmp_path / "model.pt")
    assert (tmp_path / "result.json").read_text() == '{"accuracy": 0.9}'


def test_a_missing_damaged_or_newer_result_is_named(result, tmp_path):
    with pytest.raises(InputError, match="no saved result"):
        autoreg.load(tmp_path)
    (weights,) = result.save(tmp_path).glob("*.pt")
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(InputError, match="damaged"):
        autoreg.load(tmp_path)
    weights.unlink()
    with pytest.raises(InputError, match="is missing"):
        autoreg.load(tmp_path)
    manifest = tmp_path / "result.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"autoreg_format": 99}))
    for call in (autoreg.load, result.save):
        with pytest.raises(InputError, match="format 99"):
            call(tmp_path)


@pytest.mark.parametrize("name", ["subprocess:Popen", "torch.fx:GraphModule", "os:system"])
def test_a_class_that_is_not_a_layer_is_refused(result, tmp_path, name):
    manifest = result.save(tmp_path) / "result.json"
    manifest.write_text(manifest.read_text().replace("torch.nn.modules.activation:ReLU", name))
    with pytest.raises(InputError, match=name):
        autoreg.load(tmp_path)


@pytest.mark.parametrize("suffix", ["npz", "pt", "json"])
def test_a_full_disk_leaves_the_earlier_result(result, tmp_path, suffix):
    resource = pytest.importorskip("resource")
    before = {each.name: each.read_bytes() for each in result.save(tmp_path).iterdir()}
    room = next(len(content) for name, content in before.items() if name.endswith(suffix)) - 100
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(OSError, match="earlier result there is intact"):
            result.save(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {each.name: each.read_bytes() for each in tmp_path.iterdir()} == before


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_kill_at_any_step_leaves_a_whole_result(result, tmp_path):
    dataclasses.replace(result, seconds=2.0).save(tmp_path / "new")
    code = """
import importlib.util, itertools, os, pathlib
spec = importlib.util.spec_from_file_location("folder", {module!r})
spec.loader.exec_module(folder := importlib.util.module_from_spec(spec))
syncs = itertools.count()
os.fsync = lambda _: next(syncs) == {step} and os.kill(os.getpid(), 9)
folder.copy_result(pathlib.Path({root!r}, "new"), pathlib.Path({root!r}, "run"))
"""
    found = []
    for step in range(5):
        dataclasses.replace(result, seconds=1.0).save(tmp_path / "run")
        assert len(list((tmp_path / "run").glob("autoreg-*"))) == 2
        killed = python(code.format(module=folders.__file__, step=step, root=str(tmp_path)))
        assert killed.returncode == -signal.SIGKILL, killed.stderr
        found.append(autoreg.load(tmp_path / "run").seconds)
    assert found == [1, 1, 1, 1, 2]


def test_every_tag_names_a_dataclass_and_no_file_names_a_module_of_autoreg(result, tmp_path):
    assert all(dataclasses.is_dataclass(resolve_name(home)) for home in CLASSES.values())
    assert "autoreg." not in (result.save(tmp_path) / "result.json").read_text()
