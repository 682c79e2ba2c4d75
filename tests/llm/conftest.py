import pytest


@pytest.fixture(autouse=True)
def _quick(quick, monkeypatch):
    monkeypatch.setattr("hotlap.tuning.timing.MOST_ROUNDS", 1)  # These tests name their winners.
