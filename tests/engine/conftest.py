import pytest

from tests.models import DEVICE


@pytest.fixture(autouse=True)
def _untimed(untimed):
    return untimed


@pytest.fixture
def replayed(monkeypatch):
    """Without a GPU, a step that would be captured is called again with the arguments of its capture."""
    if DEVICE == "cpu":
        monkeypatch.setattr("hotlap.engine.executor.CAPTURES_ON", ("cpu",))
        monkeypatch.setattr("hotlap.engine.executor.capture", lambda step, share_with: step)
