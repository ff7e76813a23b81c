"""Models with no settings to get wrong, to show how much the inputs hold."""

import numpy as np
from scipy.special import logit, softmax
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import LinearRegression, Ridge, RidgeCV
from sklearn.model_selection import cross_val_predict
from sklearn.neighbors import KNeighborsRegressor

from autoreg.core.target import Target

LINEAR, TREES = "a linear model", "a forest"
_MOST_COLUMNS, _MOST_OUTPUTS = 400, 30


def reference_outputs(
    target: Target, x: np.ndarray, y: np.ndarray, new: np.ndarray, *, with_trees: bool = False
) -> dict[str, np.ndarray]:
    """Each model's outputs (see `Target`) for `new` rows, by its name."""
    x, new = _some_columns(x), _some_columns(new)
    centre, spread = x.mean(0), x.std(0) + 1e-12
    x, new = (((part - centre) / spread).clip(-5, 5) for part in (x, new))
    wanted = np.eye(target.n_outputs)[y] if target.kind == "classes" else y.reshape(len(y), -1)
    found = {LINEAR: _ridge(target, x, wanted, new), "a vote of nearest neighbours": _vote(x, wanted, new)}
    if with_trees:
        found[TREES] = _trees(target, x, wanted, new)
    if target.kind == "multilabel":
        return {name: outputs.clip(0.01, 0.99) for name, outputs in found.items()}
    return {name: said.reshape(-1, *target.shape) if target.classes is None else said for name, said in found.items()}


def out_of_bag(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """A forest's probabilities of two classes for its own rows, each from the trees that did not see it."""
    x = _some_columns(x)
    most = min((x.shape[1] + 1) // 2, 30)
    forest = ExtraTreesRegressor(
        60, min_samples_leaf=5, max_features=most, bootstrap=True, oob_score=True, random_state=0
    )
    chance = forest.fit(x.clip(-1e30, 1e30), y).oob_prediction_
    return np.c_[1 - chance, chance]


def _some_columns(x: np.ndarray) -> np.ndarray:
    x = x.reshape(len(x), -1)
    step = 1 + 2 * (x.shape[1] // (2 * _MOST_COLUMNS))  # odd, to meet every colour and column
    return np.nan_to_num(x[:, ::step].astype(float))


def _vote(x: np.ndarray, wanted: np.ndarray, new: np.ndarray) -> np.ndarray:
    """The overall mean has two votes, so that no class gets a probability of zero."""
    count = round(len(x) ** 0.5)
    return (count * KNeighborsRegressor(count).fit(x, wanted).predict(new) + 2 * wanted.mean(0)) / (count + 2)


def _ridge(target: Target, x: np.ndarray, wanted: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Cross-validation sets the penalty, and the factor that turns scores into probabilities."""
    model, mean = RidgeCV(len(x) * 10.0 ** np.arange(-3, 4)).fit(x, wanted), wanted.mean(0)
    said = model.predict(new).reshape(len(new), -1)
    if target.kind != "classes":
        return said

    def chances(scores: np.ndarray, factor: float) -> np.ndarray:
        return softmax(np.log(mean + 1e-3) + (factor * (scores - mean)).clip(-30, 30), axis=1)

    scores = cross_val_predict(Ridge(model.alpha_), x, wanted)
    factor = max((0, 1, 2, 3, 4, 6, 8, 12), key=lambda each: (wanted * np.log(chances(scores, each))).sum())
    return chances(said, factor)


def _trees(target: Target, x: np.ndarray, wanted: np.ndarray, new: np.ndarray) -> np.ndarray:
    """They learn what a linear model leaves, since by themselves they follow a slope poorly."""
    linear, linear_new = np.split(_ridge(target, x, wanted, np.r_[x, new]), [len(x)])
    forest = ExtraTreesRegressor(30, min_samples_leaf=3, max_features=min(x.shape[1] + 1, 30), random_state=0)
    forest.fit(np.c_[x, linear], (wanted - linear).squeeze())
    said = linear_new + forest.predict(np.c_[new, linear_new]).reshape(len(new), -1)
    if target.kind != "classes":
        return said
    said = said.clip(0.02 / target.n_outputs)
    return said / said.sum(1, keepdims=True)


def is_linear(target: Target, x: np.ndarray, outputs: np.ndarray) -> bool:
    """Whether a model's outputs for the rows `x`, or their log-odds, are a linear function of those rows."""
    x, outputs = (np.nan_to_num(part.reshape(len(part), -1).astype(float)) for part in (x, outputs))
    # With many columns a plane fits anything, and with many outputs the trees that would follow are slow.
    if x.shape[1] > min(_MOST_COLUMNS, len(x) / 2) or outputs.shape[1] > _MOST_OUTPUTS:
        return False
    if target.kind == "multilabel":
        outputs = logit(outputs.clip(1e-7, 1 - 1e-7))
    elif target.kind == "classes":
        outputs = np.log(outputs.clip(1e-30))
        outputs -= outputs.mean(1, keepdims=True)
    return bool((outputs - LinearRegression().fit(x, outputs).predict(x)).var() <= 1e-3 * outputs.var(0).mean() + 1e-18)
