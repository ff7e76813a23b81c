"""`diagnose` on a Hugging Face Trainer."""

import pytest
import torch

import autoreg
from tests.learners.own.test_huggingface import bert, transformers

IDS = torch.randint(4, (96, 3), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": ids, "labels": ids[0] % 2} for ids in IDS]


@pytest.fixture
def trainer_of(tmp_path):
    def make(**more):
        settings = {"learning_rate": 0.02, "num_train_epochs": 10, "per_device_train_batch_size": 16}
        settings |= {"per_device_eval_batch_size": 32, "save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
        arguments = transformers.TrainingArguments(tmp_path, **settings | more)
        return transformers.Trainer(bert(), arguments, train_dataset=ROWS[:64], eval_dataset=ROWS[64:])

    return make


@pytest.mark.parametrize(("rate", "codes"), [(0.02, []), (1e-7, ["underfitting"]), (1e20, ["unstable"])])
def test_its_curves_are_judged_and_its_loop_is_found_sound(trainer_of, rate, codes):
    findings = autoreg.diagnose(trainer := trainer_of(learning_rate=rate))
    assert [each.code for each in findings] == codes and findings.healthy == (not codes)
    assert "stale_gradients" in findings.checks and trainer.state.global_step == 0


def test_the_training_loss_is_the_one_that_the_trainer_logs(trainer_of):
    trainer = trainer_of(gradient_accumulation_steps=2, num_train_epochs=3, logging_strategy="epoch")
    findings = autoreg.diagnose(trainer)
    trainer.train()
    logged = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert findings.curves["training loss"] == pytest.approx(logged, abs=1e-3)
    assert not findings.healthy and "8 times" in findings.headline
