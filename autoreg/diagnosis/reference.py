"""Models with no settings to get wrong, to show how much the inputs hold."""

import numpy as np

from autoreg.core.target import Target

_MOST_COLUMNS, _ROWS_AT_ONCE = 400, 1000


def reference_outputs(target: Target, x: np.ndarray, y: np.ndarray, new: np.ndarray) -> dict[str, np.ndarray]:
    """Each model's outputs (see `Target`) for `new` rows, by its name."""
    x, new = (np.nan_to_num(part.reshape(len(part), -1).astype(float)) for part in (x, new))
    every = slice(None, None, 1 + 2 * (x.shape[1] // (2 * _MOST_COLUMNS)))  # odd, to meet every colour and column
    centre, spread = x[:, every].mean(0), x[:, every].std(0) + 1e-12
    x, new = (((part[:, every] - centre) / spread).clip(-5, 5) for part in (x, new))
    wanted = np.eye(target.n_outputs)[y] if target.kind == "classes" else y.reshape(len(y), -1)
    found = {"a linear model": _ridge(target, x, wanted, new), "a vote of nearest neighbours": _vote(x, wanted, new)}
    if target.kind == "multilabel":
        return {name: outputs.clip(0.01, 0.99) for name, outputs in found.items()}
    return {name: said.reshape(-1, *target.shape) if target.classes is None else said for name, said in found.items()}


def _vote(x: np.ndarray, wanted: np.ndarray, new: np.ndarray) -> np.ndarray:
    """The overall mean has two votes, so that no class gets a probability of zero."""
    count, norms, sums = round(len(x) ** 0.5), (x**2).sum(1), []
    for part in np.array_split(new, 1 + len(new) // _ROWS_AT_ONCE):
        sums.append(wanted[np.argpartition(norms - 2 * part @ x.T, count)[:, :count]].sum(1))
    return (np.concatenate(sums) + 2 * wanted.mean(0)) / (count + 2)


def _ridge(target: Target, x: np.ndarray, wanted: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Leaving out one row at a time sets the penalty, and the factor that turns scores into probabilities."""
    mean = wanted.mean(0)
    variances, axes = np.linalg.eigh(x.T @ x)
    turned = x @ axes
    moments = turned.T @ (wanted - mean)

    def left_out(penalty: float) -> np.ndarray:
        leverage = (turned**2 / (variances + penalty)).sum(1, keepdims=True) + 1 / len(x)
        fitted = mean + turned @ (moments / (variances + penalty)[:, None])
        return wanted - (wanted - fitted) / np.maximum(1 - leverage, 1e-6)

    penalty = min(len(x) * 10.0 ** np.arange(-3, 4), key=lambda each: ((left_out(each) - wanted) ** 2).mean())
    said = mean + new @ axes @ (moments / (variances + penalty)[:, None])
    if target.kind != "classes":
        return said

    def chances(scores: np.ndarray, factor: float) -> np.ndarray:
        odds = (mean + 1e-3) * np.exp((factor * (scores - mean)).clip(-30, 30))
        return odds / odds.sum(1, keepdims=True)

    scores = left_out(penalty)
    factor = max((0, 1, 2, 3, 4, 6, 8, 12), key=lambda each: (wanted * np.log(chances(scores, each))).sum())
    return chances(said, factor)
