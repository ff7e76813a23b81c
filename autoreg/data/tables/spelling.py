"""Tell which words are one word, as different people type it."""

import re
import unicodedata
from collections.abc import Iterable

import pandas as pd

from autoreg.data.tables.cells import MANY_VALUES


def folded(word: str) -> str:
    """A word without what differs between typists: case, spacing, full-width letters and a closing full stop."""
    return " ".join(unicodedata.normalize("NFKC", word).casefold().split()).removesuffix(".")


def usual_spellings(words: Iterable[str]) -> dict[str, str]:
    """For each of `words`, the first of them that differs from it only as `folded` allows, without space round it."""
    first: dict[str, str] = {}
    usual = {}
    for word in words:
        key = folded(word)
        # Case carries meaning in letters and codes: a and A, Co and CO, aBc and AbC.
        if (len(key) < 3 and key != "no") or re.search("[a-z][A-Z]", word):
            key = word.strip().removesuffix(".")
        usual[word] = first.setdefault(key, word.strip())
    return usual


def with_one_spelling(text: pd.Series) -> pd.Series:
    """A column of repeated words with "yes", "Yes" and "YES" all spelt the commonest way."""
    counts = text.value_counts()
    if len(counts) > min(1000, max(MANY_VALUES, len(text) // 2)):
        return text
    changes = {word: usual for word, usual in usual_spellings(counts.index.tolist()).items() if word != usual}
    return text.replace(changes) if changes else text
