"""The user's optimiser, and models that notice how they are trained."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adagrad, AdamW, SparseAdam
from torch.optim.optimizer import register_optimizer_step_pre_hook

import autoreg
from autoreg import Training
from autoreg.core.errors import InputError
from autoreg.training.requests import TrainRequest
from tests import torch_zoo as zoo
from tests.torch_zoo import context_of, seeded, train, tune
from tests.unusual_layers import Experts, LoraLinear


def groups_in(context, **fields):
    """The rate and decay of each group at a run's last update."""
    seen = []
    watching = register_optimizer_step_pre_hook(lambda each, *_: seen.append([dict(g) for g in each.param_groups]))
    with watching, context.workers():
        context.train([TrainRequest(run := context.baseline(**fields), 2)])
    assert run.error is None, run.traceback
    return [value for group in seen[-1] for value in (group["lr"], group["weight_decay"])]


def test_a_factory_keeps_its_own_decay_unless_training_gives_one():
    def make(params, lr):
        return AdamW(params, lr, weight_decay=0.3)

    context = context_of(seeded(zoo.mlp), zoo.table(), training=Training(make))
    assert context.learner.tunables.parameters["weight_decay"].own == 0.3
    assert groups_in(context) == [1e-3, 0.3]
    assert groups_in(context, params={"weight_decay": 1.0}, plain=False) == [1e-3, 1.0, 1e-3, 0.0]
    assert groups_in(context_of(seeded(zoo.mlp), zoo.table(), training=Training(make, weight_decay=0.1))) == [1e-3, 0.1]


def test_groups_keep_their_proportions_in_a_trial():
    def make(named_parameters):
        first, *others = (p for _, p in named_parameters)
        return SGD([{"params": first, "lr": 0.01, "weight_decay": 0.0}, {"params": others}], 0.1, weight_decay=1e-3)

    context = context_of(seeded(zoo.mlp), zoo.table(), training=Training(make))
    assert groups_in(context, params={"lr": 0.2, "weight_decay": 1e-4}) == pytest.approx([0.02, 0.0, 0.2, 1e-4])


def test_an_optimiser_that_closes_over_the_model_trains_only_copies():
    model = seeded(zoo.mlp)
    before = copy.deepcopy(model.state_dict())
    settings = {"optimizer": lambda lr: Adagrad(model.parameters(), lr), "lr": 0.1}
    result = tune(model, zoo.table(), training=settings, n_trials=3, n_jobs=2)
    assert zoo.accuracy(result, *zoo.table(seed=1)) > 0.85
    assert "FAIL" not in [trial.state.name for trial in result.study.trials]
    assert zoo.same_weights(model, before) and all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": SparseAdam}, "dense gradients"),
        ({"optimizer": getattr(torch.optim, "Muon", SparseAdam)}, "list of optimisers"),
        ({"optimizer": lambda params: SGD(zoo.mlp().parameters())}, "not those of the model"),
        ({"optimizer": lambda params: (SGD(params), None)}, "not an optimiser"),
        ({"optimizer": torch.optim.LBFGS, "mixed_precision": "float16"}, "mixed_precision"),
        ({"mixed_precision": "bf16"}, "bfloat16"),
        ({"accumulation_steps": 0}, "accumulation_steps"),
        ({"clip_norm": -1}, "clip_norm"),
        ({"scheduler_interval": "step"}, "no scheduler"),
    ],
)
def test_what_cannot_work_is_refused_before_any_trial(settings, message):
    with pytest.raises(InputError, match=message):
        context_of(seeded(zoo.mlp), zoo.table(), training=Training(**settings))


def test_a_lightning_modules_own_training_code_is_never_ignored_in_silence():
    lightning = pytest.importorskip("lightning")

    class Lit(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = zoo.mlp()

        def forward(self, x):
            return self.net(x)

        def configure_optimizers(self):
            return SGD(self.parameters(), 0.1)

    with pytest.raises(InputError, match="its own configure_optimizers"):
        context_of(seeded(Lit), zoo.table())
    context = context_of(seeded(Lit), zoo.table(), training=Training(Lit.configure_optimizers))
    assert groups_in(context) == [0.1, 0]


class LayerDrop(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.head = nn.ModuleList(nn.Linear(5, 5) for _ in range(8)), nn.Linear(5, 3)
        self.spare = nn.Linear(5, 5)

    def forward(self, x):
        for layer in self.layers:
            if not self.training or torch.rand(()) > 0.6:
                x = x + 0.1 * layer(x)
        return self.head(x)


@pytest.mark.parametrize("make", [Experts, LayerDrop])
def test_every_layer_that_is_ever_called_trains_and_no_other_decays(make):
    result = tune(model := seeded(make), zoo.table(), n_trials=3, epochs=3, space={"weight_decay": 0.5})
    pairs = zip(model.named_parameters(), result.model.parameters(), strict=True)
    assert all(torch.equal(before, after) == name.startswith("spare") for (name, before), after in pairs)


@pytest.mark.parametrize("mode", [True, False])
def test_merging_layers_survive_a_diverged_run_scoring_export_and_saving(mode, tmp_path):
    model = seeded(lambda: nn.Sequential(LoraLinear(5, 16), nn.ReLU(), LoraLinear(16, 3)))
    model[0].b.data += 0.1
    frozen, (x, y) = model[0].weight.clone(), zoo.table()
    context = context_of(model.train(mode), (x, y), training=Training(lr=0.03), weights="keep")
    with context.workers():
        context.train([TrainRequest(wild := context.baseline(params={"lr": 1e30}), 1)])
    assert wild.stop == "diverged"
    run, trained = train(context, 3)
    rows = torch.tensor(x[run.spec.fold.val])
    for training in (False, True):
        assert trained.train(training)(rows).softmax(1).detach().numpy() == pytest.approx(run.outputs, abs=1e-5)
    torch.testing.assert_close(trained[0].weight, frozen)

    result = tune(model, (x, y), weights="keep")
    assert zoo.accuracy(result, x, y) > 0.85
    result.save(tmp_path / "result")
    assert autoreg.load(tmp_path / "result", model=model).predict_proba(x) == pytest.approx(result.predict_proba(x))


def test_weights_that_share_their_storage_stay_tied():
    model = seeded(lambda: nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 3)))
    model[2].weight = nn.Parameter(model[0].weight.t())
    _, trained = train(context_of(model, zoo.table()), 2)
    assert torch.equal(trained[2].weight, trained[0].weight.t()) and not torch.equal(trained[0].weight, model[0].weight)


def test_a_hook_that_masks_a_gradient_still_acts():
    model, mask = seeded(zoo.mlp), torch.arange(5) < 4
    model[0].weight.data *= mask
    model[0].weight.register_hook(partial(torch.mul, mask))
    result = tune(model, zoo.table(), n_trials=3, n_jobs=2, epochs=2, weights="keep")
    assert not result.model[0].weight[:, 4].any()


class Annealed(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.temperature = zoo.mlp(), 2.0

    def forward(self, x):
        self.temperature *= 0.9 if self.training else 1
        return self.net(x) / self.temperature


def test_runs_that_take_turns_each_keep_the_numbers_that_the_model_changes():
    context = context_of(seeded(Annealed), zoo.table(), training=Training(batch_size=1000))
    runs = [context.baseline(), context.baseline()]
    with context.workers():
        for stop in (1, 3):
            context.train([TrainRequest(run, stop) for run in runs])
        model = context.learner.export(runs[:1]).model
    assert runs[0].train_loss == runs[1].train_loss
    assert model.temperature == pytest.approx(context.learner.probe.model.temperature * 0.9 ** runs[0].best_epoch)


def test_a_failed_run_keeps_the_users_traceback():
    def fails_later(output, target):
        if len(output) == 13:
            raise KeyError("label")
        return nn.functional.cross_entropy(output, target)

    context = context_of(seeded(zoo.mlp), zoo.table(), training=Training(loss=fails_later, batch_size=13))
    with context.workers():
        context.train([TrainRequest(run := context.baseline(), 1)])
    assert run.error == "KeyError: 'label'" and "in fails_later" in run.traceback
