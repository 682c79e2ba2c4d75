"""Recording, verifying and choosing, on a module that is no language model."""

import itertools
import math
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from rich.console import Console
from torch import nn

from hotlap.backends.eager import Eager
from hotlap.graphs.graph import Graph
from hotlap.graphs.record import recording
from hotlap.tuning.bandwidth import bandwidth_of
from hotlap.tuning.load import is_busy
from hotlap.tuning.reference import upcast
from hotlap.tuning.report import Candidate, Choice
from hotlap.tuning.search import Case, Trial, search
from hotlap.tuning.tables import table
from hotlap.tuning.timing import Timing
from hotlap.tuning.verify import Expectation, relative_error


class Scaler(nn.Module):
    def forward(self, x, factor=1, **extra):
        return {"y": [x * factor, x.flatten(0, 1)]}


def test_calls_are_grouped_by_structure_rank_dtype_and_plain_values():
    module = Scaler()
    with recording(module) as graphs:
        module(torch.ones(1, 3, 5), 2)
        module(factor=2, x=torch.ones(4, 3, 7))
        module(torch.ones(1, 3, 5), 3)
        module(torch.ones(1, 3), 2)
        module(torch.ones(1, 3, 5).double(), 2)
        module(torch.ones(1, 3, 5), 2, more={"a": torch.ones(1)})
    module(torch.ones(1, 1, 1, 1))
    assert [len(graph.calls) for graph in graphs] == [2, 1, 1, 1, 1]
    assert len({graph.name for graph in graphs}) == 5
    outputs = [(row["access_path"], row["shape"]) for row in graphs[0].to_dict()["outputs"]["tensors"]]
    assert outputs == [('output["y"][0]', ["batch0", 3, "dim2"]), ('output["y"][1]', ["batch0", "dim1"])]


@dataclass
class Fake:
    name: str
    runner: object
    slow_to_build: bool = False

    def build(self, module, graph):
        return self.runner


def choose(monkeypatch, backends, timings):
    monkeypatch.setattr("hotlap.tuning.search.time_calls", lambda calls, _: {name: timings[name] for name in calls})
    x = torch.rand(8)
    trial = Trial([Case("x", lambda runner: runner(x), Expectation.exact(x))], lambda runner: runner(x), x.device)
    choice, _ = search(nn.Identity(), Graph("forward"), [Eager(), *backends], trial)
    return choice.winner, {name: candidate.status for name, candidate in choice.candidates.items()}


def test_only_a_right_candidate_wins(monkeypatch):
    runners = {"off": lambda x: x * 1.05, "nan": lambda x: x * math.nan, "short": lambda x: x[1:], "broken": lambda: 0}
    backends = [Fake(name, runner) for name, runner in (runners | {"right": torch.clone}).items()]
    winner, statuses = choose(monkeypatch, backends, {"eager": Timing((1, 1, 1)), "right": Timing((0.5, 0.5, 0.5))})
    assert winner == "right"
    assert list(statuses.values()) == ["passed", "wrong", "wrong", "wrong", "failed", "won"]


@pytest.mark.parametrize("timing", [Timing((1.2, 1.2, 1.2)), Timing((0.99, 0.99, 0.99)), Timing((0.9, 1.3, 0.8))])
def test_eager_wins_unless_it_is_clearly_beaten(monkeypatch, timing):
    assert (
        choose(monkeypatch, [Fake("other", torch.clone)], {"eager": Timing((1, 1, 1)), "other": timing})[0] == "eager"
    )


@pytest.mark.parametrize(
    ("runner", "slow", "timed"),
    [
        (torch.clone, False, ["eager other"]),
        (torch.clone, True, ["eager", "eager other"]),
        (torch.neg, False, ["eager"]),
    ],
)
def test_eager_is_timed_alone_only_if_that_decides_something(monkeypatch, runner, slow, timed):
    def time_calls(calls, _):
        found.append(" ".join(calls))
        return dict.fromkeys(calls, Timing((1.0,)))

    found, x = [], torch.rand(8)
    monkeypatch.setattr("hotlap.tuning.search.time_calls", time_calls)
    trial = Trial([Case("x", lambda runner: runner(x), Expectation.exact(x))], lambda runner: runner(x), x.device)
    choice, _ = search(nn.Identity(), Graph("forward"), [Eager(), Fake("other", runner, slow)], trial)
    assert found == timed and choice.candidates["eager"].seconds == 1.0


def test_half_precision_may_be_half_again_as_far_off_as_stock():
    reference = torch.ones(9)
    expectation = Expectation.like_stock(reference * 1.01, reference)
    assert expectation.check(reference * 0.986)[1] is None
    assert "over the 0.015 allowed" in expectation.check(reference * 0.984)[1]
    assert Expectation.like_stock(reference * math.nan, reference).check(reference * 2)[1] is not None


def test_equal_infinities_agree():
    masked = torch.tensor([1.0, -math.inf])
    assert (relative_error([masked], [masked]), relative_error([torch.ones(2)], [masked])) == (0, math.inf)


def test_upcasting_layer_by_layer_equals_a_float32_copy_and_restores_the_weights():
    model = nn.Sequential(nn.Embedding(5, 8), nn.Linear(8, 8), nn.LayerNorm(8)).bfloat16()
    ids, weights = torch.arange(5), list(model.parameters())
    with upcast(model, torch.float32):
        got = model(ids)
        with pytest.raises(RuntimeError):
            model[1](torch.ones(3))
    assert all(a is b and a.dtype == torch.bfloat16 for a, b in zip(model.parameters(), weights, strict=True))
    assert torch.equal(got, model.float()(ids))


def test_a_table_that_is_too_wide_becomes_paragraphs():
    def lines(width):
        console = Console(width=width)
        with console.capture() as captured:
            console.print(table("Title", ["Path", "Shape", "Dtype"], [("a.long[0].path", "[red]", "torch.float32")]))
        return [line.split() for line in captured.get().splitlines()]

    assert ["a.long[0].path", "[red]", "torch.float32"] in lines(80)
    assert lines(30)[1:4] == [["a.long[0].path"], ["Shape", "[red]"], ["Dtype", "torch.float32"]]


@pytest.mark.parametrize("mask", [-1e4, -1e9])
def test_mask_values_do_not_hide_an_error(mask):
    expectation = Expectation.exact(torch.tensor([0.5, 0.25, mask]))
    assert expectation.check(torch.tensor([0.5, 0.25, mask]))[1] is None
    assert expectation.check(torch.tensor([-0.5, 0.25, mask]))[1] and expectation.check(torch.tensor([0.5, 0.25, 0]))[1]


@pytest.mark.parametrize(
    ("times", "busy"),
    [([1e-5], False), ([1e-5] * 50 + [4e-3], True), ([0.1] * 2 + [1e-5] * 10**5, False)],
    ids=["idle", "shared", "one stall"],
)
def test_a_device_is_busy_if_a_tiny_task_keeps_waiting(times, busy, monkeypatch):
    turns = itertools.cycle(times)
    taken = [0.0]

    def clock(*_):
        taken[0] += (seconds := next(turns))
        return seconds

    monkeypatch.setattr("hotlap.tuning.load.clock", clock)
    monkeypatch.setattr("hotlap.tuning.load.time", SimpleNamespace(perf_counter=lambda: taken[0]))
    assert is_busy(torch.device("cpu")) == busy


def test_a_bandwidth_from_a_busy_device_is_measured_again(monkeypatch):
    speeds = iter([1.0, 2.0])
    monkeypatch.setattr("hotlap.tuning.bandwidth._measured", {})
    monkeypatch.setattr("hotlap.tuning.bandwidth._measure", lambda _: next(speeds))
    found = []
    for busy in (True, False, True):
        monkeypatch.setattr("hotlap.tuning.load.is_busy", lambda _, busy=busy: busy)
        found.append(bandwidth_of(torch.device("cpu")))
    assert found == [(1.0, True), (2.0, False), (2.0, False)]


@pytest.mark.parametrize(("busy", "share"), [(False, 0.5), (True, None)])
def test_no_share_of_the_bandwidth_limit_is_claimed_on_a_busy_device(busy, share):
    candidates = {"eager": Candidate("eager", seconds=2.0)}
    choice = Choice(Graph("forward", saved={}), candidates, "eager", fastest_possible=1.0, busy=busy)
    assert choice.to_dict()["share_of_limit"] == share
