import numpy as np
import pandas as pd

from autoreg.data.tables.ids import find_ids


def test_numbers_that_name_or_count_the_rows_are_ids_and_measurements_are_not():
    rng, rows = np.random.default_rng(0), np.arange(600)
    scattered = rng.choice(10**7, 600, replace=False)
    ids = {"customer_no": scattered, "Account Number": scattered, "ref": 1000 + 10 * rng.permutation(600)}
    others = {
        "price": scattered,
        "casino": scattered,
        "floor_no": rng.integers(30, size=600),
        "x": rng.normal(size=600),
    }
    assert find_ids(pd.DataFrame(ids | others), rows[:400], rows, in_order=False) == list(ids)
