"""Small modules, and backends that need no compiler."""

import copy
from dataclasses import dataclass

import torch
from torch import nn

import hotlap
from hotlap.tuning.timing import Timing


class Net(nn.Module):
    def __init__(self, width=8, seed=0):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, width), nn.GELU(), nn.Dropout(0.5), nn.LayerNorm(width))
        self.head, self.scale = nn.Linear(width, 3), 2.0
        self.register_buffer("shift", torch.ones(3))
        for index, weight in enumerate(self.parameters()):  # The same on every machine, for the saved fixture.
            weight.data = (torch.arange(weight.numel()) * 0.7 + index + seed).sin().view_as(weight)
        self.eval()

    def forward(self, x, mask=None):
        hidden = self.body(x if mask is None else x * mask[..., None])
        return self.head(hidden) * self.scale + self.shift


@dataclass
class Frozen:
    """Runs a copy of the module, so a call that reaches it after the model has changed gives a stale answer."""

    name: str = "frozen"
    factor: float = 1.0
    runs: int = 0
    builds: int = 0

    def build(self, module, graph):
        self.builds += 1
        twin = copy.deepcopy(module)

        def run(*tensors):
            self.runs += 1
            return [output * self.factor if self.factor != 1 else output for output in twin(*tensors)]

        return run


@dataclass
class Given:
    name: str
    make: object

    def build(self, module, graph):
        return self.make(module)


class Traced:
    """As in the docs."""

    name = "traced"

    def build(self, module, graph):
        return torch.jit.trace(module, graph.examples[0])


def frozen(target, samples, **options):
    backend = Frozen()
    hotlap.tune(target, samples, backends=[backend], **{"strategy": "frozen"} | options)
    backend.runs = 0
    return backend


def set_timings(monkeypatch, **seconds):
    def time_calls(calls, _):
        return {name: Timing((seconds[name],) * 3) for name in calls}

    monkeypatch.setattr("hotlap.tuning.search.time_calls", time_calls)


def data(target):
    return hotlap.report(target).to_dict()


def winners(target):
    return {graph["name"]: graph["winner"] for graph in data(target)["graphs"]}


def candidates(target, index=0):
    return {candidate["backend"]: candidate for candidate in data(target)["graphs"][index]["candidates"]}


def notes(target):
    return " ".join(data(target)["notes"])
