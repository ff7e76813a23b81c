"""`result.recipe()` for an estimator: its `set_params`."""

from collections.abc import Mapping, Sequence
from typing import Any

from sklearn.base import clone
from sklearn.ensemble import VotingClassifier, VotingRegressor

from autoreg.learners.source import Script, UnwritableError, block, listed

_ABOUT = """\
Fit the tuned estimator: model = train(model, train_rows).

Give it your unfitted estimator, which is left unchanged, and the arrays (inputs, targets).
"""


def write_recipe(changes: Sequence[Mapping[str, Any]], notes: Sequence[str], *, classifies: bool) -> str:
    """`changes` has the parameters of each member of a blend. `notes` are what `set_params` cannot say."""
    script = Script("train")
    script.bind("clone", clone)

    def written(name: str, value: Any) -> str:
        try:
            return f"{name}={script.expression(value)}"
        except UnwritableError:
            return f"{name}={script.constant(name.upper(), value, f'your choice of {name}')}"

    members = [listed([written(*item) for item in each.items()], "clone(model).set_params(", ")") for each in changes]
    if len(members) > 1:
        named = [f'("member_{number}", {member})' for number, member in enumerate(members)]
        vote = script.expression(VotingClassifier if classifies else VotingRegressor)
        members = [listed(named, f"{vote}([", '], voting="soft")' if classifies else "])")]
    lines = [*(f"# In the result, {note}." for note in notes), f"model = {members[0]}", "return model.fit(*train_rows)"]
    return script.text(_ABOUT, block("def train(model, train_rows, val_rows=None):", lines))
