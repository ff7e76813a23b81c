"""Time exporting, deciding and tuning your own code beside their plain equivalents, on a small and a large table.

    python studies/benchmarks/features.py
    python studies/benchmarks/features.py forest own_function --rows 1000

Figures are CPU seconds on one thread, child processes included, so a busy machine changes them little. Each is the
least of a few calls, which leaves out imports except in commands. `interfaces.py` times the other features.
"""

import argparse
import contextlib
import io
import math
import re
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import joblib
import numpy as np
import pandas as pd
import torch
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.inspection import permutation_importance
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import RandomizedSearchCV, ShuffleSplit, TunedThresholdClassifierCV
from sklearn.pipeline import make_pipeline
from threadpoolctl import threadpool_limits
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import autoreg
from autoreg.data.tables.files import read_table
from studies import kit

Pairs = Iterator[tuple[str, Callable[[], object], Callable[[], object]]]
"""What is compared, autoreg's way, and the plain way."""

QUIET = {"progress": False, "n_jobs": 1}
COLUMNS, EPOCHS, BATCH = 20, 5, 64
EXPORTING_SCRIPT = """
import joblib, numpy, skl2onnx
preprocessor, model = joblib.load("plain.joblib")
example = numpy.zeros((1, model.n_features_in_), "f")
open("plain.onnx", "wb").write(skl2onnx.to_onnx(model, example, options={"zipmap": False}).SerializeToString())
"""
TRAINING_SCRIPT = f"""
import autoreg, torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
(x, y), (val_x, val_y) = torch.load("rows.pt")
def train():
    torch.manual_seed(0)
    hidden = nn.Linear({COLUMNS}, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()
    model = autoreg.prepare(nn.Sequential(*hidden, nn.Linear(128, 2)))
    optimizer = torch.optim.AdamW(model.parameters())
    for epoch in range({EPOCHS}):
        model.train()
        for inputs, labels in DataLoader(TensorDataset(x, y), {BATCH}, shuffle=True):
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(inputs), labels)).backward()
            optimizer.step()
        with torch.no_grad():
            autoreg.log(val_loss=F.cross_entropy(model.eval()(val_x), val_y), train_loss=loss)
    return model
if __name__ == "__main__":
    train()
"""


def arrays(rows: int) -> tuple[np.ndarray, np.ndarray]:
    x, y = make_classification(rows, COLUMNS, n_informative=8, weights=[0.8], flip_y=0.05, random_state=1)
    return x.round(4).astype(np.float32), y


def table(rows: int) -> tuple[pd.DataFrame, np.ndarray]:
    x, y = arrays(rows)
    frame = pd.DataFrame(x, dtype=float).add_prefix("x")
    return frame.assign(x0=pd.cut(frame.x0, 5, labels=list("abcde")).astype(str)), y


def tensors(rows: int) -> list[tuple[torch.Tensor, ...]]:
    """The training rows and the validation rows."""
    return list(zip(*(torch.tensor(each).split(int(0.8 * rows)) for each in arrays(rows)), strict=True))


def python(*words: str) -> Callable[[], object]:
    return lambda: subprocess.run([sys.executable, *words], check=True, capture_output=True)


def forest(rows: int) -> Pairs:
    import onnxruntime
    import skl2onnx

    x, y = table(rows)
    result = autoreg.tune(RandomForestClassifier(20, min_samples_leaf=5), (x, y), n_trials=1, **QUIET)
    preprocessor, model, test = result.preprocessor, result.model, result.context.problem.split.test
    pipeline = make_pipeline(preprocessor, model)
    yield (
        "column_importances, permutation_importance",
        lambda: replace(result, importances=None).column_importances(),
        lambda: permutation_importance(pipeline, x.iloc[test], y[test], scoring="neg_log_loss"),
    )
    yield (
        "export .joblib, joblib.dump",
        lambda: result.export("model.joblib"),
        lambda: joblib.dump((preprocessor, model), "plain.joblib"),
    )
    yield (
        "predict from .joblib, the pipeline",
        lambda: joblib.load("model.joblib").predict_proba(x),
        lambda: make_pipeline(*joblib.load("plain.joblib")).predict_proba(x),
    )
    example = np.zeros((1, model.n_features_in_), np.float32)
    yield (
        "export a forest's .onnx, skl2onnx",
        lambda: result.export("model.onnx"),
        lambda: Path("plain.onnx").write_bytes(
            skl2onnx.to_onnx(model, example, options={"zipmap": False}).SerializeToString()
        ),
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    ours, plain = (onnxruntime.InferenceSession(name, options) for name in ("model.onnx", "plain.onnx"))
    yield (
        "predict from .onnx, encode and run",
        lambda: ours.run(None, {name: values.to_numpy()[:, None] for name, values in x.items()}),
        lambda: plain.run(None, {"X": preprocessor.transform(x).astype(np.float32)}),
    )
    result.save("run")
    yield "autoreg export, a script", python("-m", "autoreg", "export", "run", "m.onnx"), python("-c", EXPORTING_SCRIPT)


def network(rows: int) -> Pairs:
    (x, y), val = tensors(rows)
    training = autoreg.Training(max_epochs=EPOCHS, batch_size=BATCH)
    result = autoreg.tune(kit.mlp(COLUMNS, 2), (x, y), n_trials=3, training=training, **QUIET)
    yield (
        "export a network's .onnx, torch.onnx",
        lambda: result.export("model.onnx"),
        lambda: torch.onnx.export(result.model, (x[:9],), "plain.onnx", dynamic_shapes=({0: "rows"},), verbose=False),
    )

    exec(result.recipe(), names := {})
    names["validate"] = validate = Mock(wraps=names["validate"])  # to count its epochs
    batch_size = int(re.search(r"loader\(train_rows, (\d+)", result.recipe())[1])

    def by_recipe() -> None:
        validate.reset_mock()
        names["train"](kit.mlp(COLUMNS, 2), (x, y), val)

    def plainly() -> None:
        model, same = kit.mlp(COLUMNS, 2), {"max_epochs": validate.call_count, "batch_size": batch_size}
        kit.train_plainly(model, torch.optim.AdamW(model.parameters()), (x, y), val, patience=None, **same)

    yield "recipe, as many plain steps", by_recipe, plainly


def decisions(rows: int) -> Pairs:
    x, y = arrays(rows)
    model, options = LogisticRegression(), {"metric": "f1", "n_trials": 1, **QUIET}

    def plainly() -> None:
        TunedThresholdClassifierCV(model, scoring="f1").fit(x, y)

    yield "tune for F1, TunedThresholdClassifierCV", lambda: autoreg.tune(model, (x, y), **options), plainly
    yield "the same by the wrapper", lambda: autoreg.TunedClassifier(model, **options).fit(x, y), plainly
    yield "the same for min_recall", lambda: autoreg.tune(model, (x, y), min_recall=0.9, n_trials=1, **QUIET), plainly


def spreadsheet(rows: int) -> Pairs:
    table(rows)[0].to_excel("table.xlsx", index=False)
    yield "read .xlsx, pandas", lambda: read_table("table.xlsx"), lambda: pd.read_excel("table.xlsx")


def catboost(rows: int) -> Pairs:
    from catboost import CatBoostClassifier

    x, y = arrays(rows)
    model = CatBoostClassifier(40, thread_count=1, verbose=False, allow_writing_files=False)
    space = {"depth": [4, 5, 6, 7, 8], "l2_leaf_reg": [1, 3, 10, 30], "learning_rate": [0.03, 0.1, 0.3]}
    split = ShuffleSplit(1, test_size=0.2, random_state=0)
    search = RandomizedSearchCV(model, space, n_iter=8, cv=split, scoring="neg_log_loss", random_state=0)
    yield (
        "8 CatBoost trials, RandomizedSearchCV",
        lambda: autoreg.tune(model, (x, y), n_trials=8, **QUIET),
        lambda: search.fit(x, y),
    )


def own_function(rows: int) -> Pairs:
    torch.save(tensors(rows), "rows.pt")
    exec(TRAINING_SCRIPT, names := {"__name__": "script"})
    train = names["train"]
    yield "trial 0 of tune(train), the training", lambda: autoreg.tune(train, n_trials=1, **QUIET), train
    yield "diagnose(train), the training", lambda: autoreg.diagnose(train, progress=False), train
    yield (
        "tune(train, trainings=3), 3 trainings",
        lambda: autoreg.tune(train, trainings=3, **QUIET),
        lambda: [train() for _ in range(3)],
    )
    result = autoreg.tune(train, n_trials=1, **QUIET)
    changed = replace(result.settings, params={"lr_scale": 2.0, "weight_decay": 0.1})
    yield "using, the training", lambda: autoreg.using(changed)(train)(), train


def own_command(rows: int) -> Pairs:
    torch.save(tensors(rows), "rows.pt")
    Path("train.py").write_text(TRAINING_SCRIPT)
    tuning = python("-m", "autoreg", "tune", "--trainings", "2", "--", sys.executable, "train.py")
    yield "autoreg tune --trainings 2, 2 runs", tuning, lambda: [python("train.py")() for _ in range(2)]


def lightning(rows: int) -> Pairs:
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.network = kit.mlp(COLUMNS, 2)

        def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
            return F.cross_entropy(self.network(batch[0]), batch[1])

        def validation_step(self, batch: list[torch.Tensor]) -> None:
            self.log("val_loss", self.training_step(batch))

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters())

    loaders = tuple(DataLoader(TensorDataset(*part), BATCH) for part in tensors(rows))
    arguments = {"max_epochs": 2, "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    yield (
        "Lightning at trainings=2, 2 fits",
        lambda: autoreg.tune(Module(), loaders, trainer=arguments, trainings=2, **QUIET),
        lambda: [Trainer(**arguments).fit(Module(), *loaders) for _ in range(2)],
    )


def hugging_face(rows: int) -> Pairs:
    from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

    examples = [{"input_ids": ids, "labels": ids[0] % 2} for ids in torch.randint(50, (rows // 4, 8))]
    config, cut = BertConfig(vocab_size=50, hidden_size=24, num_hidden_layers=1, intermediate_size=48), rows // 5

    def trainer() -> Trainer:
        settings = {"eval_strategy": "epoch", "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
        arguments = TrainingArguments("out", per_device_train_batch_size=BATCH, num_train_epochs=2, **settings)
        model = BertForSequenceClassification(config)
        return Trainer(model, arguments, train_dataset=examples[:cut], eval_dataset=examples[cut:])

    yield (
        "Hugging Face at trainings=2, 2 fits",
        lambda: autoreg.tune(trainer(), trainings=2, **QUIET),
        lambda: [trainer().train() for _ in range(2)],
    )


GROUPS = (forest, network, decisions, spreadsheet, catboost, own_function, own_command, lightning, hugging_face)


def cpu_seconds() -> float:
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def least_seconds(call: Callable[[], object], within: float) -> float:
    """Of up to five calls. After the first two, none starts once `within` seconds are spent."""
    least, start = math.inf, cpu_seconds()
    for count in range(5):
        if count >= 2 and cpu_seconds() - start > within:
            break
        before = cpu_seconds()
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            call()
        least = min(least, cpu_seconds() - before)
    return least


if __name__ == "__main__":
    groups = {group.__name__: group for group in GROUPS}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", default=groups, help=f"any of: {', '.join(groups)}")
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 20_000])
    args = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), threadpool_limits(1):
        for name in args.groups:
            for rows in args.rows:
                for label, *calls in groups[name](rows):
                    ours, plain = (least_seconds(call, within=1) for call in calls)
                    print(f"{label:44}{rows:7,} rows {ours:8.3f} s {plain:8.3f} s {ours / plain:6.2f}", flush=True)
