import numpy as np
import pytest

import autoreg

SIZES = np.repeat([50, 100, 200, 400, 800], 3)
ERRORS = 0.1 + SIZES**-0.5


def test_a_network_is_expected_to_gain_more_from_further_rows_whatever_its_training_error():
    other = autoreg.extrapolate(SIZES, ERRORS, standard_error=0.01)
    network = autoreg.extrapolate(SIZES, ERRORS, 0.99 * ERRORS, standard_error=0.01, network=True)
    assert network.predict(400) == other.predict(400)
    assert other.predict(3200).low < network.predict(3200).value < other.predict(3200).value
    assert network.predict(network.rows_for(0.12).rows.value).value == pytest.approx(0.12, abs=2e-4)
