"""Trials under the user's own schedule: where they start from, and what a whole one costs.

Someone who has a schedule has chosen their other settings too. And under a falling rate a trial shows its worth only at
the end, so one that cannot get there is wasted.
"""

from collections.abc import Mapping
from typing import Any

from autoreg.learners.parameters import Params
from autoreg.learners.protocol import Learner
from autoreg.learners.runs import Run
from autoreg.search.candidate import Candidate
from autoreg.search.priors import Prior, Symptoms
from autoreg.search.space import Space

_SECONDS_BY_SIZE = 0.6
"""An epoch's time grows by about this power of the parameters: twice the width took 1.5 to 2.7 times as long."""


def near_own_settings(space: Space, training: Mapping[str, Any], baseline: Run | None) -> list[dict[str, Any]]:
    """The first trials. If the `baseline` has finished, its curves say which way to go."""
    val_loss, train_loss = (baseline.val_loss, baseline.train_loss) if baseline else ([], [])
    prior = Prior(space, Symptoms.of(val_loss, train_loss, training))
    return [prior.likeliest(), prior.likeliest(may_grow=False)]


def seconds_to_finish(learner: Learner, params: Params, *, like: Candidate) -> float:
    """For a trial with these settings, on one fold."""
    size, known_size = (learner.tunables.n_parameters(each) or 1 for each in (params, like.run.spec.params))
    epochs = like.epochs if like.stopped else learner.traits.max_epochs
    return epochs * like.run.seconds / like.run.epochs * (size / known_size) ** _SECONDS_BY_SIZE
