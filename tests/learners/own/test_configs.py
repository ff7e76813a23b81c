from dataclasses import dataclass
from functools import partial

import pytest
from torch import nn

from tests.learners.own.loops import run, train


@dataclass(frozen=True)
class Config:
    n_embd: int = 16
    n_head: int = 2
    n_layer: int = 2


class Attention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, size = config, config.n_embd
        layers = [
            nn.TransformerEncoderLayer(size, config.n_head, size, batch_first=True) for _ in range(config.n_layer)
        ]
        self.embed, self.blocks, self.head = nn.Linear(2, size), nn.Sequential(*layers), nn.Linear(size, 2)

    def forward(self, x):
        return self.head(self.blocks(self.embed(x.view(-1, 3, 2))).mean(1))


def test_a_model_is_built_again_from_a_changed_copy_of_its_config():
    config = Config()
    outcome = run(
        partial(train, lambda: Attention(config), epochs=1), {"width": 2.0, "depth": -1, "dropout_linear": 0.3}
    )
    assert outcome.model.config == Config(n_embd=32, n_layer=1) and config == Config()
    Attention(outcome.model.config).load_state_dict(outcome.model.state_dict())
    assert outcome.model.blocks[0].dropout.p == 0.3
    assert outcome.discovery.n_parameters({"width": 2.0, "depth": -1}) == sum(
        p.numel() for p in outcome.model.parameters()
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda model: nn.init.normal_(model.blocks[0].linear1.weight, std=0.02),
        lambda model: setattr(model.blocks[0], "norm_first", True),
        lambda model: setattr(model, "head", nn.Linear(16, 3)),
    ],
)
def test_a_model_that_was_changed_after_it_was_built_keeps_its_size(change):
    def build():
        change(model := Attention(Config()))
        return model

    assert {"width", "depth"} <= run(partial(train, build, epochs=1)).discovery.left_out.keys()


def test_a_fresh_hugging_face_model_is_resized():
    pytest.importorskip("transformers")
    from tests.learners.own.test_huggingface import bert

    training = partial(train, bert, call=lambda model, x: model(input_ids=(x > 0).long()).logits, epochs=1)
    model = run(training, {"width": 2.0, "depth": 1}).model
    assert model.classifier.in_features == model.config.hidden_size == 16 and len(model.bert.encoder.layer) == 2
