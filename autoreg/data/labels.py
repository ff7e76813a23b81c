"""Give each class one spelling, in whatever form and part of the data its labels came."""

import numpy as np

from autoreg.core.errors import InputError

_SHOWN = 3


def unify_labels(labels: np.ndarray, n_train: int) -> tuple[np.ndarray, list[str]]:
    """`labels` with "yes", "Yes " and "YES." spelt as in most of the first `n_train`, and notes for the user."""
    if labels.dtype.kind not in "OU" or labels.ndim != 1 or not isinstance(labels[0], str):
        return labels, []
    import pandas as pd

    from autoreg.data.tables.spelling import usual_spellings

    codes, found = pd.factorize(labels)
    in_train = np.bincount(codes[:n_train], minlength=len(found))
    # Counted without the space round them, as a file's cells are.
    counts = pd.Series(in_train).groupby([label.strip() for label in found.tolist()]).transform("sum")
    usual = usual_spellings(found[np.argsort(-counts.to_numpy(), kind="stable")].tolist())
    spelt = np.array([usual[label] for label in found.tolist()], dtype=labels.dtype)
    if (blank := spelt == "").any():
        row = blank[codes].argmax()
        raise InputError(f"The target is blank at row {row}, counting from 0. Drop that row or fill in its target.")
    notes = []
    if changed := [f"{label!r} as {usual[label]!r}" for label in found.tolist() if usual[label] != label]:
        labels = spelt[codes]
        notes.append(f"Read the label {_some(changed)}.")
    if new := sorted(set(spelt.tolist()) - set(spelt[in_train > 0].tolist())):
        notes.append(f"No row of train has the label {_some(list(map(repr, new)))}. Check the spelling, or add some.")
    return labels, notes


def _some(items: list[str]) -> str:
    return ", ".join(items[:_SHOWN]) + (f" and {len(items) - _SHOWN} more" if len(items) > _SHOWN else "")
