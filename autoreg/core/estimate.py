"""A figure together with its uncertainty."""

import math
import re
from dataclasses import dataclass

NOT_MEASURED = "not measured"


def figure(value: float, digits: int = 4) -> str:
    """A number as people write it: 123,500 and not 1.235e+05."""
    if math.isnan(value):
        return NOT_MEASURED
    text = f"{value:.{digits}g}"
    return f"{float(text):,.0f}" if "e+" in text and abs(value) < 1e12 else text


@dataclass(frozen=True, slots=True, repr=False)
class Estimate:
    """A value, and an interval that holds the truth with probability `level`.

    >>> f"{Estimate(0.912, 0.88, 0.94):.2f}"
    '0.91 (0.88 to 0.94)'
    >>> str(UNKNOWN)
    'not measured'
    """

    value: float
    low: float
    high: float
    level: float = 0.95

    @classmethod
    def without_interval(cls, value: float) -> "Estimate":
        """For a figure whose uncertainty was not measured."""
        return cls(value, math.nan, math.nan, math.nan)

    def __float__(self) -> float:
        return float(self.value)

    def __format__(self, spec: str) -> str:
        if math.isnan(self.value):
            return NOT_MEASURED
        digits = re.fullmatch(r"\.(\d+)g", spec or ".4g")
        value, low, high = (
            figure(each, int(digits[1])) if digits else format(each, spec) for each in (self.value, self.low, self.high)
        )
        if math.isnan(self.level):
            return value
        bounded = math.isfinite(self.low) and math.isfinite(self.high)
        return f"{value} ({low} to {high})" if bounded else f"{value} (too few rows for an interval)"

    def __repr__(self) -> str:
        return format(self)


UNKNOWN = Estimate(math.nan, math.nan, math.nan)
