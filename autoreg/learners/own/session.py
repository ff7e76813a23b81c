"""One run of the user's code, as `prepare`, `log` and `suggest` see it. Only `prepare` needs torch."""

import math
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from autoreg.core.errors import InputError
from autoreg.learners.own.settings import Discovery, Settings, may_change_layers

if TYPE_CHECKING:
    from autoreg.learners.own.models import PreparedModels

Point = dict[str, float]
Report = Callable[[Point], bool | None]
"""Takes what one call of `log` gave, and returns True to stop the run."""


class Session:
    """With no `settings`, the run is left as it is, and watched. With no `report`, it is no trial and never stops."""

    def __init__(self, settings: Settings | None, report: Report | None = None, seconds: float = math.inf) -> None:
        self.settings, self.report, self.deadline = settings, report, time.monotonic() + seconds
        self.stopped = False
        self.logs = self.steps_since_log = 0
        self.refusal: str | None = None
        """The message of a mistake in the user's calls. It is kept here since their code may catch the error."""
        self.suggested: dict[str, tuple[Any, str]] = {}
        self.shaping: set[str] = set()
        """The suggestions that the model may have been built from."""
        self.models: PreparedModels | None = None

    def prepare(self, model: Any, *, fixed_shape: str | None = None) -> None:
        """`fixed_shape` is a reason, if the caller has one, to leave the model's capacity alone."""
        from autoreg.learners.own.models import PreparedModels

        if self.models is None:
            self.models = PreparedModels(self.settings, self._stepped, is_trial=self.report is not None)
        self.shaping = {name for name, (own, _) in self.suggested.items() if may_change_layers(name, own)}
        try:
            self.models.add(model, fixed_shape)
        except InputError as error:
            self._refuse(str(error))

    def log(self, values: Mapping[str, Any]) -> None:
        if self.report is None:
            return
        if not self.stopped:
            point = {name: self._number(name, value) for name, value in values.items() if value is not None}
            self.logs, self.steps_since_log = self.logs + 1, 0
            if self.models:
                self.models.logged(point)
            self.stopped = bool(self.report(point))
        self._stop_if_late()

    def suggest(self, name: str, own: Any, distribution: Any) -> Any:
        if self.settings is not None:
            return self.settings.params.get(name, own) if name in self.settings.discovery.suggested else own
        from optuna.distributions import BaseDistribution, distribution_to_json

        if not isinstance(distribution, BaseDistribution):
            self._refuse(
                f"suggest({name!r}, ...) got {distribution!r:.60}. Pass an Optuna distribution, such as "
                "FloatDistribution(low, high) or CategoricalDistribution([...])."
            )
        plain = own.item() if getattr(own, "ndim", None) == 0 else own
        for value in (plain, *getattr(distribution, "choices", ())):
            if not isinstance(value, bool | int | float | str | None):
                self._refuse(
                    f"suggest({name!r}, ...) got {value!r:.60}, which a study cannot store. Suggest a number or a "
                    "name, and look your object up by that."
                )
        described = plain, distribution_to_json(distribution)
        if self.suggested.setdefault(name, described) != described:
            self._refuse(f"suggest({name!r}, ...) was called with two values or distributions. Give each its own name.")
        return own

    def discovery(self) -> Discovery:
        if self.settings is not None:
            return self.settings.discovery
        found = Discovery()
        if self.models:
            found = self.models.discovery(set(self.suggested), self.shaping, finished=not self.stopped)
        found.suggested, found.closing_steps = dict(self.suggested), self.steps_since_log
        return found

    def kept(self) -> list[int] | None:
        """See `Outcome.kept`."""
        return self.models.logs_of_present_weights() if self.models else None

    def n_parameters(self) -> int | None:
        return self.models.n_parameters() if self.models else None

    def close(self) -> None:
        if self.models:
            self.models.close()

    def _stepped(self) -> None:
        self.steps_since_log += 1
        if (settings := self.settings) and self.logs == settings.most_logs:
            self.stopped |= self.steps_since_log > settings.discovery.closing_steps
        self._stop_if_late()

    def _stop_if_late(self) -> None:
        self.stopped |= time.monotonic() > self.deadline
        if self.stopped:
            from optuna import TrialPruned

            raise TrialPruned("autoreg stopped this trial.")

    def _number(self, name: str, value: Any) -> float:
        try:
            return float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError):
            self._refuse(f"log got {name}={value!r:.60}. Pass one number for each name, such as the epoch's mean.")

    def _refuse(self, message: str) -> NoReturn:
        self.refusal = message
        raise InputError(message)
