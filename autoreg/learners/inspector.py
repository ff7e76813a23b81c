"""What diagnosis may ask about the inside of a model. The answers are plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from autoreg.core.options import Training
from autoreg.data.inputs import Rows
from autoreg.learners.runs import Run

Repair = Literal[
    "standardise_inputs", "raw_target", "drop_activation", "infer_loss", "register_layers", "batch_first", "leaky_units"
]


class Variant(NamedTuple):
    """A changed copy of the user's model, and how to train it."""

    model: Any
    training: Training
    weights: Literal["auto", "keep"] = "keep"


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """How a model is put together. Layers are given by name."""

    last_op: str = ""
    """The last operation on the outputs, such as "softmax"."""
    last_layer: str = ""
    loss: str | None = None
    """The class name of the user's own loss, where it is one of torch's."""
    unregistered: tuple[str, ...] = ()
    """Layers with weights in a plain list or dict."""
    unused: tuple[str, ...] = ()
    detached: tuple[str, ...] = ()
    """Used and trainable, but no gradient arrives."""
    randomness: float = 0.0
    """How far two passes over the same rows differ in eval mode, as a share of the outputs' spread."""
    random_layers: tuple[str, ...] = ()
    mixing: float = 0.0
    """The same for one row among other neighbours."""
    mixing_layers: Mapping[str, str] = field(default_factory=dict)
    """Those that could be the cause, each with the setting at fault."""
    in_train_mode: tuple[str, ...] = ()
    """Dropout and BatchNorm layers that were supplied in training mode."""
    batch_norms: tuple[str, ...] = ()
    dropout_into_norm: tuple[str, ...] = ()
    """BatchNorm layers that read a dropout's output directly."""
    dropout_before_norm: bool = False
    """Whether dropout of 0.25 or more comes anywhere before a BatchNorm."""
    dropout_after_selu: tuple[str, ...] = ()
    dropouts: tuple[tuple[str, str, float], ...] = ()
    """Each active dropout's name, kind and rate."""
    narrowest: tuple[str, int] | None = None
    """The hidden layer with the fewest units."""
    usual_lr: float | None = None
    """For this optimiser and model."""
    usual_decay: float | None = None
    pretrained: bool = False
    standardised_target: bool = False
    """Whether every run learns a standardised target, which the user's own loop may not."""
    stronger: Mapping[str, Any] = field(default_factory=dict)
    weaker: Mapping[str, Any] = field(default_factory=dict)
    """For an estimator: values of its parameters that regularise more, and less, than the user's."""


class Inspector:
    """By itself it sees nothing. A learner overrides what it can answer."""

    @property
    def minds_scale(self) -> bool:
        """Whether the scale of `inputs` can matter to the model."""
        return False

    def model_info(self) -> ModelInfo:
        return ModelInfo()

    def inputs(self, rows: Rows) -> np.ndarray | None:
        """The numbers that the model takes for these rows. None unless they are one array of quantities."""
        return None

    def outputs(self, run: Run | None, rows: Rows, mode: Literal["eval", "train", "recomputed"]) -> np.ndarray | None:
        """At the run's best epoch, or with the supplied weights. "recomputed" first measures BatchNorm's statistics
        again on training rows. None where the mode does not apply."""
        return None

    def dead_units(self, run: Run | None) -> dict[str, float]:
        """For each layer before a ReLU, the share of its units that no training row switches on."""
        return {}

    def variant(self, repair: Repair) -> Variant | None:
        """None if this model cannot be changed so."""
        return None
