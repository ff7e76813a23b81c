"""The error for a mistake in a call, and the wording that such errors share."""

from collections.abc import Iterable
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
