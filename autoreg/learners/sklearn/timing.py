"""Foresee how long a fit will take, since it cannot be interrupted."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Pace:
    """One timed fit of so many rows or iterations. Time grows as their number to the `power`."""

    amount: float
    seconds: float
    power: float = 1.0

    def seconds_for(self, amount: float) -> float:
        return self.seconds * (amount / self.amount) ** self.power

    def amount_in(self, seconds: float) -> float:
        return self.amount * (max(seconds, 0.0) / max(self.seconds, 1e-9)) ** (1 / self.power)

    def then(self, amount: float, seconds: float) -> "Pace":
        """After a larger fit. Fixed costs flatten the first steps, so the power falls no faster than halfway."""
        if amount < 1.5 * self.amount or min(seconds, self.seconds) <= 0:
            return Pace(amount, seconds, self.power)
        measured = math.log(seconds / self.seconds) / math.log(amount / self.amount)
        return Pace(amount, seconds, min(3.0, max(1.0, measured, (measured + self.power) / 2)))
