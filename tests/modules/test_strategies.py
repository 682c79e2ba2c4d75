"""Choosing, on a clock that the tests control."""

from array import array
from types import SimpleNamespace

import pytest
import torch

import hotlap
from tests.models import tiny
from tests.modules.toys import Frozen, Given, Net, candidates, data, set_timings, winners

X = torch.ones(2, 8)


def statuses(model):
    return {name: candidate["status"] for name, candidate in candidates(model).items()}


def test_first_stops_at_the_first_backend_that_beats_eager(monkeypatch):
    set_timings(monkeypatch, eager=1, slower=2, faster=0.9, fastest=0.1)
    backends = [Frozen("slower"), Frozen("faster"), Frozen("fastest")]
    model = hotlap.tune(Net(), [X], backends=backends, strategy="first")
    assert statuses(model) == {"eager": "passed", "slower": "passed", "faster": "won", "fastest": "skipped"}
    assert backends[2].builds == 0
    assert winners(hotlap.tune(model, [X], backends=backends)) == {"forward": "fastest"}
    assert winners(hotlap.tune(model, [X], backends=backends, strategy="slower")) == {"forward": "slower"}


def test_no_candidate_starts_after_the_time_budget(monkeypatch):
    now = [0]
    monkeypatch.setattr("hotlap.tuning.strategy.time", SimpleNamespace(monotonic=lambda: now[0]))
    long_build = Given("long", lambda module: now.__setitem__(0, 100) or (lambda x: module(x)))
    model = hotlap.tune(Net(), [X], backends=[long_build, Frozen()], time_budget=60)
    assert candidates(model)["long"]["seconds"] and candidates(model)["frozen"]["reason"] == "the time budget is spent"


@pytest.fixture
def costed(monkeypatch):
    """Eager takes 10 ms and 1 ms a row, and runs out of memory above 64 rows. `nimble` takes 1 ms and 2 ms a row."""
    now = array("d", [0])  # In a list, it would count as state that the model changes.
    monkeypatch.setattr("hotlap.tuning.timing.time", SimpleNamespace(perf_counter=lambda: now[0]))

    class Costed(Net):
        def forward(self, x):
            if len(x) > 64:
                raise torch.OutOfMemoryError
            now[0] += (10 + len(x)) / 1000
            return super().forward(x)

    def nimble(x, stock=Net()):  # noqa: B008
        now[0] += (1 + 2 * len(x)) / 1000
        return [stock(x)]

    return Costed(), [Given("nimble", lambda _: nimble)]


@pytest.mark.parametrize(
    ("options", "winner", "batch"),
    [
        ({}, "eager", 64),
        ({"batch_sizes": [2, 5]}, "nimble", 5),
        ({"latency_budget": 0.030}, "eager", 16),
        ({"latency_budget": 0.010}, "nimble", 4),
        ({"latency_budget": 0.001}, "nimble", None),
    ],
)
def test_throughput(costed, options, winner, batch):
    model, backends = costed
    (graph,) = data(hotlap.tune(model, [X], backends=backends, strategy="throughput", **options))["graphs"]
    assert (graph["winner"], graph["batch_size"]) == (winner, batch)
    if batch is None:
        assert "no candidate meets the latency budget" in str(hotlap.report(model))
    elif winner == "eager":
        assert candidates(model)["eager"]["throughput"] == pytest.approx(batch / (10 + batch) * 1000)


def test_a_language_model_takes_the_same_strategies():
    model = hotlap.tune(tiny(), batch_sizes=[1, 4], time_budget=0, strategy={"decode": "throughput"})
    assert candidates(model, 1)["inductor"]["reason"] == "the time budget is spent"
    assert candidates(model, 1)["eager"]["throughput"] > 0 and data(model)["graphs"][1]["batch_size"] in (1, 4)
    with pytest.raises(hotlap.HotlapError, match="only for"):
        hotlap.tune(model, strategy={"unet": "eager"})
