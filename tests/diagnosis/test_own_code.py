import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import autoreg

X = torch.randn(400, 8, generator=torch.Generator().manual_seed(0))
Y = (X[:, :4].sum(1) + 0.5 * X.flip(0)[:, 7] > 0).long()


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 2))


def loop(*habits, lr=0.02, epochs=12):
    def train():
        model = network() if "no prepare" in habits else autoreg.prepare(network())
        optimizer = torch.optim.AdamW(model.parameters(), lr)
        scheduler = None if "no scheduler" in habits else torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
        for epoch in range(epochs):
            if not (epoch and "stays in eval" in habits):
                model.train()
            if "frozen BatchNorm" in habits:
                model[1].eval()
            losses = []
            for number, rows in enumerate(torch.randperm(300).split(75), 1):
                losses.append(F.cross_entropy(model(X[rows]), Y[rows]))
                losses[-1].backward()
                if number % 2 == 0 or "accumulates" not in habits:
                    optimizer.step()
                    if "never clears" not in habits:
                        optimizer.zero_grad(set_to_none="zeros" not in habits)
            if scheduler and "never steps" not in habits:
                scheduler.step()
            model.train("validates in train mode" in habits)
            with torch.no_grad():
                autoreg.log(val_loss=F.cross_entropy(model(X[300:]), Y[300:]), train_loss=torch.stack(losses).mean())
        return model

    return train


@pytest.mark.parametrize("habit", ["none", "accumulates", "no scheduler", "frozen BatchNorm", "zeros"])
def test_sound_loops_are_healthy(habit):
    findings = autoreg.diagnose(loop(habit))
    assert findings.healthy, findings


@pytest.mark.parametrize(
    ("habit", "code"),
    [
        ("never clears", "stale_gradients"),
        ("stays in eval", "wrong_mode"),
        ("validates in train mode", "wrong_mode"),
        ("never steps", "stuck_schedule"),
    ],
)
def test_faults_of_the_loop_come_first(habit, code):
    findings = autoreg.diagnose(loop(habit))
    assert findings[0].code == code and findings[0].severity != "info" and findings[0].actions
    assert [each.code for each in autoreg.diagnose(loop(habit, epochs=3))] == [code]


def test_tune_reports_a_fault_of_the_loop_too():
    findings = autoreg.tune(loop("never clears", epochs=3), n_trials=2, n_jobs=1, progress=False).findings
    assert findings[0].code == "stale_gradients" and "zero_grad" in findings._repr_html_()


def test_the_curves_are_judged_too():
    assert autoreg.diagnose(loop(lr=1e-6))[0].code in ("underfitting", "undertrained")
    [finding] = autoreg.diagnose(loop(lr=1e30))
    assert (finding.code, finding.severity) == ("unstable", "error")


@pytest.mark.parametrize(("train", "reason"), [(loop("no prepare"), "prepare"), (loop(epochs=2), "8 times")])
def test_what_could_not_be_checked_is_not_called_healthy(train, reason):
    findings = autoreg.diagnose(train)
    assert not findings.healthy and reason in findings.headline


def test_bad_calls_are_refused():
    with pytest.raises(autoreg.InputError, match="without logging"):
        autoreg.diagnose(lambda: None)
    with pytest.raises(autoreg.InputError, match="Leave training= out"):
        autoreg.diagnose(loop(), training=autoreg.Training(lr=0.1))


@pytest.mark.filterwarnings("ignore")
def test_a_lightning_module_is_watched_in_its_own_trainer():
    lightning = pytest.importorskip("lightning.pytorch")

    class Module(lightning.LightningModule):
        def __init__(self, step_size):
            super().__init__()
            self.network, self.step_size = network(), step_size

        def training_step(self, batch, number):
            return F.cross_entropy(self.network(batch[0]), batch[1])

        def validation_step(self, batch, number):
            self.log("val_loss", F.cross_entropy(self.network(batch[0]), batch[1]))

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.02)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, self.step_size)]

    data = tuple(DataLoader(TensorDataset(X[rows], Y[rows]), 75) for rows in (slice(300), slice(300, None)))
    trainer = {"max_epochs": 10, "accelerator": "cpu"}
    assert autoreg.diagnose(Module(6), data, trainer=trainer).healthy
    assert autoreg.diagnose(Module(1000), data, trainer=trainer)[0].code == "stuck_schedule"
