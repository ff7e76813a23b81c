"""Which finalists to blend."""

import numpy as np

from autoreg.search.candidate import Candidate
from autoreg.training.context import Context

_NEARLY_AS_GOOD = 0.01


def choose_members(context: Context, finalists: list[Candidate], count: int) -> list[Candidate]:
    """The winner, then greedily whoever helps the blend most (Caruana et al., 2004). One may be taken twice: its
    refits start from different weights."""
    members = finalists[:1]
    if count == 1:
        return members
    # Only those that met the winner on most of its folds compete, and on all of those folds.
    rivals = [each for each in finalists if 2 * len(each.runs) >= len(members[0].runs)]
    folds = min(len(each.runs) for each in rivals)
    rows = np.concatenate([run.spec.fold.val for run in members[0].runs[:folds]])
    outputs = {each: np.concatenate([np.asarray(run.outputs) for run in each.runs[:folds]]) for each in rivals}
    while len(members) < count:
        total = sum(outputs[each] for each in members)
        losses = {
            each: context.evaluator.score(context.evaluator.loss, rows, (total + outputs[each]) / (len(members) + 1))
            for each in rivals
        }
        # Another's mistakes differ more than a twin's, so a newcomer is preferred where these few rows cannot tell.
        members.append(
            min(losses, key=lambda each: losses[each] + _NEARLY_AS_GOOD * abs(losses[each]) * members.count(each))
        )
    return members
