"""A figure together with its uncertainty."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Estimate:
    """A value, and an interval that holds the truth with probability `level`.

    >>> f"{Estimate(0.912, 0.88, 0.94):.2f}"
    '0.91 (0.88 to 0.94)'
    """

    value: float
    low: float
    high: float
    level: float = 0.95

    def __float__(self) -> float:
        return float(self.value)

    def __format__(self, spec: str) -> str:
        spec = spec or ".4g"
        return f"{self.value:{spec}} ({self.low:{spec}} to {self.high:{spec}})"

    def __str__(self) -> str:
        return format(self)
