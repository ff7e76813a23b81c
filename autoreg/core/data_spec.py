"""`Data`: the user's description of their rows."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from autoreg.core.errors import InputError, did_you_mean


@dataclass(frozen=True, eq=False, repr=False)
class Data:
    """Rows to learn from, and what their columns mean.

    Each part is `(x, y)`, a `Dataset` or `DataLoader`, a DataFrame, or the path of a CSV or Parquet file.
    `target`, `id`, `groups`, `time` and `weight` are column names, or arrays beside arrays.
    """

    train: Any
    val: Any = None
    """Rows that choose the settings. Without `test`, half of them are kept for the score."""
    test: Any = None
    """Rows that give the score. They are never trained on."""
    _: KW_ONLY
    target: Any = None
    """Several columns make the task multi-label or multi-output."""
    task: Literal["classification", "regression"] | None = None
    id: Any = None
    """Keeps a row on its side of the split even if its other cells change."""
    groups: Any = None
    """Rows of one group (a patient, a shop) stay on one side of every split."""
    time: Any = None
    """Rows are split in this order, and the latest are scored. `False` says that dates are only attributes."""
    gap: Any = 0
    """Left out before each held-out block: a number of time steps, or a duration such as "7D"."""
    weight: Any = None
    """How much each row counts, in training and in the score."""
    positive: Any = None
    """The class of interest, for metrics such as precision, recall and F1."""

    def __post_init__(self) -> None:
        if self.task not in (None, *(tasks := ("classification", "regression"))):
            raise InputError(f"task cannot be {self.task!r}. {did_you_mean(self.task, tasks)}")
        if self.gap and self.role("time") is None:
            raise InputError("gap needs an order to be measured in. Pass time= too.")

    def role(self, name: str) -> Any:
        """The column or the values given as `id`, `groups`, `time` or `weight`, or None."""
        value = getattr(self, name)
        return None if value is False else value
