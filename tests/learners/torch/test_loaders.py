"""A collate_fn that reorders rows, and a DataLoader's own settings."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader, RandomSampler, TensorDataset, default_collate

from autoreg import Data, Training
from autoreg.core.errors import InputError
from autoreg.data.collating import RowFinder
from tests import torch_zoo as zoo
from tests.plain_loop import assert_baseline_matches, loaders, plain_loop
from tests.torch_zoo import context_of, seeded, train


def sequences(count=120):
    """Few tokens, so that many rows start alike."""
    rng = np.random.default_rng(0)
    rows = {tuple(rng.integers(1, 4, rng.integers(2, 9))) for _ in range(2 * count)}
    return [(torch.tensor(row), int(row[-1] == 1)) for row in sorted(rows, key=hash)[:count]]


JOINS = {
    "padded": lambda rows: pad_sequence(rows, True),
    "left-padded": lambda rows: pad_sequence(rows, True, -1, "left"),
    "time first": pad_sequence,
    "packed": lambda rows: pack_sequence(rows, enforce_sorted=False),
    "list": list,
    "mapping": lambda rows: {"ids": pad_sequence(rows, True), "noise": torch.randint(2, (len(rows),))},
}


@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize("arrange", [lambda items: items.sort(key=lambda item: -len(item[0])), random.shuffle, len])
def test_each_row_is_traced_to_its_item(join, arrange):
    def collate(items):
        arrange(items)
        return JOINS[join]([x for x, _ in items]), torch.tensor([y for _, y in items])

    items = sequences(40)
    arranged = list(items)
    order = RowFinder(collate).order(items, collate(arranged))
    assert [id(items[place]) for place in order] == [id(item) for item in arranged]


def test_a_collate_that_augments_is_not_taken_to_reorder():
    def collate(items):
        x = torch.stack([x for x, _ in items])
        return x * (torch.rand(x.shape) > 0.3), torch.tensor([y for _, y in items])

    torch.manual_seed(0)
    items = [(torch.randint(2, (3,)), row % 2) for row in range(40)]
    assert RowFinder(collate).order(items, collate(items)).tolist() == list(range(40))


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(1, 8), nn.Linear(8, 2)

    def forward(self, packed):
        return self.head(self.gru(packed)[1][-1])


def packed(items):
    return pack_sequence([x[:, None].float() for x, _ in items], False), torch.tensor([y for _, y in items])


def longest_first(items):
    items.sort(key=lambda item: -len(item[0]))
    return packed(items)


def test_sorting_changes_no_weight_score_or_prediction():
    items, found = sequences(), []
    weight = np.random.default_rng(0).exponential(size=len(items))
    for collate in (packed, longest_first):
        loader = DataLoader(items, 16, shuffle=True, collate_fn=collate)
        context = context_of(seeded(Reader), Data(loader, weight=weight), training=Training(lr=0.02))
        run, _ = train(context, 2)
        found.append([run.train_loss, run.val_loss, context.learner.export([run]).outputs(loader)])
    for unsorted, sorted_ in zip(*found, strict=True):
        assert sorted_ == pytest.approx(unsorted, abs=1e-5)


def test_a_collate_that_drops_items_is_refused():
    with pytest.raises(InputError, match="one row for each item"):
        context_of(seeded(Reader), DataLoader(sequences(), 16, collate_fn=lambda items: packed(items[1:])))


def test_packed_sequences_follow_the_users_loop():
    data = loaders(sequences(128), collate_fn=longest_first)
    assert_baseline_matches(
        seeded(Reader), data, Training(lr=0.02, max_epochs=3), lambda model: torch.optim.AdamW(model.parameters(), 0.02)
    )


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("form", ["tensors", "items", "collated"])
def test_the_baseline_keeps_its_loaders_order_and_last_batch(form, drop_last):
    x, y = map(torch.tensor, zoo.table(129))
    items = TensorDataset(x[:65], y[:65]) if form == "tensors" else list(zip(x[:65], y[:65], strict=True))
    collate = (lambda items: default_collate(items)) if form == "collated" else None
    loader, model = DataLoader(items, 16, drop_last=drop_last, collate_fn=collate), seeded(zoo.mlp)
    val, test = (DataLoader(TensorDataset(x[part], y[part]), 32) for part in (slice(65, 97), slice(97, None)))
    context = context_of(model, Data(loader, val=val, test=test), training=Training(lr=0.02))
    run, _ = train(context, 3)
    _, expected = plain_loop(model, (loader, val, test), 3, lambda model: torch.optim.AdamW(model.parameters(), 0.02))
    assert run.val_loss == pytest.approx(expected, rel=1e-4)
    assert any("does not shuffle" in note for note in context.learner.traits.notes)


def test_a_random_sampler_keeps_its_number_of_samples():
    items = TensorDataset(*map(torch.tensor, zoo.table(100)))
    loader = DataLoader(items, 16, sampler=RandomSampler(items, replacement=True, num_samples=400))
    context = context_of(seeded(zoo.mlp), Data(loader, val=zoo.table(40, seed=1), test=zoo.table(40, seed=2)))
    assert len(context.learner.task.feed.batch_sizes(context.problem.split.train, 16)) == 25
