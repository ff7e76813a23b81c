"""The script that trains the scored model again. It is written at once, so that a loaded result has it too."""

from collections.abc import Sequence

from autoreg.core.errors import InputError
from autoreg.learners.protocol import Learner
from autoreg.learners.runs import Run


def write_recipe(learner: Learner, runs: Sequence[Run]) -> tuple[str | None, list[str]]:
    """The source, or else a note that says why there is none: that must not cost the user their search."""
    try:
        return learner.extensions.recipe(runs) if learner.extensions.recipe else None, []
    except Exception as error:
        return None, [f"No recipe could be written ({type(error).__name__}: {error})."]


def full_recipe(source: str | None, threshold: float | None) -> str:
    if source is None:
        raise InputError(
            "This result has no recipe: its notes say why, or else an earlier version of autoreg saved it. "
            "Use result.model, or tune again."
        )
    cut = f"\n\nTHRESHOLD = {threshold!r}  # the probability from which the positive class is predicted\n"
    return source + cut * (threshold is not None)
