"""What the first run of the user's code shows, and the settings of a later one. All of it travels as JSON."""

import json
import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from autoreg.core.errors import InputError
from autoreg.learners.parameters import Parameter


@dataclass
class Discovery:
    """The search space of the user's code, as watching one unchanged run shows it."""

    parameters: dict[str, Parameter] = field(default_factory=dict)
    """What `prepare` can change, and is known to act."""
    suggested: dict[str, tuple[Any, str]] = field(default_factory=dict)
    """For each call of `suggest`, the user's value and Optuna's JSON for its distribution."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Known parameters that cannot act here, with the reason."""
    faults: dict[str, str] = field(default_factory=dict)
    """The evidence for `stale_gradients`, `wrong_mode` and `stuck_schedule`, where there is any."""
    training: dict[str, Any] = field(default_factory=dict)
    """`optimizer` (its name), `decoupled` (its decay), `peak_lr`, `last_lr`, `steps` and `pretrained`, if seen."""
    closing_steps: int = 0
    """The optimiser's steps after the last log."""
    layouts: list[dict[str, Any]] = field(default_factory=list)
    """For each call of `prepare`, what later runs need to know of its model. See `layout.Layout`."""

    @property
    def own(self) -> dict[str, Any]:
        """The user's value of everything that can be searched."""
        suggested = {name: own for name, (own, _) in self.suggested.items()}
        return {name: each.own for name, each in self.parameters.items()} | suggested

    def n_parameters(self, params: dict[str, Any]) -> int | None:
        """How many weights the prepared models have with these settings. None for a shape that was never built."""
        if any(
            params.get(name, own) != own for name, (own, _) in self.suggested.items() if may_change_layers(name, own)
        ):
            return None
        key = shape_key(params.get("width", 1), params.get("depth", 0))
        sizes = [layout["sizes"].get(key) for layout in self.layouts]
        return sum(sizes) if sizes and None not in sizes else None

    @classmethod
    def from_dict(cls, plain: dict[str, Any]) -> Self:
        """The reverse of `dataclasses.asdict`, after JSON has made lists of the tuples."""
        found = cls(**plain)
        found.parameters = {name: Parameter(**with_tuples(each)) for name, each in plain["parameters"].items()}
        found.suggested = with_tuples(plain["suggested"])
        return found


def with_tuples(plain: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in plain.items()}


def may_change_layers(name: str, own: Any) -> bool:
    """A count or a choice may, unless its name shows that it is of the training. A rate or a strength does not."""
    if isinstance(own, float):
        return "width" in name.lower()
    return not re.search(r"batch_?size|epoch|step|warm|seed|patience|optim|sched|augment", name.lower())


def shape_key(width: float, depth: int) -> str:
    return f"{width:g},{depth:g}"


@dataclass(frozen=True)
class Settings:
    """Everything that a run needs in order to repeat one trial."""

    params: dict[str, Any]
    """A name that is left out keeps the user's own value."""
    discovery: Discovery
    most_logs: int | None = None
    """Once it has logged so often, a trial may return its model but not train on."""

    @property
    def changes(self) -> dict[str, Any]:
        """The values for `prepare` that differ from the user's own."""
        offered = self.discovery.parameters
        return {name: value for name, value in self.params.items() if name in offered and value != offered[name].own}

    def to_json(self) -> str:
        return json.dumps(asdict(self), default=lambda number: number.item())  # samplers may give NumPy's numbers

    @classmethod
    def from_json(cls, text: str) -> Self:
        plain = json.loads(text)
        return cls(plain["params"], Discovery.from_dict(plain["discovery"]), plain["most_logs"])

    @classmethod
    def read(cls, folder: str | os.PathLike[str]) -> Self:
        """From a saved result's manifest alone, so that neither the model nor its code is needed."""
        path = Path(folder).expanduser() / "result.json"
        try:
            return cls.from_json(json.loads(path.read_bytes())["result"]["fields"]["settings_json"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"No settings can be read from {path} ({error}). Name the folder of a saved result that came from "
                "tuning your own training code."
            ) from error
