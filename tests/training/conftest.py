import pytest


@pytest.fixture(autouse=True)
def _untimed(untimed):
    return untimed
