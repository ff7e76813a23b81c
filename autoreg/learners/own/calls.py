"""What the user's training code calls. Outside `tune`, `diagnose` and `using`, these calls change nothing."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution

    from autoreg.learners.own.session import Session

SETTINGS_VARIABLE = "AUTOREG_SETTINGS"
TRIAL_VARIABLE = "AUTOREG_TRIAL"
"""Set by autoreg for a command that it runs: the folder through which the trial reports."""

T = TypeVar("T")
# Not a context variable: the user's code may log from a thread of its own, which would not inherit one.
_open_sessions: list["Session"] = []


def prepare(model: T) -> T:
    """Give `model`, in place, this trial's dropout and capacity. Call it before you make the optimiser.

    Any optimiser that steps the model's parameters then gets the trial's `lr_scale`, a multiplier on whatever your
    schedule says, and its `weight_decay`. A group that you gave no decay keeps none.
    """
    if session := current_session():
        session.prepare(model)
    return model


def log(**values: Any) -> None:
    """Add one point to the trial's curves, such as `log(val_loss=v, train_loss=t)`.

    It raises `optuna.TrialPruned` to stop the trial, so let that exception pass.
    """
    if session := current_session():
        session.log(values)


def suggest(name: str, own: T, distribution: "BaseDistribution") -> T:
    """A setting of your own, searched over an Optuna distribution. It is `own` in trial 0 and outside a study."""
    session = current_session()
    return session.suggest(name, own, distribution) if session else own


@contextmanager
def using(result: Any) -> Iterator[None]:
    """Within this block, `prepare` and `suggest` apply the winner of `result`, or of a saved result's folder."""
    from autoreg.core.errors import InputError
    from autoreg.learners.own.session import Session
    from autoreg.learners.own.settings import Settings

    settings = Settings.read(result) if isinstance(result, str | os.PathLike) else getattr(result, "settings", result)
    if not isinstance(settings, Settings):
        raise InputError(
            f"using takes the result of tuning your own training code, or its folder, not this {type(result).__name__}."
            " After tune(model, data), result.recipe() gives the settings as code."
        )
    with activate(session := Session(settings)):
        yield
    if settings.changes and session.models is None:
        warnings.warn(
            f"Nothing within using called autoreg.prepare, so {', '.join(settings.changes)} had no effect. For a "
            "LightningModule or a Hugging Face Trainer, call autoreg.prepare(model) there before you train.",
            stacklevel=3,
        )


@contextmanager
def activate(session: "Session") -> Iterator[None]:
    _open_sessions.append(session)
    try:
        yield
    finally:
        _open_sessions.remove(session)
        session.close()


def current_session() -> "Session | None":
    if _open_sessions:
        return _open_sessions[-1]
    return _session_of_process(os.environ.get(TRIAL_VARIABLE), os.environ.get(SETTINGS_VARIABLE))


@cache
def _session_of_process(trial_folder: str | None, settings_folder: str | None) -> "Session | None":
    if not trial_folder and not settings_folder:
        return None
    from autoreg.learners.own.channel import join_trial
    from autoreg.learners.own.session import Session
    from autoreg.learners.own.settings import Settings

    return join_trial(trial_folder) if trial_folder else Session(Settings.read(str(settings_folder)))
