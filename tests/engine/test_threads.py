"""A graph is captured during a call only while no other thread may use the GPU."""

import contextlib
import sys
import threading

import pytest
import torch
from tqdm import TMonitor, tqdm

import hotlap
from hotlap.engine.threads import thread_that_may_use_the_gpu
from tests.models import calls, prompts, tiny


@contextlib.contextmanager
def a_users_thread():
    stop = threading.Event()
    started = threading.Event()

    def wait():
        started.set()
        stop.wait()

    thread = threading.Thread(target=wait, name="the user's")
    thread.start()
    started.wait()
    try:
        yield thread
    finally:
        stop.set()
        thread.join()


@pytest.fixture
def only_new_threads(monkeypatch):
    """Other tests may have left some."""
    frames = sys._current_frames
    old = set(frames())
    monkeypatch.setattr("sys._current_frames", lambda: {key: one for key, one in frames().items() if key not in old})


def test_only_threads_that_are_known_to_keep_off_the_gpu_are_trusted(only_new_threads):
    monitor = TMonitor(tqdm, 100)
    try:
        with a_users_thread():
            assert thread_that_may_use_the_gpu() == "the user's"
        assert thread_that_may_use_the_gpu() is None
    finally:
        monitor.exit()


def test_beside_another_thread_a_missing_graph_is_not_captured_and_the_report_says_so(replayed, only_new_threads):
    model = hotlap.tune(tiny(num_hidden_layers=1), strategy="fused")
    options = prompts(5, 9, 3) | {"max_new_tokens": 3}
    want = tiny(num_hidden_layers=1).generate(**options)
    executor = model.generate.plan.parts.executor
    with a_users_thread():
        assert torch.equal(model.generate(**options), want)
        assert "without a CUDA graph" not in str(hotlap.report(model))
        executor.drop_graphs()
        assert torch.equal(model.generate(**options), want)
    assert not any(executor.graphs.values()) and "without a CUDA graph" in str(hotlap.report(model))
    assert torch.equal(model.generate(**options), want)
    assert any(executor.graphs.values()) and calls(model) == (3, 0)
