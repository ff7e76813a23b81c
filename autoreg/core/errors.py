"""The error for a mistake in a call, and the wording that such errors share."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class InputError(ValueError):
    """A wrong call or bad input. The message names the cause and the remedy."""


def did_you_mean(name: object, known: Iterable[object]) -> str:
    """A sentence that offers the known name nearest to a misspelt one, or else lists them."""
    names = {str(each).lower(): str(each) for each in known}
    if near := get_close_matches(str(name).lower(), names, n=1):
        return f"Did you mean {names[near[0]]!r}?"
    shown = list(names.values())
    return f"Choose from: {', '.join(shown[:30])}{', ...' if len(shown) > 30 else ''}."


@contextmanager
def naming_sklearn_version(fitted_with: str | None) -> Iterator[None]:
    """What one release of scikit-learn has fitted may fail under another, with an error that gives no hint of that."""
    try:
        yield
    except Exception as error:
        if fitted_with is None:
            raise
        installed = sys.modules["sklearn"].__version__
        if installed.split(".")[:2] == fitted_with.split(".")[:2]:
            raise
        raise InputError(
            f"This model was fitted with scikit-learn {fitted_with}, and may not work with {installed}. "
            f"Install scikit-learn=={fitted_with}, or tune again. The error was: {error}"
        ) from error
