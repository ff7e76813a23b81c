"""What a search shows about itself."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from autoreg.diagnosis.hypothesis import Hypothesis, Remedy

if TYPE_CHECKING:
    from autoreg.finalize.scoring import Scores


class Edge(NamedTuple):
    """A winning value at the "lower" or the "upper" end of its range."""

    name: str
    value: float
    side: str
    end: float


def search_boundary(edges: Sequence[Edge]) -> Iterator[Hypothesis]:
    for name, value, side, end in edges:
        remedy = Remedy(f"Search {name} {'above' if side == 'upper' else 'below'} {end:g} too, through space=.")
        yield Hypothesis(f"The best {name}, {value:g}, is at the {side} end of its range, {end:g}.", [remedy], "info")


def no_gain(scores: "Scores", edges: Sequence[Edge] = ()) -> Hypothesis | None:
    gain = scores.gain
    if scores.gain_is_real or (gain.value > 0 and not scores.rows):  # the user's own code gives no interval
        return None
    longer = Remedy("Give the search more time or trials.")
    keep = [] if edges else [Remedy("The untuned model will do.")]  # else the advice is to search further
    if scores.doubt:
        return Hypothesis(f"No gain is claimed: {scores.doubt}.", [longer], "info")
    if gain.low == gain.high == 0 or not scores.rows:
        return Hypothesis("No trial beat the untuned model.", [*keep, longer], "info")
    reading = "a loss" if gain.high < 0 else "within noise"
    evidence = f"On {scores.rows:,} test rows, the gain in {scores.metric} is {gain:.3g}, which is {reading}."
    either = Remedy("Either model will do, and the tuned one is the likelier to be better. More test rows would tell.")
    return Hypothesis(evidence, [either, longer] if gain.value > 0 else [*keep, longer], "info")
