import os

import pytest


@pytest.fixture
def postgres_url():
    """The URL of a PostgreSQL server that tests may create databases in."""
    url = os.environ.get("AUTOREG_TEST_POSTGRES")
    if not url:
        pytest.skip("needs PostgreSQL: set AUTOREG_TEST_POSTGRES to the URL that `.ci/postgres start DIR` prints")
    pytest.importorskip("psycopg")
    return url
