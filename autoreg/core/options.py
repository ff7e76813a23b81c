"""How the user trains today, and the options of one call. Both are frozen and checked once."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, MISSING, dataclass, field, fields
from enum import Enum
from numbers import Integral, Real
from typing import Any, Literal

from autoreg.core.data_spec import Data
from autoreg.core.errors import InputError, did_you_mean
from autoreg.core.thresholds import Requirements


class Switch(Enum):
    OFF = "off"

    def __repr__(self) -> str:
        return "autoreg.OFF"


OFF = Switch.OFF
"""As a value in `space`: leave that aspect of the model as it is."""


def check_number(name: str, value: Any, *, least: float, whole: bool = False, strictly: bool = False) -> None:
    """Refuse anything but None or a finite number of at least `least`."""
    if value is None:
        return
    valid = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not (valid and math.isfinite(value) and (value > least if strictly else value >= least)):
        kind, bound = "a whole number" if whole else "a number", "above" if strictly else "of at least"
        raise InputError(f"{name} must be {kind} {bound} {least}, got {value!r}.")


def _check_choice(name: str, value: Any, *choices: str) -> None:
    if value not in (None, *choices):
        raise InputError(f"{name} cannot be {value!r}. {did_you_mean(value, choices)}")


def _use_plain_numbers(options: Any) -> None:
    """NumPy's can neither seed `random` nor be stored as JSON."""
    for name, value in vars(options).items():
        if isinstance(value, Real) and hasattr(value, "item"):
            object.__setattr__(options, name, value.item())


@dataclass(frozen=True)
class Training:
    """How you train your PyTorch model today. This is the baseline that tuning must beat."""

    optimizer: Callable[..., Any] | None = None
    """A torch optimiser class, or a function of the parameters or of the model that returns one optimiser or a list.
    Every trial then uses it. By default AdamW."""
    lr: float | None = None
    """By default the optimiser's own: 1e-3 for AdamW."""
    weight_decay: float | None = None
    """By default the optimiser's own: 1e-2 for AdamW."""
    batch_size: int | None = None
    """By default your `DataLoader`'s, or else 64."""
    max_epochs: int = 100
    patience: int | None = 10
    """Stop after this many epochs without a better validation score. None never stops early."""
    min_delta: float = 0.0
    """The least change of the validation score that resets the patience."""
    scheduler: Callable[..., Any] | None = None
    """Maps the optimiser to a torch scheduler. It may also take `total_steps`, `steps_per_epoch` and `epochs`."""
    loss: Callable[[Any, Any], Any] | None = None
    """Any `callable(output, target)`. By default cross-entropy or squared error, as the task needs."""
    step: Callable[[Any, Any], tuple[Any, Any]] | None = None
    """`step(model, batch)` returns `(output, target)`, for a model that is not simply called on its inputs."""
    _: KW_ONLY
    scheduler_interval: Literal["step", "epoch"] | None = None
    """When the scheduler is stepped. By default this is inferred from its length."""
    clip_norm: float | None = None
    """The `max_norm` of `clip_grad_norm_`."""
    accumulation_steps: int = 1
    """The number of batches whose gradients are averaged for one update."""
    mixed_precision: Literal["bfloat16", "float16"] | None = None
    """Run the forward pass under `torch.autocast`. With "float16" the loss is scaled."""

    def __post_init__(self) -> None:
        _use_plain_numbers(self)
        for name in ("max_epochs", "min_delta", "accumulation_steps"):
            if getattr(self, name) is None:
                raise InputError(f"Training({name}=...) got None. Pass a number, or leave it out.")
        remedies = {
            "optimizer": "the class, such as torch.optim.SGD, or partial(torch.optim.SGD, momentum=0.9)",
            "scheduler": "a function of the optimiser, such as partial(StepLR, step_size=10)",
            "loss": "a function of (output, target), such as torch.nn.L1Loss()",
            "step": "a function of (model, batch) that returns (output, target)",
        }
        for name, remedy in remedies.items():
            value = getattr(self, name)
            if value is not None and (not callable(value) or (name == "loss" and isinstance(value, type))):
                raise InputError(f"Training({name}=...) got {type(value).__name__} {value!r:.60}. Pass {remedy}.")
        self._fill_defaults()
        for name in ("lr", "clip_norm"):
            check_number(name, getattr(self, name), least=0, strictly=True)
        for name in ("weight_decay", "min_delta"):
            check_number(name, getattr(self, name), least=0)
        for name in ("batch_size", "max_epochs", "patience", "accumulation_steps"):
            check_number(name, getattr(self, name), least=1, whole=True)
        _check_choice("scheduler_interval", self.scheduler_interval, "step", "epoch")
        _check_choice("mixed_precision", self.mixed_precision, "bfloat16", "float16")
        if self.scheduler_interval and self.scheduler is None:
            raise InputError("Training has a scheduler_interval but no scheduler. Pass both, or neither.")

    def _fill_defaults(self) -> None:
        """A value that a function writes into its optimiser stays None here: it shows only once that is made."""
        own = inspect.signature(self.optimizer).parameters if self.optimizer else {}
        usual = {"lr": 1e-3 if takes_lr(self.optimizer) else None, "weight_decay": None if self.optimizer else 1e-2}
        for name in usual:
            if getattr(self, name) is None:
                default = own[name].default if name in own else None
                object.__setattr__(self, name, default if isinstance(default, Real) else usual[name])
        if self.mixed_precision is not None:  # which may be given as a torch.dtype
            object.__setattr__(self, "mixed_precision", str(self.mixed_precision).removeprefix("torch."))


def takes_lr(optimizer: Callable[..., Any] | None) -> bool:
    arguments = inspect.signature(optimizer).parameters.values() if optimizer else ()
    return optimizer is None or any(each.name == "lr" or each.kind is each.VAR_KEYWORD for each in arguments)


def _option(default: Any, meaning: str, *, shown: bool = True) -> Any:
    """A class as the `default` is called for each call. An option that is not `shown` stays out of all text."""
    if isinstance(default, type):
        return field(default_factory=default, metadata={"meaning": meaning})
    return field(default=default, repr=shown, metadata={"meaning": meaning})


@dataclass(frozen=True, kw_only=True)
class Options:
    """The one list of `tune`'s options. Its signature, its help and the scikit-learn wrappers are made from it."""

    timeout: float | None = _option(None, "Seconds for the whole call.")
    n_trials: int | None = _option(
        None, "Trials in the whole study. With no budget, it stops when more search is unlikely to pay."
    )
    trainings: float | None = _option(
        None, "A budget of so many times the epochs, or `log` calls, of your own training, the baseline included."
    )
    metric: Any = _option(
        None, "A scikit-learn scorer or its name, by default log loss or RMSE. For your own code, a name that it logs."
    )
    direction: Literal["minimize", "maximize"] | None = _option(
        None, "For a metric that your own code logs, if its name does not show which way is better."
    )
    goal: float | None = _option(None, "The score that you want.")
    min_precision: float | None = _option(None, "The least share of the flagged rows that must be positive.")
    min_recall: float | None = _option(None, "The least share of the positive rows that must be flagged.")
    costs: Mapping[str, float] | None = _option(None, 'Of each mistake: `{"false_positive": 1, "false_negative": 5}`.')
    training: Training = _option(Training, "How you train today, which is the baseline.")
    trainer: Mapping[str, Any] | None = _option(None, "For a `LightningModule`, the arguments of Lightning's Trainer.")
    space: Mapping[str, Any] = _option(
        dict, "By parameter name: an Optuna distribution to search, a value to fix, or `autoreg.OFF`."
    )
    max_parameters: int | None = _option(None, "No larger model is tried.")
    prefer: Literal["smallest", "fastest"] | None = _option(
        None, "Return the smallest model, or the quickest to predict, of those that are nearly as good as the best."
    )
    within: float | None = _option(None, "With `prefer`, the share of the best's loss to give up, by default 0.01.")
    sampler: Any = _option(None, 'Any of Optuna\'s, `"random"`, `"grid"` or an `autoreg.RefiningGrid`.')
    pruner: Any = _option(None, "Any of Optuna's, in place of successive halving.")
    weights: Literal["auto", "keep", "reset"] = _option(
        "auto", '`"keep"` starts every trial from the supplied weights, and `"reset"` from fresh ones.'
    )
    refit: bool = _option(True, "Whether the returned model also learns from the rows that were held out.")
    ensemble: int = _option(1, "Return a blend of up to this many models.")
    storage: Any = _option(
        None, "A folder, a database URL or an Optuna storage. The same call then continues its study.", shown=False
    )
    study_name: str | None = _option(None, "Tells studies in one storage apart.")
    incumbent: Any = _option(None, "An earlier result or its folder, to set `result.improved`.", shown=False)
    n_jobs: int | None = _option(None, "Cores to use, by default all. For your own code, trials at once, by default 1.")
    device: Any = _option(None, "A torch device, or a list of them. By default every visible accelerator.")
    seed: int = _option(0, "Without `timeout`, the same seed gives the same result.")
    progress: bool = _option(True, "Whether to show progress on standard error.")

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Options":
        """Options from keyword arguments, where None means the default."""
        known = [each.name for each in fields(cls)]
        for name in given.keys() - known:
            homes = {
                Training: f"training=autoreg.Training({name}=...)",
                Data: f"autoreg.Data(data, {name}=...) as the data",
            }
            calls = [call for home, call in homes.items() if name in {each.name for each in fields(home)}]
            remedy = f"Pass {calls[0]}." if calls else did_you_mean(name, known)
            raise InputError(f"There is no option {name!r}. {remedy}")
        return cls(**{name: value for name, value in given.items() if value is not None})

    @property
    def requirements(self) -> Requirements | None:
        return Requirements.of(self.min_precision, self.min_recall, self.costs)

    def describe(self) -> dict[str, str]:
        """The options that differ from the defaults, as text. The storage is left out: it may hold a password."""
        usual = Options()
        given = {each.name: getattr(self, each.name) for each in fields(self) if each.repr and each.name != "progress"}
        return {name: repr(value) for name, value in given.items() if repr(value) != repr(getattr(usual, name))}

    def __post_init__(self) -> None:
        _use_plain_numbers(self)
        check_number("timeout", self.timeout, least=0, strictly=True)
        check_number("goal", self.goal, least=-math.inf)
        check_number("seed", self.seed, least=0, whole=True)
        for name in ("n_trials", "ensemble"):
            check_number(name, getattr(self, name), least=1, whole=True)
        check_number("max_parameters", self.max_parameters, least=1)
        check_number("trainings", self.trainings, least=1)
        _check_choice("direction", self.direction, "minimize", "maximize")
        if self.n_jobs != -1:
            check_number("n_jobs", self.n_jobs, least=1, whole=True)
        _check_choice("weights", self.weights, "auto", "keep", "reset")
        self._check_preference()
        if not isinstance(self.training, Training):
            raise InputError(f"training must be an autoreg.Training(...), got {type(self.training).__name__}.")
        if not isinstance(self.space, Mapping):
            raise InputError(f"space must be a dict from parameter names, got {type(self.space).__name__}.")

    def _check_preference(self) -> None:
        _check_choice("prefer", self.prefer, "smallest", "fastest")
        check_number("within", self.within, least=0)
        if self.within is not None and self.prefer is None:
            raise InputError(
                'within is the loss to give up for a smaller or faster model, so it needs prefer="smallest" or '
                'prefer="fastest" too.'
            )
        if self.prefer and self.ensemble > 1:
            raise InputError(
                f"A blend of {self.ensemble} models is never the {self.prefer}. Leave out ensemble or prefer."
            )


def option_defaults() -> dict[str, Any]:
    return {each.name: None if each.default is MISSING else each.default for each in fields(Options)}


def list_options(function: Callable[..., Any], **defaults: Any) -> None:
    """Show each option in the signature and the help of a function that takes them as `**options`."""
    signature, defaults = inspect.signature(function), option_defaults() | defaults
    *others, _ = signature.parameters.values()
    options = [each.replace(default=defaults[name]) for name, each in inspect.signature(Options).parameters.items()]
    function.__signature__ = signature.replace(parameters=[*others, *options])  # type: ignore[attr-defined]
    meanings = (f"\n    {each.name}: {each.metadata['meaning']}" for each in fields(Options))
    function.__doc__ = inspect.cleandoc(function.__doc__ or "Args:") + "".join(meanings)
