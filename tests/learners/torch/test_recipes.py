"""Recipes as people write them: the baseline's curves must be those of a plain loop (promise 13)."""

import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW, SparseAdam
from torch.optim import lr_scheduler as schedulers

from autoreg import Training
from tests import torch_zoo as zoo
from tests.plain_loop import assert_baseline_matches, cross_entropy, loaders
from tests.unusual_layers import Experts, LoraLinear

EPOCHS, STEPS = 4, 6
TOTAL = EPOCHS * STEPS
ROWS = 16 * STEPS + 64
training = partial(Training, max_epochs=EPOCHS)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def tensors(make):
    return loaders(tuple(map(torch.tensor, make(ROWS))))


def adamw(lr):
    return lambda model: AdamW(model.parameters(), lr=lr)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(2))
        self.bn1, self.bn2 = nn.BatchNorm2d(width), nn.BatchNorm2d(width)

    def forward(self, x):
        return F.relu(x + self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))))


def test_a_resnet_with_one_cycle_sgd():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), Block(4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))
    sgd = partial(SGD, lr=0.01, momentum=0.9, weight_decay=5e-4, nesterov=True)
    cycle = partial(schedulers.OneCycleLR, max_lr=0.1, epochs=EPOCHS, steps_per_epoch=STEPS)
    context, _ = assert_baseline_matches(
        model,
        tensors(zoo.images),
        training(sgd, scheduler=cycle),
        lambda model: sgd(model.parameters()),
        scheduler=cycle,
        after_step=True,
    )
    assert context.learner.engines.path_check.agrees


class GPT(nn.Module):
    def __init__(self, vocabulary=12, width=16):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(vocabulary, width), nn.Embedding(8, width)
        self.ln, self.qkv, self.proj = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.lm_head = nn.Linear(width, vocabulary, bias=False)
        self.wte.weight = self.lm_head.weight

    def forward(self, ids):
        x = self.wte(ids) + 0.1 * self.wpe(torch.arange(ids.shape[1]))
        return self.lm_head(
            x + self.proj(F.scaled_dot_product_attention(*self.qkv(self.ln(x)).chunk(3, -1), is_causal=True))
        )

    def configure_optimizers(self, weight_decay, learning_rate):
        groups = [
            {"params": [p for p in self.parameters() if p.dim() >= 2], "weight_decay": weight_decay},
            {"params": [p for p in self.parameters() if p.dim() < 2], "weight_decay": 0.0},
        ]
        return AdamW(groups, lr=learning_rate, betas=(0.9, 0.95))


def test_a_small_gpt_with_groups_warm_up_accumulation_and_clipping():
    ids = (torch.randint(12, (ROWS, 1)) + torch.randint(1, 3, (ROWS, 8)).cumsum(1)) % 12

    def factor(it):
        return (it + 1) / 3 if it < 3 else 0.1 + 0.45 * (1 + math.cos(math.pi * min(1, (it - 3) / (TOTAL / 2 - 3))))

    def make(model):
        return model.configure_optimizers(0.5, 0.02)

    schedule = partial(schedulers.LambdaLR, lr_lambda=factor)
    assert_baseline_matches(
        GPT(),
        loaders((ids[:, :-1], ids[:, 1:])),
        training(make, scheduler=schedule, clip_norm=0.2, accumulation_steps=2),
        make,
        loss_of=lambda model, batch: F.cross_entropy(model(batch[0]).mT, batch[1]),
        scheduler=schedule,
        after_step=True,
        clip=0.2,
        accumulate=2,
    )


def test_a_hugging_face_classifier_with_linear_warm_up():
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=32,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        num_labels=3,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
        initializer_range=0.2,
    )
    ids = torch.randint(1, 7, (ROWS, 6))
    items = [{"input_ids": row, "attention_mask": torch.ones_like(row), "labels": row[0] % 3} for row in ids]
    schedule = partial(transformers.get_linear_schedule_with_warmup, num_warmup_steps=3)
    assert_baseline_matches(
        transformers.BertForSequenceClassification(config),
        loaders(items),
        training(lr=0.01, scheduler=schedule, clip_norm=1),
        adamw(0.01),
        loss_of=lambda model, batch: model(**batch).loss,
        scheduler=partial(schedule, num_training_steps=TOTAL),
        after_step=True,
        clip=1,
    )


def test_lora_layers_that_merge_in_eval_mode():
    model = nn.Sequential(LoraLinear(5, 16), nn.ReLU(), LoraLinear(16, 3))
    assert_baseline_matches(model, tensors(zoo.table), training(lr=0.03), adamw(0.03))


@pytest.mark.parametrize("settings", [{}, {"optimizer": partial(SGD, momentum=0.9, weight_decay=0.1)}])
def test_experts_that_only_some_batches_reach(settings):
    make = settings.get("optimizer", partial(AdamW, weight_decay=0.1))
    given = training(lr=0.05, weight_decay=0.1, **settings)
    assert_baseline_matches(Experts(), tensors(zoo.table), given, lambda model: make(model.parameters(), lr=0.05))


@pytest.mark.parametrize("accumulate", [2, 4])
def test_accumulation_with_clipping_on_the_fast_path(accumulate):
    given = training(lr=0.03, clip_norm=0.1, accumulation_steps=accumulate)
    assert_baseline_matches(zoo.mlp(), tensors(zoo.table), given, adamw(0.03), clip=0.1, accumulate=accumulate)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision(dtype):
    def loss_of(model, batch):
        return F.cross_entropy(model(batch[0]).float(), batch[1])

    given = training(SGD, lr=0.5, mixed_precision=dtype, clip_norm=0.5)
    assert_baseline_matches(
        zoo.mlp(),
        tensors(zoo.table),
        given,
        lambda model: SGD(model.parameters(), 0.5),
        loss_of=loss_of,
        autocast=dtype,
        clip=0.5,
        rel=2e-6,
    )


def test_a_step_that_zeroes_the_gradients():
    def step(model, batch):
        model.zero_grad()
        return model(batch[0]), batch[1]

    context, _ = assert_baseline_matches(zoo.mlp(), tensors(zoo.table), training(lr=0.02, step=step), adamw(0.02))
    assert context.learner.engines.path_check.agrees


def test_fine_tuning_with_a_rate_for_each_part_and_an_optimiser_that_closes_over_the_model():
    def make(model):
        groups = [{"params": model[0].parameters(), "lr": 0.002}, {"params": model[4].parameters()}]
        return Adam(groups, lr=0.03, weight_decay=0.01)

    model, schedule = zoo.mlp(), partial(schedulers.CosineAnnealingLR, T_max=EPOCHS)
    given = training(lambda params, lr: make(model), scheduler=schedule)
    assert_baseline_matches(model, tensors(zoo.table), given, make, scheduler=schedule)


def test_sparse_embeddings_with_two_optimisers():
    def make(model):
        return [SparseAdam(model[0].parameters(), lr=0.1), Adam(model[1].parameters(), lr=0.02)]

    ids = torch.randint(60, (ROWS, 2))
    model = nn.Sequential(nn.EmbeddingBag(60, 8, sparse=True), nn.Linear(8, 3))
    assert_baseline_matches(model, loaders((ids, ids[:, 0] % 3)), training(make), make)


def test_sparse_embeddings_with_the_default_optimiser_train_as_dense_ones():
    def make(model):
        model[0].sparse = False
        return AdamW(model.parameters(), lr=0.05)

    ids = torch.randint(20, (ROWS, 2))
    model = nn.Sequential(nn.EmbeddingBag(20, 8, sparse=True), nn.Linear(8, 3))
    assert_baseline_matches(model, loaders((ids, ids[:, 0] % 3)), training(lr=0.05), make)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs a newer torch")
def test_muon_for_the_matrices_and_adamw_for_the_rest():
    def make(model):
        matrices, others = ([p for p in model.parameters() if (p.ndim == 2) == wanted] for wanted in (True, False))
        return [torch.optim.Muon(matrices, lr=0.05), AdamW(others, lr=0.01)]

    schedule = partial(schedulers.CosineAnnealingLR, T_max=TOTAL)
    given = training(make, scheduler=schedule)
    assert_baseline_matches(zoo.mlp(), tensors(zoo.table), given, make, scheduler=schedule, after_step=True)


@pytest.mark.parametrize("mode", ["min", "max"])
def test_a_rate_that_falls_when_the_validation_score_stalls(mode):
    def accuracy(model, batch):
        return (model(batch[0]).argmax(1) == batch[1]).double().mean()

    schedule = partial(schedulers.ReduceLROnPlateau, mode=mode, patience=0, factor=0.3)
    assert_baseline_matches(
        zoo.mlp(),
        tensors(zoo.table),
        Training(lr=0.03, max_epochs=8, scheduler=schedule),
        adamw(0.03),
        scheduler=schedule,
        watch=accuracy if mode == "max" else cross_entropy,
    )


def warm_up_then_cosine(optimizer):
    parts = [schedulers.LinearLR(optimizer, 0.1, total_iters=5), schedulers.CosineAnnealingLR(optimizer, TOTAL - 5)]
    return schedulers.SequentialLR(optimizer, parts, [5])


@pytest.mark.parametrize(
    "schedule", [warm_up_then_cosine, partial(schedulers.CyclicLR, base_lr=0.001, max_lr=0.03, step_size_up=5)]
)
def test_other_schedules_that_count_steps(schedule):
    given = training(lr=0.03, scheduler=schedule)
    assert_baseline_matches(zoo.mlp(), tensors(zoo.table), given, adamw(0.03), scheduler=schedule, after_step=True)


class Spectral(nn.Module):
    """Has complex weights, as a Fourier neural operator does."""

    def __init__(self):
        super().__init__()
        self.head, self.modes = nn.Linear(5, 3), nn.Parameter(torch.randn(3, dtype=torch.cfloat))

    def forward(self, x):
        return self.head(torch.fft.irfft(torch.fft.rfft(x) * self.modes, 5))


class ClampedInEval(nn.Module):
    """Gives a weight new storage at a moment when no probe is looking."""

    def __init__(self):
        super().__init__()
        self.net = zoo.mlp()

    def train(self, mode=True):
        self.net[0].weight.data = self.net[0].weight.data.clamp(-50, 50)
        return super().train(mode)

    def forward(self, x):
        return self.net(x)


class ViewsInTraining(nn.Module):
    """Needs its channels first in memory, but only in training mode."""

    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 4, 7), nn.Linear(16, 3)

    def forward(self, x):
        x = self.conv(x).tanh()
        return self.head(x.view(len(x), -1) if self.training else x.flatten(1))


@pytest.mark.parametrize(
    ("make", "data"), [(Spectral, zoo.table), (ClampedInEval, zoo.table), (ViewsInTraining, zoo.images)]
)
def test_a_model_that_the_fast_path_would_get_wrong_trains_on_stock_pytorch(make, data):
    context, _ = assert_baseline_matches(make(), tensors(data), training(lr=0.02), adamw(0.02))
    assert not context.learner.engines.path_check.agrees
