"""Why trials gave no model, and the error for a search in which none did."""

from collections import Counter
from dataclasses import dataclass, field


class SearchError(RuntimeError):
    """No trial gave a usable model."""


@dataclass
class Failures:
    causes: Counter[str] = field(default_factory=Counter)
    first_traceback: str = ""

    def add(self, cause: str, traceback: str | None) -> None:
        self.causes[cause.splitlines()[0][:300]] += 1
        self.first_traceback = self.first_traceback or traceback or ""

    def error(self, trials: int) -> SearchError:
        causes = "".join(f"\n  {count} x {cause}" for cause, count in self.causes.most_common())
        causes = causes or " they were all pruned. Pass a milder pruner, or more trials."
        error = SearchError(f"None of the {trials} trials gave a usable model:{causes}")
        if self.first_traceback:
            error.add_note(f"The first failure:\n{self.first_traceback}")
        return error
