"""Models that compute their own loss, and losses of a model's whole output."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import autoreg
from autoreg import Data, Training
from autoreg.core.errors import InputError
from tests import torch_zoo as zoo
from tests.plain_loop import assert_baseline_matches, loaders
from tests.torch_zoo import accuracy, context_of, seeded, train, tune

X, Y = map(torch.tensor, zoo.table(160))
VALUES = X[:, 3] - X[:, 4]
IDS = (torch.arange(160)[:, None] * 7 // 3 + torch.arange(8)) % 20
"""Each token is one more than the last."""


def matches(model, data, loss_of, **training):
    adamw = partial(torch.optim.AdamW, lr=0.01)
    training = Training(lr=0.01, max_epochs=3, **training)
    return assert_baseline_matches(model, data, training, lambda each: adamw(each.parameters()), loss_of=loss_of)


class Returning(nn.Module):
    """A body and two heads. `finish` makes the result from the logits, the value and the target."""

    def __init__(self, finish):
        super().__init__()
        self.body, self.one, self.two, self.finish = nn.Linear(5, 16), nn.Linear(16, 3), nn.Linear(16, 1), finish

    def forward(self, x, labels=None):
        hidden = self.body(x).relu()
        return self.finish(self.one(hidden), self.two(hidden), labels)


def heads(logits, value, _):
    return logits, value


def both_losses(output, target):
    return F.cross_entropy(output[0], target[0]) + F.mse_loss(output[1][:, 0], target[1])


def weighted(logits, _, labels):
    loss = None if labels is None else F.cross_entropy(logits, labels, reduction="none") * (1 + labels)
    return {"loss": loss if loss is None else loss.mean(), "logits": logits}


class Gpt(nn.Module):
    """As nanoGPT: without targets, it gives the logits of the last position alone."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 16), nn.Linear(16, 20)

    def forward(self, idx, targets=None):
        if targets is None:
            return self.head(self.embed(idx)[:, [-1]]), None
        logits = self.head(self.embed(idx))
        return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=-1)


class Shifting(Gpt):
    def forward(self, input_ids, labels=None):
        logits = self.head(self.embed(input_ids))
        return SimpleNamespace(loss=None if labels is None else shifted_loss(logits, labels), logits=logits)


def shifted_loss(logits, labels):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


class Vae(nn.Module):
    def __init__(self, noise=1.0):
        super().__init__()
        self.encode, self.decode, self.noise = nn.Linear(5, 6), nn.Linear(3, 5), noise

    def forward(self, x):
        mean, log_variance = self.encode(x).chunk(2, 1)
        code = mean + self.noise * torch.randn_like(mean) * (log_variance / 2).exp()
        return self.decode(code), mean, log_variance


def elbo(output, x):
    rebuilt, mean, log_variance = output
    return F.mse_loss(rebuilt, x, reduction="sum") + (mean**2 + log_variance.exp() - 1 - log_variance).sum() / 2


class OnlyLoss(Vae):
    def forward(self, x):
        return elbo(super().forward(x), x) / len(x)


def test_nanogpt_is_trained_by_its_loss_and_predicts_every_position():
    targets = torch.where(torch.arange(7) < 2, -1, IDS[:, 1:])
    context, run = matches(seeded(Gpt), loaders((IDS[:, :-1], targets)), lambda model, batch: model(*batch)[1])
    assert (context.learner.export([run]).outputs(IDS[:, :3]).argmax(-1) == IDS[:, 1:4].numpy()).mean() > 0.8
    assert "label_smoothing" in context.learner.tunables.parameters


def test_a_hugging_face_causal_model_learns_the_next_token():
    transformers = pytest.importorskip("transformers")
    quiet = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(vocab_size=20, n_positions=8, n_embd=16, n_layer=1, n_head=2, **quiet)
    data = loaders([{"input_ids": row, "labels": row} for row in IDS])
    context, run = matches(seeded(transformers.GPT2LMHeadModel, config), data, lambda model, batch: model(**batch).loss)
    said = context.learner.export([run]).outputs({"input_ids": IDS}).argmax(-1)
    assert (said == (IDS.numpy() + 1) % 20).mean() > 0.8


def test_a_hugging_face_seq2seq_model_needs_its_labels_to_predict():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 20, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
    data = loaders([{"input_ids": row, "labels": row[:3].flip(0)} for row in IDS])
    model = seeded(transformers.T5ForConditionalGeneration, config)
    context, run = matches(model, data, lambda model, batch: model(**batch).loss)
    fitted = context.learner.export([run])
    assert fitted.outputs(data[1]).shape == (32, 3, 20)
    with pytest.raises(InputError, match="generate"):
        fitted.outputs({"input_ids": IDS})


@pytest.mark.parametrize("loss", [None, lambda output, labels: shifted_loss(output.logits, labels)])
def test_accuracy_is_that_of_the_next_token(loss):
    ids = torch.cat([IDS[:, :4], torch.randint(20, (160, 4), generator=torch.Generator().manual_seed(0))], 1)
    result = tune(seeded(Shifting), Data((ids[:100], ids[:100]), test=(ids[100:], ids[100:])), training={"loss": loss})
    logits = result.before_refit.fitted.model(ids[100:]).logits
    assert result.score.value == pytest.approx(shifted_loss(logits, ids[100:]).item(), rel=1e-4)
    right = (logits.argmax(-1)[:, :-1] == ids[100:, 1:]).float().mean().item()
    assert result.scores.companion_score.value == pytest.approx(right)
    assert 0.3 < right < 0.6


def test_labels_that_are_shifted_already_are_not_shifted_again():
    result = tune(seeded(Shifting), (IDS[:, :-1], IDS[:, 1:]), epochs=15)
    assert accuracy(result, IDS[:, :-1], IDS[:, 1:]) > 0.9


def test_labels_drawn_anew_for_each_batch_are_scored_by_the_models_loss():
    def mask(rows):
        ids = torch.stack(rows)
        return ids, torch.where(torch.rand(ids.shape) < 0.5, (ids + 1) % 20, -1)

    result = tune(seeded(Gpt), DataLoader(list(IDS), 16, shuffle=True, collate_fn=mask), epochs=4)
    assert result.score.value < 0.5
    assert result.scores.companion is None


@pytest.mark.parametrize(
    "ending",
    [
        lambda logits, _, labels: (logits, None if labels is None else F.cross_entropy(logits, labels)),
        lambda logits, _, labels: logits if labels is None else F.cross_entropy(logits, labels),
    ],
)
def test_an_own_loss_that_is_the_inferred_one_changes_nothing(ending):
    found = [tune(seeded(Returning, each), (X, Y), epochs=2) for each in (ending, lambda logits, *_: logits)]
    assert found[0].scores == found[1].scores
    assert found[0].context.learner.tunables.parameters.keys() == found[1].context.learner.tunables.parameters.keys()


def test_a_smoothed_loss_is_told_from_the_inferred_one_at_even_odds():
    model = seeded(Returning, lambda z, _, y: (z, None if y is None else F.cross_entropy(z, y, label_smoothing=0.3)))
    nn.init.zeros_(model.one.weight), nn.init.zeros_(model.one.bias)
    matches(model, loaders((X, Y)), lambda model, batch: model(*batch)[1])


def test_a_classifier_with_another_loss_is_scored_by_it_and_still_gives_classes():
    data = Data((X[:100], Y[:100]), test=(X[100:], Y[100:]))
    result = tune(seeded(Returning, weighted), data, refit=False, epochs=12)
    output = result.model(X[100:], Y[100:])
    assert result.score.value == pytest.approx(output["loss"].item(), rel=1e-4)
    assert result.scores.companion_score.value == pytest.approx(accuracy(result, X[100:], Y[100:]))
    assert result.predict_proba(X[100:]) == pytest.approx(output["logits"].softmax(1).detach().numpy(), abs=1e-5)
    by_f1 = tune(seeded(Returning, weighted), data, metric="f1_micro", refit=False)
    assert by_f1.score.value == pytest.approx(accuracy(by_f1, X[100:], Y[100:]))


@pytest.mark.parametrize("form", ["nested", "flat", "mapping"])
def test_two_heads_and_two_targets_reach_the_loss(form):
    items = {
        "nested": [(x, (y, value)) for x, y, value in zip(X, Y, VALUES, strict=True)],
        "flat": list(zip(X, Y, VALUES, strict=True)),
        "mapping": [(x, {0: y, 1: value}) for x, y, value in zip(X, Y, VALUES, strict=True)],
    }[form]

    class Heads(Returning):
        def forward(self, x):
            return super().forward(x)

    def loss_of(model, batch):
        return both_losses(model(batch[0]), batch[1:] if form == "flat" else batch[1])

    matches(seeded(Heads, heads), loaders(items), loss_of, loss=both_losses)


def test_a_step_may_give_several_outputs_and_targets():
    def step(model, batch):
        return model(batch[1]), (batch[0], batch[2])

    data = loaders((Y, X, VALUES))
    matches(seeded(Returning, heads), data, lambda *pair: both_losses(*step(*pair)), loss=both_losses, step=step)


def test_an_auxiliary_term_reaches_the_loss():
    def loss(output, y):
        return F.cross_entropy(output["logits"], y) + output["balance"]

    model = seeded(Returning, lambda logits, value, _: {"logits": logits, "balance": (value - 1).square().mean()})
    matches(model, loaders((X, Y)), lambda model, batch: loss(model(batch[0]), batch[1]), loss=loss)


def test_a_vae_with_a_summed_loss_is_reported_for_one_row():
    training = Training(lr=0.01, max_epochs=3, loss=elbo)
    data = loaders((X, X))
    context = context_of(model := seeded(Vae, noise=0.0), Data(data[0], val=data[1], test=data[2]), training=training)
    run, _ = train(context, 3)
    optimizer, expected = torch.optim.AdamW(model.parameters(), 0.01), []
    for _ in range(3):
        total = 0
        for x, _ in data[0]:
            optimizer.zero_grad()
            (loss := elbo(model(x), x)).backward()
            optimizer.step()
            total += loss.item()
        expected.append((total / 96, elbo(model(X[96:128]), X[96:128]).item() / 32))
    assert np.c_[run.train_loss, run.val_loss] == pytest.approx(np.array(expected), rel=1e-3)
    assert context.metric.label == "loss per row"


@pytest.mark.parametrize("seed", range(4))
def test_a_sum_is_told_from_a_mean_through_a_vaes_noise(seed):
    for loss, label in ((elbo, "loss per row"), (lambda output, x: elbo(output, x) / len(x), "loss")):
        torch.manual_seed(seed)
        assert context_of(Vae(noise=3.0), (X, X), training=Training(loss=loss), seed=seed).metric.label == label


def test_a_builder_that_is_told_its_outputs_may_have_any_loss():
    def loss(output, y):
        return F.cross_entropy(output[0], y) + output[1].square().mean()

    def build(n_outputs):
        assert n_outputs == 3
        return Returning(heads)

    matches_labels = tune(build, (X, Y), training={"loss": loss}).predict(X) == Y.numpy()
    assert matches_labels.mean() > 0.8
    summed = Training(loss=nn.CrossEntropyLoss(reduction="sum"))
    assert context_of("mlp", (X, Y), training=summed).evaluator.loss.label == "loss per row"


def test_a_model_that_returns_only_its_loss_needs_no_target():
    matches(seeded(OnlyLoss, noise=0.0), loaders((X,)), lambda model, batch: model(batch[0]))


def test_the_interval_of_a_batch_loss_is_as_wide_as_that_of_its_rows():
    x = torch.tensor(zoo.table(1300)[0])
    result = tune(seeded(OnlyLoss, noise=0.0), Data(TensorDataset(x[:100]), test=TensorDataset(x[100:])), epochs=1)
    rows = np.array([result.before_refit.fitted.model(row[None]).item() for row in x[100:]])
    assert result.score.value == pytest.approx(rows.mean(), rel=1e-4)
    assert 0.5 < (result.score.high - result.score.value) / (2 * rows.std() / len(rows) ** 0.5) < 2


def test_a_loss_of_the_first_output_keeps_working():
    def loss_of(model, batch):
        return F.cross_entropy(model(batch[0])[0], batch[1])

    context, _ = matches(seeded(Returning, heads), loaders((X, Y)), loss_of, loss=nn.CrossEntropyLoss())
    assert "mixup" in context.learner.tunables.parameters
    assert "first output" in context_of(seeded(Returning, heads), (X, Y)).learner.traits.notes[0]


@pytest.mark.parametrize(
    ("loss", "shape"),
    [
        (lambda output, y: (output[:, 0] - y).abs().mean(), (-1,)),
        (lambda output, y: (output - y).abs().mean(), (-1, 1)),
    ],
)
def test_a_target_is_never_broadcast_against_a_column(loss, shape):
    data = loaders((X, X[:, 0].reshape(shape)))
    matches(seeded(zoo.mlp, outputs=1), data, lambda model, batch: loss(model(batch[0]), batch[1]), loss=loss)


def frozen_curves(model, data, **training):
    """With the same rows for both curves and no learning, they must agree."""
    run, _ = train(context_of(model, Data(data, val=data, test=data), training=Training(lr=1e-12, **training)))
    return run.train_loss[0], run.val_loss[0]


def test_a_summed_loss_gives_both_curves_for_one_row():
    model = seeded(zoo.mlp)
    expected = F.cross_entropy(model(X), Y).item()
    assert frozen_curves(model, (X, Y), loss=nn.CrossEntropyLoss(reduction="sum")) == pytest.approx([expected] * 2)


def test_both_curves_are_means_over_tokens():
    def pad(rows):
        return pad_sequence(rows, True), pad_sequence([row % 3 for row in rows], True, -100)

    rows = [row[: 1 + number % 8] for number, row in enumerate(IDS)]
    model, (x, y) = seeded(lambda: nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 3))), pad(rows)
    expected = F.cross_entropy(model(x).mT, y).item()
    assert frozen_curves(model, DataLoader(rows, 2, collate_fn=pad)) == pytest.approx([expected] * 2)


class Learned(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, output, target):
        return F.cross_entropy(self.scale * output, target)


class WhileTraining(Returning):
    def forward(self, x, labels=None):
        return super().forward(x, labels if self.training else None)


@pytest.mark.parametrize(
    ("make", "data", "options", "message"),
    [
        (partial(Returning, lambda z, value, _: (z, value.mean())), (X, Y), {}, "terms of a loss"),
        (partial(Returning, heads), (X, (Y, VALUES)), {}, "several targets"),
        (partial(Returning, heads), (X, (Y, VALUES)), {"loss": nn.MSELoss()}, "The loss fails"),
        (partial(Returning, weighted), Data((X, Y), weight=1 + Y), {}, "a value for each row"),
        (partial(Returning, weighted), (X, Y), {"ensemble": 2}, "Leave out ensemble="),
        (partial(WhileTraining, weighted), (X, Y), {}, "only in training mode"),
        (Shifting, (IDS, IDS), {"loss": nn.CrossEntropyLoss()}, "learn to copy"),
        (zoo.mlp, (X, Y), {"loss": Learned()}, "trainable parameters"),
        (OnlyLoss, TensorDataset(X), {"metric": "rmse"}, "Drop metric="),
    ],
)
def test_what_cannot_be_trained_faithfully_is_refused(make, data, options, message):
    options = dict(options)
    with pytest.raises(InputError, match=message):
        context_of(seeded(make), data, training=Training(loss=options.pop("loss", None)), **options)


def test_a_faulty_loss_of_two_heads_is_not_run_on_the_rows_of_the_first():
    def loss(output, y):
        return (output[0] + output[1].view(3)).square().mean()

    with pytest.raises(InputError, match="fails on what the model returns"):
        context_of(seeded(Returning, heads), (X, Y), training=Training(loss=loss))


def test_a_loss_that_reads_the_users_own_model_is_refused():
    model = seeded(zoo.mlp)
    training = Training(loss=lambda output, y: F.cross_entropy(output, y) + model[0].weight.square().sum())
    with pytest.raises(InputError, match="trials train copies"):
        context_of(model, (X, Y), training=training)


def masks():
    x = torch.randn(96, 1, 4, 4, generator=torch.Generator().manual_seed(0))
    return x, (x + 0.5 * x.roll(1, 0) > 0.8).float()


def segmenter():
    return nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 1, 1))


CASES = {
    "nanoGPT": (Gpt, (IDS[:, :-1], IDS[:, 1:]), None, IDS[:9, :-1]),
    "causal": (Shifting, (IDS, IDS), None, IDS[:9]),
    "own loss": (partial(Returning, weighted), (X, Y), None, X[:9]),
    "two heads": (partial(Returning, heads), (X, (Y, VALUES)), both_losses, X[:9]),
    "VAE": (Vae, (X, X), elbo, X[:9]),
    "only a loss": (OnlyLoss, TensorDataset(X), None, None),
    "masks": (segmenter, masks(), None, masks()[0][:9]),
    "ignored rows": (zoo.mlp, (X, torch.where(X[:, 4] > 1, -100, Y)), None, X[:9]),
}


@pytest.mark.parametrize("case", CASES)
def test_a_result_prints_reports_saves_and_predicts(case, tmp_path):
    make, data, loss, x = CASES[case]
    result = tune(seeded(make), data, training={"loss": loss}, epochs=3)
    assert [trial.state.name for trial in result.study.trials] == ["COMPLETE"] * 2
    loaded = autoreg.load(result.save(tmp_path / "saved"), model=make())
    assert repr(loaded) == repr(result)
    assert result.scores.metric in loaded.report(tmp_path / "report.html").read_text()
    if x is None:
        with pytest.raises(InputError, match="no predictions"):
            loaded.predict(X)
    else:
        assert len(loaded.predict(x)) == 9
        assert np.array_equal(loaded.predict(x), result.predict(x))


def test_segmentation_follows_the_users_loop():
    def dice(logits, mask):
        chances = logits.sigmoid().flatten(1)
        return 1 - (2 * (chances * mask.flatten(1)).sum(1) / (chances.sum(1) + mask.flatten(1).sum(1))).mean()

    data = loaders(masks(), n_val=16)
    matches(seeded(segmenter), data, lambda model, batch: dice(model(batch[0]), batch[1]), loss=dice)


@pytest.mark.parametrize("metric", ["f1", "jaccard", "accuracy", "roc_auc"])
def test_masks_are_scored_by_pixel(metric):
    from sklearn import metrics

    x, y = masks()
    result = tune(seeded(segmenter), Data((x[:64], y[:64]), test=(x[64:], y[64:])), metric=metric, refit=False)
    said = (result.predict_proba if metric == "roc_auc" else result.predict)(x[64:])
    assert said.shape == y[64:].shape
    assert result.score.value == pytest.approx(
        getattr(metrics, f"{metric}_score")(y[64:].numpy().ravel(), said.ravel())
    )


@pytest.mark.parametrize(("ignored", "loss"), [(-100, None), (-1, nn.CrossEntropyLoss(ignore_index=-1))])
def test_rows_with_an_ignored_label_leave_the_classes_as_they_are(ignored, loss):
    y = torch.where(X[:, 4] > 0.5, ignored, Y)
    data = Data((X[:100], y[:100]), test=(X[100:], y[100:]))
    result = tune(seeded(zoo.mlp), data, training={"loss": loss}, refit=False)
    assert np.array_equal(result.predict(X), result.model(X).argmax(1))
    expected = F.cross_entropy(result.model(X[100:]), y[100:], ignore_index=ignored)
    assert result.score.value == pytest.approx(expected.item(), rel=1e-4)
