"""Which kinds of dropout a model has or gets, and that each acts where it should."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests import torch_zoo as zoo
from tests.torch_zoo import context_of, seeded, train


class Functional(zoo.Net):
    def forward(self, x):
        x = F.dropout(F.relu(self.fc1(x)), 0.25, self.training)
        return self.fc3(F.relu(self.fc2(x)))


class OneDropoutEverywhere(zoo.Net):
    def __init__(self):
        super().__init__()
        self.drop = nn.Dropout(0.3)

    def forward(self, x):
        return self.drop(self.fc3(F.relu(self.fc2(self.drop(F.relu(self.fc1(self.drop(x))))))))


class HandWrittenAttention(nn.Module):
    def __init__(self, fused=False):
        super().__init__()
        self.embed, self.qkv, self.head = nn.Embedding(zoo.VOCABULARY, 8), nn.Linear(8, 24), nn.Linear(8, 3)
        self.fused = fused

    def forward(self, x):
        q, k, v = self.qkv(self.embed(x)).chunk(3, -1)
        mixed = F.scaled_dot_product_attention(q, k, v) if self.fused else (q @ k.mT).softmax(-1) @ v
        return self.head(mixed[:, -1])


class BareSkips(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(zoo.VOCABULARY, 8), nn.Linear(8, 3)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        x = self.embed(x)
        return self.head((x + self.attention(x, x, x, need_weights=False)[0])[:, -1])


def hugging_face(name, **settings):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(
        name, vocab_size=zoo.VOCABULARY, num_labels=3, pad_token_id=0, **settings
    )
    return transformers.AutoModelForSequenceClassification.from_config(config)


def bert():
    return hugging_face("bert", hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)


def distilbert():
    return hugging_face("distilbert", dim=8, n_layers=1, n_heads=2, hidden_dim=16)


def gpt2():
    return hugging_face("gpt2", n_embd=8, n_layer=1, n_head=2, n_positions=8, bos_token_id=1, eos_token_id=1)


CASES = {
    "mlp": (zoo.mlp, zoo.table, {"linear": 0, "input": 0}),
    "cnn": (zoo.cnn, zoo.images, {"linear": 0, "conv": 0, "input": 0}),
    "resnet": (zoo.ResNet, zoo.images, {"linear": 0, "conv": 0, "residual": 0, "input": 0}),
    "one-layer lstm": (lambda: zoo.Recurrent(1, 0.3), zoo.tokens, {"recurrent": 0, "embedding": 0}),
    "two-layer lstm": (lambda: zoo.Recurrent(2, 0.3), zoo.tokens, {"recurrent": 0.3, "embedding": 0}),
    "transformer": (zoo.Transformer, zoo.tokens, {"linear": 0.1, "attention": 0.1, "residual": 0.1, "embedding": 0}),
    "functional": (Functional, zoo.table, {"linear": 0.25, "input": 0}),
    "shared": (OneDropoutEverywhere, zoo.table, {"linear": 0.3, "input": 0}),
    "softmax": (HandWrittenAttention, zoo.tokens, {"linear": 0, "attention": 0, "embedding": 0}),
    "fused": (lambda: HandWrittenAttention(True), zoo.tokens, {"linear": 0, "attention": 0, "embedding": 0}),
    "bare skips": (BareSkips, zoo.tokens, {"linear": 0, "attention": 0, "residual": 0, "embedding": 0}),
    "bert": (bert, zoo.tokens, {"linear": 0.1, "attention": 0.1, "residual": 0.1, "embedding": 0.1}),
    "distilbert": (distilbert, zoo.tokens, {"linear": 0.2, "attention": 0.1, "residual": 0.1, "embedding": 0.1}),
    "gpt2": (gpt2, zoo.tokens, {"linear": 0, "attention": 0.1, "residual": 0.1, "embedding": 0.1}),
}


@pytest.mark.parametrize("name", CASES)
def test_each_kind_is_found_at_its_own_rate_and_changes_training(name):
    make, data, expected = CASES[name]
    context = context_of(seeded(make), data(120))
    found = {
        name: each.own for name, each in context.learner.tunables.parameters.items() if name.startswith("dropout_")
    }
    assert found == {f"dropout_{kind}": rate for kind, rate in expected.items()}

    none = dict.fromkeys(found, 0.0)
    without = train(context, **none)[0].train_loss
    for parameter in found:
        run, model = train(context, **none | {parameter: 0.45})
        assert run.train_loss != without, parameter
        assert not any(m._forward_hooks or m._forward_pre_hooks or "forward" in vars(m) for m in model.modules())
    assert train(context, **none)[0].train_loss == without


class Watched(nn.Module):
    """Wraps a layer, and records what reaches it in training."""

    seen = ()

    def __init__(self, layer):
        super().__init__()
        layer.register_forward_hook(Watched.record)
        self.layer, Watched.seen = layer, []

    @staticmethod
    def record(layer, args, output):
        if layer.training and torch.is_grad_enabled():
            Watched.seen.append(args[0].detach())

    def forward(self, x):
        return self.layer(x)


def seen_in_training(model, data, **params):
    context = context_of(model, data, weights="reset")
    Watched.seen.clear()  # the checks before training run the model too
    train(context, **params)
    return torch.cat(Watched.seen)


def test_added_conv_dropout_takes_whole_channels_at_the_rate_asked():
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.Tanh(), Watched(nn.Conv2d(16, 3, 6)), nn.Flatten())
    zeros = (seen_in_training(model, zoo.images(), dropout_conv=0.3) == 0).float().mean((2, 3))
    assert set(zeros.unique().tolist()) == {0, 1}
    assert zeros.mean() == pytest.approx(0.3, abs=0.04)


def test_added_embedding_dropout_takes_whole_tokens():
    model = nn.Sequential(nn.Embedding(zoo.VOCABULARY, 4), nn.Flatten(), Watched(nn.Linear(4 * zoo.LENGTH, 3)))
    zeros = (seen_in_training(model, zoo.tokens(), dropout_embedding=0.2).view(-1, 4) == 0).float().mean(1)
    assert set(zeros.unique().tolist()) == {0, 1}
    assert zeros.mean() == pytest.approx(0.2, abs=0.04)


def test_functional_dropout_gets_the_tuned_rate_in_place_of_its_own():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden, self.head = nn.Linear(5, 32), Watched(nn.Linear(32, 3))

        def forward(self, x):
            return self.head(F.dropout(self.hidden(x), p=0.5, training=self.training))

    seen = seen_in_training(Model(), zoo.table(), dropout_linear=0.1)
    assert (seen == 0).float().mean() == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize("end", [(), (nn.LogSoftmax(1),)])
def test_dropout_on_the_outputs_is_never_the_one_tuned(end):
    _, model = train(context_of(seeded(zoo.mlp, nn.Dropout(0.2), *end), zoo.table()), dropout_linear=0.4)
    assert model[5].p == 0


def test_tuned_rates_go_back_into_a_hugging_face_config():
    given = seeded(bert)
    _, model = train(
        context_of(given, zoo.tokens(120)), dropout_attention=0.3, dropout_residual=0.2, dropout_linear=0.4
    )
    rebuilt = type(model)(model.config)
    for each in (model, rebuilt):
        layer = each.bert.encoder.layer[0]
        attention = getattr(layer.attention.self, "dropout_prob", layer.attention.self.dropout.p)  # transformers 4, 5
        assert (attention, layer.output.dropout.p, each.dropout.p) == (0.3, 0.2, 0.4)
    assert "width" in context_of(given, zoo.tokens(120)).learner.tunables.left_out  # which the config would not follow
    assert given.config.attention_probs_dropout_prob == 0.1
