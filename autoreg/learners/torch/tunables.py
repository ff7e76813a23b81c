"""What can be changed about one network, and what to try first."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from autoreg.learners.parameters import Parameter, Params
from autoreg.learners.torch.guesses import Situation, first_guesses
from autoreg.learners.torch.inspect.probe import Probe
from autoreg.learners.torch.models.capacity import Chain, size_out
from autoreg.learners.torch.models.factory import Factory
from autoreg.learners.torch.parameters import central_lr, is_adam
from autoreg.learners.torch.train.optimization import Optimization


@dataclass(frozen=True)
class TorchTunables:
    parameters: Mapping[str, Parameter]
    left_out: Mapping[str, str]
    probe: Probe
    factory: Factory
    optimization: Optimization
    n_stages: int
    n_rows: int
    augment: Any
    """The most that the images seem to allow."""
    _sizes: dict[str, int] = field(default_factory=dict)

    def first_guesses(self, epochs: float) -> list[dict[str, Any]]:
        probe, own = self.probe, {name: each.own for name, each in self.parameters.items()}
        chain = Chain.of(probe.model, probe.trace)
        hidden = [probe.model.get_submodule(path) for path in chain.hidden(probe.model)] if chain else []
        situation = Situation(
            kinds=probe.trace.kinds | {site.kind for site in probe.trace.sites},
            pretrained=probe.pretrained and probe.suggests_training,
            classifies=probe.loss.target.is_classification,
            rows=self.n_rows,
            epochs=epochs,
            units=float(np.mean([size_out(layer) for layer in hidden] or [128])),
            layers=len(hidden) or 2,
            augment=self.augment,
        )
        guesses = first_guesses(situation, own)
        for guess in guesses:
            widths = self.parameters["width"].values if "width" in own else (1,)
            guess["width"] = min(max(guess["width"] * own.get("width", 1), widths[0]), widths[-1])
            guess["depth"] += own.get("depth", 0)
            guess["lr"] *= central_lr(probe, self.optimization, guess["width"] / own.get("width", 1))
            guess["trainable_layers"] = math.ceil(guess.get("trainable_layers", 1) * self.n_stages)
            guess["weight_decay"] *= 1 if self.optimization.decoupled else 1e-3
            if guess.get("clip_norm") and not is_adam(self.optimization):  # where hard clipping only lowers the rate
                guess["clip_norm"] = 1
        return guesses

    def n_parameters(self, params: Params) -> int:
        key = repr(self.factory.structure(params))
        if key not in self._sizes:
            model = self.factory.build(params) if self.factory.structure(params) else self.probe.model
            self._sizes[key] = sum(p.numel() for p in model.parameters())
        return self._sizes[key]
