import copy
import pickle

import pytest
import torch

import autoreg
from autoreg.core.errors import InputError
from autoreg.learners.own.calls import prepare, using
from autoreg.learners.own.settings import Settings
from tests.learners.own.loops import run, same_weights

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
from autoreg.learners.own.huggingface import HuggingFaceRunner  # noqa: E402

IDS = torch.randint(20, (24, 5), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": ids, "labels": ids[0] % 2} for ids in IDS]


class Counting(transformers.TrainerCallback):
    def __init__(self):
        self.epochs = 0

    def on_epoch_end(self, args, state, control, **_):
        self.epochs += 1
        control.should_training_stop = self.epochs == 2


class Doubling(transformers.Trainer):
    def __init__(self, factor, **arguments):
        super().__init__(**arguments)
        self.factor = factor

    def compute_loss(self, model, inputs, return_outputs=False, **_):
        outputs = model(**inputs)
        return (outputs.loss * self.factor, outputs) if return_outputs else outputs.loss * self.factor


def bert(dropout=0.1):
    torch.manual_seed(0)
    sizes = {
        "vocab_size": 20,
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    return transformers.BertForSequenceClassification(
        transformers.BertConfig(**sizes, attention_probs_dropout_prob=dropout)
    )


def trainer_of(given=None, **more):
    settings = {"eval_strategy": "epoch", "learning_rate": 0.01, "use_cpu": True, "disable_tqdm": True} | more
    parts = {"train_dataset": ROWS[:16], "eval_dataset": ROWS[16:], "callbacks": [Counting()]} | (given or {})
    parts = parts if "model_init" in parts else {"model": bert()} | parts
    return Doubling(2, args=transformers.TrainingArguments("out", **settings), **parts)


def trained(trainer):
    trainer.train()
    return trainer.model


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("given", "more"),
    [
        (None, {"gradient_accumulation_steps": 2}),
        (None, {"eval_strategy": "no"}),
        (None, {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "load_best_model_at_end": True}),
        ({"model_init": lambda: bert()}, {}),
        ({"eval_dataset": {"a": ROWS[16:20], "b": ROWS[20:]}}, {}),
    ],
)
def test_trial_0_is_the_trainers_own_run(given, more):
    first = run(HuggingFaceRunner(trainer_of(given, **more)))
    own = trainer_of(given, logging_strategy="epoch", **more)
    assert same_weights(first.model, trained(own))
    assert len(first.curve("val_loss")) == 2 and not first.discovery.faults
    logged = [row["loss"] for row in own.state.log_history if "loss" in row]
    assert first.curve("train_loss") == pytest.approx(logged, abs=6e-5)  # transformers 4 rounds to four decimals


def test_the_users_own_optimiser_and_schedule_are_copied_with_the_model():
    def make(lr):
        optimizer = torch.optim.SGD((model := bert()).parameters(), lr)
        return trainer_of({"model": model, "optimizers": (optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1))})

    trainer = make(0.1)
    winner = run(HuggingFaceRunner(trainer), {"lr_scale": 2.0}).model
    assert same_weights(winner, run(pickle.loads(pickle.dumps(HuggingFaceRunner(trainer))), {"lr_scale": 2.0}).model)
    assert same_weights(winner, trained(make(0.2))) and same_weights(trainer.model, bert())


def test_a_trial_equals_the_arguments_leaves_nothing_and_reloads(tmp_path):
    runner = HuggingFaceRunner(trainer := trainer_of(save_strategy="epoch"))
    before, digest = copy.deepcopy(trainer.model), runner.digest()
    params = {"lr_scale": 2.0, "weight_decay": 0.5, "dropout_attention": 0.3}
    winner = run(runner, params)
    assert runner.run(None, lambda point: True).stopped
    assert not list((tmp_path / "out").iterdir()) and b"autoreg" not in pickle.dumps(winner.model)
    assert same_weights(trainer.model, before) and trainer.state.global_step == 0 and runner.digest() == digest
    assert trainer.model.config.attention_probs_dropout_prob == 0.1 and trainer.pop_callback(Counting).epochs == 0
    reloaded = transformers.AutoModelForSequenceClassification.from_pretrained(runner.save(winner.model, tmp_path))
    assert same_weights(reloaded, winner.model) and reloaded.config.attention_probs_dropout_prob == 0.3
    assert same_weights(reloaded, trained(trainer_of({"model": bert(0.3)}, learning_rate=0.02, weight_decay=0.5)))
    with using(Settings(params, winner.discovery)):
        assert same_weights(reloaded, trained(trainer_of({"model": prepare(bert())})))
    assert HuggingFaceRunner(trainer_of(learning_rate=0.5)).digest() != HuggingFaceRunner(trainer_of()).digest()


def test_a_trainer_that_cannot_be_tuned_is_refused():
    with pytest.raises(InputError, match="eval_dataset"):
        HuggingFaceRunner(trainer_of({"eval_dataset": None}, eval_strategy="no"))
    trained(trainer := trainer_of())
    with pytest.raises(InputError, match="already"):
        HuggingFaceRunner(trainer)


def test_the_winner_of_tune_has_its_score_after_saving_and_after_export():
    def loss(model):
        return trainer_of({"model": model}).evaluate()["eval_loss"]

    result = autoreg.tune(trainer_of(), trainings=2, space={"lr_scale": 3}, storage="studies")
    exported = transformers.AutoModelForSequenceClassification.from_pretrained(result.export("winner"))
    assert loss(exported) == loss(autoreg.load(result.save("run")).model) == result.score.value
    again = autoreg.tune(trainer_of(), trainings=2, space={"lr_scale": 3}, storage="studies")
    assert again.study.study_name == result.study.study_name and same_weights(again.model, result.model)
