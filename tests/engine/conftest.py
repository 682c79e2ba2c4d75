import pytest


@pytest.fixture(autouse=True)
def _quick(quick):
    return quick
