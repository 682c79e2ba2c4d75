import gc
import importlib.util
import os
import sys
from pathlib import Path

import pytest

HAS_GPU = Path("/dev/nvidiactl").exists() and os.environ.get("CUDA_VISIBLE_DEVICES") != ""

if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads this when it is imported.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"


def pytest_configure():
    if not HAS_GPU and importlib.util.find_spec("triton") and "HOTLAP_TEST_UNPATCHED" not in os.environ:
        from tests import interpreter

        interpreter.speed_up()


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


def pytest_collection_finish():
    gc.freeze()  # Else each full collection walks through all that the test files import.


@pytest.fixture(scope="session", autouse=True)
def _own_gpu_queue(tmp_path_factory):
    os.environ["HOTLAP_STATE_DIR"] = str(tmp_path_factory.mktemp("queue") / "state")


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("HOTLAP_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True)
def _idle_device(monkeypatch):
    """Other tests are running beside each one."""
    if "torch" in sys.modules:
        monkeypatch.setattr("hotlap.tuning.load.is_busy", lambda device: False)


@pytest.fixture
def untimed(quick, monkeypatch):
    """For tests that name their winners. In the interpreter, timing them would take a third of a test's time."""
    if not HAS_GPU:
        from hotlap.tuning.timing import Timing

        monkeypatch.setattr("hotlap.tuning.search.time_calls", lambda calls, _: dict.fromkeys(calls, Timing((1.0,))))
        monkeypatch.setattr("hotlap.tuning.search._meter", lambda *_: None)


@pytest.fixture
def quick(monkeypatch):
    """Tuning with few steps and rounds, because Triton's interpreter takes a fifth of a second for each step."""
    monkeypatch.setattr("hotlap.llm.trials.STEPS", 3)
    monkeypatch.setattr("hotlap.llm.trials.PROMPT_TOKENS", 20)
    monkeypatch.setattr("hotlap.tuning.timing.MOST_ROUNDS", 3)
    monkeypatch.setattr("hotlap.tuning.timing.ROUND_SECONDS", 0.001)
