"""Datasets and DataLoaders, with their collate_fn, sampler and transforms."""

import random
import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils import data as loading
from torch.utils.data import DataLoader, IterableDataset

from autoreg import Data
from autoreg.core.errors import InputError
from autoreg.data import datasets
from tests import torch_zoo as zoo
from tests.torch_zoo import accuracy, context_of, seeded, train, tune

X, Y = map(torch.tensor, zoo.table(300))


class Items(loading.Dataset):
    def __init__(self, item=lambda i: (X[i], Y[i]), size=None):
        self.item, self.size = item, len(X) if size is None else size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.item(index)


class Flow(IterableDataset):
    def __init__(self, start):
        self.start = start

    def __iter__(self):
        return iter(self.start())


def batches(context, seed=0):
    """One epoch of training, as (inputs, rows)."""
    blocks = context.learner.task.feed.blocks(context.problem.split.train, 32, np.random.default_rng(seed))
    return [(block.inputs, block.rows) for block in blocks]


FORMS = {
    "dataset": Items,
    "subset": lambda: loading.Subset(loading.TensorDataset(X, Y), range(50, 300)),
    "numpy and int": lambda: Items(lambda i: (X[i].double().numpy(), int(Y[i]))),
    "mapping by name": lambda: Items(lambda i: {"input": X[i], "note": "unused", "labels": Y[i]}),
    "mapping by place": lambda: Items(lambda i: {"features": X[i], "label": Y[i]}),
    "own collate": lambda: DataLoader(Items(), 32, collate_fn=lambda items: loading.default_collate(items)),
    "iterable": lambda: Flow(lambda: zip(X, Y, strict=True)),
    "shuffling iterable": lambda: Flow(lambda: ((X[i], Y[i]) for i in random.sample(range(len(X)), len(X)))),
}


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_learned(form, streamed, monkeypatch):
    if streamed:
        monkeypatch.setattr(datasets, "MAX_CACHED_BYTES", 0)
    result = tune(seeded(zoo.mlp), FORMS[form](), epochs=6)
    assert accuracy(result, *zoo.table(seed=1)) > 0.8
    if form not in ("subset", "shuffling iterable"):
        assert np.array_equal(result.predict(FORMS[form]()), result.predict(X))


def test_predictions_come_in_the_datasets_order_whatever_the_loader_does():
    result = tune(seeded(zoo.mlp), Items(lambda i: (X[i], "abc"[Y[i]])), epochs=6)
    expected = result.predict(X)
    assert (expected == np.array(list("abc"))[Y]).mean() > 0.8
    for loader in (
        DataLoader(Items(), 64, shuffle=True, drop_last=True),
        DataLoader(Items(), 64, sampler=loading.WeightedRandomSampler(Y + 1, 100)),
        DataLoader(loading.TensorDataset(X), 64),
        Items(lambda i: X[i]),
    ):
        assert np.array_equal(result.predict(loader), expected)
    some = DataLoader(Items(), 8, sampler=loading.SubsetRandomSampler(range(20, 60)))
    assert np.array_equal(result.predict(some), expected[20:60])


def test_random_transforms_are_drawn_anew_in_training_and_fixed_for_scoring():
    context = context_of(seeded(zoo.mlp), Items(lambda i: (X[i] + 0.1 * torch.randn(5), Y[i])))
    first, second = (batches(context)[0] for _ in range(2))
    assert np.array_equal(first[1], second[1])
    assert 0.1 < (first[0] - second[0]).std() < 0.2
    scored = [context.learner.task.feed.sample(context.problem.split.val).inputs for _ in range(2)]
    assert torch.equal(*scored)
    assert any("random transforms" in note for note in context.problem.notes)


def test_a_weighted_sampler_shapes_training_but_never_draws_held_out_rows():
    generator = torch.Generator().manual_seed(0)
    sampler = loading.WeightedRandomSampler(1 + 9 * (Y == 0), 3000, generator=generator)
    state, context = generator.get_state(), context_of(seeded(zoo.mlp), DataLoader(Items(), 16, sampler=sampler))
    rows = np.concatenate([rows for _, rows in batches(context)])
    assert set(rows) <= set(context.problem.split.train)
    assert (context.problem.y[rows] == 0).mean() == pytest.approx(10 / 12, abs=0.06)
    assert context.learner.tunables.parameters["batch_size"].own == 16
    assert torch.equal(generator.get_state(), state)


def test_subset_samplers_divide_one_dataset():
    train_rows, val_rows = (
        DataLoader(Items(), 32, sampler=loading.SubsetRandomSampler(rows)) for rows in (range(200), range(200, 300))
    )
    context = context_of(seeded(zoo.mlp), Data(train_rows, val=val_rows))
    seen = torch.cat([inputs for inputs, _ in batches(context)])
    assert sorted(seen[:, 0].tolist()) == sorted(X[:200, 0].tolist())


def test_a_batch_sampler_keeps_its_batches_and_shuffles_with_its_own_generator():
    class ByClass:
        rng = None

        def __iter__(self):
            groups = [np.flatnonzero(Y.numpy() == label) for label in range(3)]
            return (self.rng.permutation(group).tolist() for group in groups)

    sampler = ByClass()
    sampler.rng = np.random.default_rng(0)
    context = context_of(seeded(zoo.mlp), DataLoader(Items(), batch_sampler=sampler))
    assert [set(context.problem.y[rows]) for _, rows in batches(context)] == [{0}, {1}, {2}]
    assert not np.array_equal(batches(context, 0)[0][1], batches(context, 1)[0][1])
    assert "batch_sampler" in context.learner.tunables.left_out["batch_size"]


def sequences():
    rng = np.random.default_rng(0)
    return [torch.tensor(rng.integers(1, zoo.VOCABULARY, rng.integers(2, 12))) for _ in range(300)]


def test_ragged_per_token_targets():
    def pad(items):
        return pad_sequence(items, True), pad_sequence([item % 3 for item in items], True, -100)

    rows = sequences()
    model = seeded(lambda: nn.Sequential(nn.Embedding(zoo.VOCABULARY, 8), nn.Linear(8, 3)))
    result = tune(model, DataLoader(rows, 16, collate_fn=pad), epochs=4)
    predicted = result.predict(DataLoader(rows, 4, collate_fn=pad))
    assert all(np.array_equal(each[: len(row)], row % 3) for each, row in zip(predicted, rows, strict=True))
    assert result.score.value < 0.2


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(1, 8), nn.Linear(8, 2)

    def forward(self, rows):
        if not isinstance(rows, nn.utils.rnn.PackedSequence):
            rows = pack_sequence([row[:, None] for row in rows], enforce_sorted=False)
        return self.head(self.gru(rows)[1][-1])


@pytest.mark.parametrize(
    "join",
    [
        list,
        lambda rows: pad_sequence(rows, True, padding_side="left"),
        lambda rows: pack_sequence([row[:, None] for row in rows], False),
    ],
    ids=["list", "padded", "packed"],
)
def test_ragged_floating_point_rows(join):
    items = [(row / 3 - 2.1, int(row[-1] > 6)) for row in sequences()]
    loader = DataLoader(
        items, 32, collate_fn=lambda items: (join([x for x, _ in items]), torch.tensor([y for _, y in items]))
    )
    result = tune(
        seeded(Reader), loader, epochs=3, space={"lr": 0.05} | ({} if join is list else {"input_noise": 0.05})
    )
    assert accuracy(result, loader, [y for _, y in items]) > 0.85


def test_items_that_are_objects_are_not_taken_for_random():
    class Row:
        def __init__(self, i):
            self.x, self.y = X[i], Y[i]

    loader = DataLoader(Items(Row), 32, collate_fn=lambda rows: loading.default_collate([(r.x, r.y) for r in rows]))
    problem = context_of(seeded(zoo.mlp), loader).problem
    assert (len(set(problem.keys)), problem.notes) == (len(X), ())


def test_a_dataset_larger_than_memory_is_never_held(monkeypatch):
    monkeypatch.setattr(datasets, "MAX_CACHED_BYTES", 1 << 20)
    rows, width = 2000, 10_000  # 80 MB

    def item(i):
        return np.full(width, i % 2 + i / 1e4, np.float32), i % 2

    model = seeded(lambda: nn.Sequential(nn.AdaptiveAvgPool1d(2), nn.Linear(2, 2)))
    context = context_of(model, Items(item, rows), weights="reset")
    assert not isinstance(context.problem.inputs, np.ndarray)
    tracemalloc.start()
    try:
        run, _ = train(context, 2, lr=0.1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < rows * width * 4 / 3
    assert run.val_loss[-1] < 0.3


def broken(i):
    if i == 123:
        raise OSError("image file is truncated")
    return X[i], Y[i]


def read_once():
    items = zip(X, Y, strict=True)
    return Flow(lambda: items)


def shuffle_labels(items):
    x, y = loading.default_collate(items)
    return x, y[torch.randperm(len(y))]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Items(lambda i: (X[i, : 4 + i % 2], Y[i])), "collate_fn pads"),
        (lambda: Items(lambda i: X[i]), "have no target"),
        (lambda: Items(size=0), "empty"),
        (lambda: Items(broken), "Item 123 of the dataset cannot be read.*truncated"),
        (lambda: Items(lambda i: (X[i] * (np.nan if i == 77 else 1), Y[i])), "Item 77 of the train dataset holds NaN"),
        (loading.Dataset, "no __len__"),
        (read_once, "only once"),
        (lambda: DataLoader(Items(), batch_size=None), "batch_size=None"),
        (lambda: DataLoader(Items(), 32, collate_fn=shuffle_labels), "other targets each time"),
    ],
)
def test_mistakes_are_named_before_any_trial(make, message):
    with pytest.raises(InputError, match=message):
        context_of(seeded(zoo.mlp), make())


def test_one_image_without_its_row_axis_is_explained():
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(2 * X.shape[1], 3))
    images = X[:, None, None]
    result = tune(model, (images, Y), epochs=1, weights="reset")
    assert result.predict(images[0][None]) == result.predict(images)[0]
    with pytest.raises(InputError, match=r"x\[None\] for one row"):
        result.predict(images[0])
