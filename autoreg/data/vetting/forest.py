"""A small forest, as a yardstick of how well a table's labels follow its inputs.

The user's model could not serve: it may be costly, it takes only its own columns, and it changes from night to night.
"""

import numpy as np

_FOLDS, _BLOCKS, _TREES_PER_FOLD = 4, 16, 6
_MOST_TRAINING_ROWS, _MOST_COLUMNS_PER_SPLIT = 4000, 30


class Forest:
    """Cross-validated on blocks of neighbouring rows, so that rows close in time do not flatter it."""

    def __init__(self, x: np.ndarray, targets: np.ndarray, *, shuffle: bool) -> None:
        """`shuffle` where the rows are sorted by label, since whole classes would otherwise be held out."""
        from sklearn.tree import ExtraTreeRegressor  # on use, since reading a saved result imports this module

        rng, x = np.random.default_rng(0), _finite(x)
        fold = np.arange(len(x)) * _BLOCKS // len(x) % _FOLDS
        fold = rng.permutation(fold) if shuffle else fold
        # A row's copies go where it goes.
        _, first, copy_of = np.unique(x, axis=0, return_index=True, return_inverse=True)
        fold = fold[first][copy_of] if 2 * len(first) > len(x) else fold
        self._trees: list[ExtraTreeRegressor] = []
        self.held_out = np.zeros(targets.shape)
        """For each row, the prediction of the trees that did not learn from it."""
        per_split = min(max(3, x.shape[1] // 2), x.shape[1], _MOST_COLUMNS_PER_SPLIT)
        for number in np.unique(fold):
            held, others = fold == number, np.flatnonzero(fold != number)
            for _ in range(_TREES_PER_FOLD):
                rows = rng.permutation(others)[:_MOST_TRAINING_ROWS]
                tree = ExtraTreeRegressor(min_samples_leaf=3, max_features=per_split, random_state=len(self._trees))
                self._trees.append(tree.fit(x[rows], targets[rows]))
                self.held_out[held] += tree.predict(x[held]).reshape(-1, targets.shape[1]) / _TREES_PER_FOLD

    def predict(self, x: np.ndarray) -> np.ndarray:
        x = _finite(x)
        return np.mean([tree.predict(x).reshape(len(x), -1) for tree in self._trees], axis=0)


def _finite(x: np.ndarray) -> np.ndarray:
    return x.clip(-1e30, 1e30).astype(np.float32)
