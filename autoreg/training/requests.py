"""The one request behind every feature: train these runs so far, and report their curves."""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace

from autoreg.learners.protocol import Stacker
from autoreg.learners.runs import Run

_FEWEST_STACKED, _WORTH_STACKING = 3, 0.8


@dataclass(frozen=True)
class Order:
    run: Run
    epochs: int
    """Train until the run has this many in all, unless it stops by itself."""
    seconds: float = math.inf
    """Start no epoch that would take this order past so many seconds. The first is always started."""
    deadline: float = math.inf
    """On `time.monotonic`. It breaks into an epoch."""
    insist: bool = False
    """Take one step even after the deadline, so that there is a trained model."""

    @property
    def is_open(self) -> bool:
        return not self.run.stop and self.run.epochs < self.epochs


def bundled(orders: list[Order], stacker: Stacker | None, cores: int) -> list[list[Order]]:
    """The open orders in bundles, each for one core: a stack where that pays, and otherwise one order."""
    orders = [order for order in orders if order.is_open]
    if stacker is None or len(orders) < _FEWEST_STACKED:
        return [[order] for order in orders]
    alike: defaultdict[Hashable, list[Order]] = defaultdict(list)
    for order in orders:
        run = order.run
        key = stacker.key(run) if run.may_stack else None
        in_step = key, id(run.fold), run.plain, run.epochs, order.epochs, order.deadline
        alike[id(order) if key is None else in_step].append(order)
    bundles = []
    for group in alike.values():
        # The orders come sorted by the clock, which must not decide who shares a stack.
        group.sort(key=lambda order: (repr(order.run.params), order.run.repeat))
        # No stack may be so large that other cores wait for it.
        most = min(len(group), math.ceil(len(orders) / cores))
        most = min(most, max(1, stacker.most(group[0].run))) if most >= _FEWEST_STACKED else 1
        count = math.ceil(len(group) / most)
        for part in (group[start::count] for start in range(count)):
            pays = len(part) >= _FEWEST_STACKED and stacker.cost(part[0].run, len(part)) < _WORTH_STACKING * len(part)
            bundles += [part] if pays else [[order] for order in part]
    place = {id(order): number for number, order in enumerate(orders)}
    return sorted(bundles, key=lambda bundle: (-len(bundle), place[id(bundle[0])]))


def afresh(run: Run, **changes: object) -> Run:
    """The same request with no training done."""
    request = {
        name: getattr(run, name)
        for name in ("params", "fold", "repeat", "plain", "calibrate", "patience", "min_delta", "lenient")
    }
    return replace(Run(**request), **changes)  # type: ignore[arg-type]
