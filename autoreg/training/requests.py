"""The one request behind every feature: train these runs so far, and report their curves."""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from autoreg.learners.protocol import Stacker
from autoreg.learners.runs import Run

_FEWEST_STACKED, _WORTH_STACKING = 3, 0.8


@dataclass(frozen=True)
class TrainRequest:
    run: Run
    epochs: int
    """Train until the run has this many in all, unless it stops by itself."""
    seconds: float = math.inf
    """Start no epoch that would take this request past so many seconds. The first is always started."""
    deadline: float = math.inf
    """On `time.monotonic`. It breaks into an epoch."""
    insist: bool = False
    """Take one step even after the deadline, so that there is a trained model."""

    @property
    def is_open(self) -> bool:
        return not self.run.stop and self.run.epochs < self.epochs


def grouped(requests: list[TrainRequest], stacker: Stacker | None, cores: int) -> list[list[TrainRequest]]:
    """The open requests in groups, each for one core: a stack where that pays, and otherwise one request."""
    requests = [request for request in requests if request.is_open]
    if stacker is None or len(requests) < _FEWEST_STACKED:
        return [[request] for request in requests]
    alike: defaultdict[Hashable, list[TrainRequest]] = defaultdict(list)
    for request in requests:
        run = request.run
        key = stacker.key(run) if run.spec.may_stack else None
        in_step = key, id(run.spec.fold), run.spec.plain, run.epochs, request.epochs, request.deadline
        alike[id(request) if key is None else in_step].append(request)
    groups = []
    for similar in alike.values():
        # The requests come sorted by the clock, which must not decide who shares a stack.
        similar.sort(key=lambda request: (repr(request.run.spec.params), request.run.spec.repeat))
        # No stack may be so large that other cores wait for it.
        most = min(len(similar), math.ceil(len(requests) / cores))
        most = min(most, max(1, stacker.most(similar[0].run))) if most >= _FEWEST_STACKED else 1
        count = math.ceil(len(similar) / most)
        for part in (similar[start::count] for start in range(count)):
            size = len(part)
            pays = size >= _FEWEST_STACKED and stacker.relative_seconds(part[0].run, size) < _WORTH_STACKING * size
            groups += [part] if pays else [[request] for request in part]
    place = {id(request): number for number, request in enumerate(requests)}
    return sorted(groups, key=lambda group: (-len(group), place[id(group[0])]))
