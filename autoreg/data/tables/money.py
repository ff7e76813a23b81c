"""Keep amounts in different currencies from passing for the same numbers."""

from collections.abc import Hashable, Iterable

import pandas as pd

from autoreg.core.errors import InputError
from autoreg.data.tables.cells import as_text, currency

CURRENCIES = "autoreg_currencies"
"""Key in `DataFrame.attrs`: by column, the currency sign that its file had."""


def currencies(table: pd.DataFrame, names: Iterable[Hashable]) -> dict[str, str]:
    """The currency sign of those columns of numbers that have one, or had one in the table's file."""
    signs = {name: table.attrs.get(CURRENCIES, {}).get(name) for name in names}
    signs |= {name: currency(as_text(table[name])) for name in signs if table[name].dtype.kind == "O"}
    return {str(name): sign for name, sign in signs.items() if sign}


def require_same_currencies(ours: dict[str, str], theirs: dict[str, str]) -> None:
    for name, sign in theirs.items():
        if ours.get(name, sign) != sign:
            raise InputError(f"Column {name!r} is in {sign} here, but in {ours[name]} in training. Convert it.")
