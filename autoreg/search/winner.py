"""Which finished trial should win, when every score is partly luck."""

import math
from collections.abc import Mapping

from autoreg.search.schedule import noise_of
from autoreg.search.surrogate import Observation, floor_of

_LUCK_OF_OVERFIT = 0.05
"""Runs that overfit end apart by luck, however smooth their curves: by about this share of the loss that is overfit."""
FEWEST_TO_SEE_LUCK = 6
"""With so many finished trials, their neighbours can show that a score was lucky."""


def beats(trial: Observation, baseline: Observation, overfit: float) -> bool:
    """Whether a trial is better than the user's own settings by more than noise."""
    # A rate that falls late leaves a rough curve and still a steady end, so the smoother curve is the better guide.
    wavering = math.sqrt(2) * min(noise_of(trial.curve), noise_of(baseline.curve))
    luck = _LUCK_OF_OVERFIT * overfit * (baseline.best - floor_of([trial.best, baseline.best]))
    return trial.best < baseline.best - max(wavering, luck)


def contenders(
    trials: Mapping[int, Observation], baseline: int, *, admits_baseline: bool, overfit: float
) -> dict[int, Observation]:
    """The finished trials that may win: the baseline, if the space admits it, and those that beat it."""
    finished = {number: each for number, each in trials.items() if each.finished}
    if not admits_baseline:
        finished.pop(baseline, None)
    if (own := finished.get(baseline)) is None:
        return finished
    return {number: each for number, each in finished.items() if each is own or beats(each, own, overfit)}
