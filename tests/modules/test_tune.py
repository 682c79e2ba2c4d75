"""Samples, graphs, ranges, children and verification."""

import json
import subprocess
import sys
from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import BertConfig, BertModel

import hotlap
from tests.models import calls, reasons
from tests.modules.toys import Frozen, Given, Net, candidates, data, frozen, notes, set_timings, winners

X = torch.randn(2, 8, generator=torch.Generator().manual_seed(0))
Pair = namedtuple("Pair", "first second")


@dataclass(frozen=True)
class Batch:
    rows: torch.Tensor
    extras: dict


def input_shapes(target, index=0):
    rows = data(target)["graphs"][index]["inputs"]["tensors"]
    return {row["access_path"]: (row["shape"], row["min_shape"], row["max_shape"]) for row in rows}


def test_a_backend_that_is_fast_and_five_percent_wrong_is_rejected(monkeypatch):
    set_timings(monkeypatch, eager=1.0, planted=0.001, right=0.5)
    model, planted = Net(), Frozen("planted", factor=1.05)
    assert hotlap.tune(model, [X], backends=[planted, Frozen("right")]) is model and type(model) is Net
    assert (candidates(model)["planted"]["status"], winners(model)) == ("wrong", {"forward": "right"})
    assert candidates(model)["planted"]["error"] == pytest.approx(0.05, rel=1e-3)
    assert torch.equal(model(X), Net()(X)) and calls(model) == (1, 0)
    with pytest.raises(hotlap.HotlapError, match=r"'planted' cannot run forward.*error 0\.05"):
        hotlap.tune(model, [X], backends=[planted], strategy="planted")
    assert winners(model) == {"forward": "right"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_in_half_precision_too(dtype):
    model = hotlap.tune(Net(64).to(dtype), [X.to(dtype)], backends=[Frozen("planted", 1.05), Frozen("right")])
    assert candidates(model)["planted"]["status"] == "wrong" and candidates(model)["right"]["seconds"]
    assert model.head.weight.dtype == dtype and candidates(model)["eager"]["error"] > 1e-4


def remembers(module):
    seen = {}
    return lambda x: [seen.setdefault(x.shape, module(x)[0]).clone()]


def reuses_its_output(module):
    buffers = {}
    return lambda x: [buffers.setdefault(x.shape, torch.empty(len(x), 3)).copy_(module(x)[0])]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (remembers, "shifted"),
        (reuses_its_output, "overwrites"),
        (lambda module: lambda x: (module(x), x.zero_())[0], "changes its inputs"),
        (lambda module: lambda x: [module(x)[0].double()], "dtypes"),
        (lambda module: lambda x: module(x)[0], "tuple of tensors"),
        (lambda module: lambda x: module(x * (len(x) < 9)), "largest"),
        (lambda module: lambda x: module(x * (len(x) > 1)), "smallest"),
        (lambda module: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_other_bad_candidates_are_reported_and_skipped(make, reason):
    model = hotlap.tune(Net(), [X], batch_sizes=[1, 9], backends=[Given("bad", make)])
    assert reason in candidates(model)["bad"]["reason"] and winners(model)["forward"] == "eager"
    assert torch.equal(model(X), Net()(X))


def test_a_keyword_and_a_positional_call_are_one_graph():
    model, mask = Net(), torch.ones(2)
    backend = frozen(model, [(X, mask), {"mask": mask, "x": X}])
    results = [model(X, mask), model(X, mask=mask), model(mask=mask, x=X)]
    assert all(torch.equal(result, Net()(X, mask)) for result in results)
    assert (list(winners(model)), backend.runs) == (["forward"], 3)
    with pytest.raises(TypeError, match="multiple values"):
        model(X, x=X)


def test_nested_containers_and_dataclasses():
    class Nested(Net):
        def forward(self, batch, *more):
            y = super().forward(batch.rows + batch.extras["add"][0] + more[0].second)
            return Batch(y, {"pair": Pair([y + 1], None), "label": batch.extras["label"]})

    def sample(rows, label="a"):
        return Batch(rows, {"add": (rows * 2,), "label": label}), Pair(None, rows)

    model = Nested()
    backend = frozen(model, [sample(X)], batch_sizes=[1, 4])
    got, want = model(*sample(torch.ones(3, 8))), Nested()(*sample(torch.ones(3, 8)))
    assert (type(got), type(got.extras["pair"]), got.extras["label"], backend.runs) == (Batch, Pair, "a", 1)
    assert torch.equal(got.extras["pair"].first[0], want.extras["pair"].first[0])
    assert model(*sample(X, "b")).extras["label"] == "b" and calls(model) == (1, 1)
    assert input_shapes(model)['batch.extras["add"][0]'] == (["batch0", 8], [1, 8], [4, 8])


def test_datasets_loaders_and_endless_samples():
    rows, model = torch.randn(7, 8), Net()
    frozen(model, TensorDataset(rows), batch_sizes=[1, 4])
    assert input_shapes(model) == {"x": (["batch0", 8], [1, 8], [4, 8])}
    frozen(model, DataLoader(TensorDataset(rows, torch.arange(7)), 5), call=lambda x, label: model(x))
    assert input_shapes(model) == {"x": (["batch0", 8], [2, 8], [5, 8])}
    frozen(model, (X for _ in iter(int, 1)))
    assert "first 64 samples" in notes(model)


def test_declared_ranges_on_a_transformer():
    config = BertConfig(vocab_size=50, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
    model = BertModel(config).eval()

    def batch(*size):
        return {"input_ids": torch.randint(50, size), "attention_mask": torch.ones(size)}

    want = model(**(inputs := batch(3, 40)))
    backend = frozen(model, [batch(1, 6)], batch_sizes=[1, 4], dynamic={"input_ids": {-1: (2, 64)}})
    assert input_shapes(model)["attention_mask"] == (["batch0", "dim1"], [1, 2], [4, 64])
    got = model(**inputs)
    assert type(got) is type(want) and torch.equal(got.pooler_output, want.pooler_output) and backend.runs == 1
    model(**batch(3, 65))
    model(**inputs, output_hidden_states=True)  # This leaves idle hooks behind.
    model(**inputs)
    model.config.output_hidden_states = True
    assert model(**inputs).hidden_states is not None and calls(model) == (2, 3)
    assert "axis 1 of input_ids was tuned for sizes 2 to 64" in reasons(model)
    with pytest.raises(hotlap.HotlapError, match=r"original fails on \[1, 600\]"):
        frozen(model, [batch(1, 6)], dynamic={"input_ids": {1: (2, 600)}})


def test_axes_that_varied_together_must_stay_together():
    model = Net()
    frozen(model, [(torch.ones(size, 8), torch.ones(size)) for size in (1, 4)])
    model(torch.ones(3, 8), torch.ones(1))
    assert "axis 0 of mask was tuned to be as long as axis 0 of x" in reasons(model)


class Outer(nn.Module):
    def __init__(self, trouble):
        super().__init__()
        self.net, self.trouble, self.count = Net(), trouble, 0
        self.register_buffer("total", torch.zeros(()))
        self.eval()

    def forward(self, x, extra=None):
        return self.trouble(self, x, self.net(x))


@pytest.mark.parametrize(
    ("trouble", "extra", "reason"),
    [
        (lambda _, x, y: y, SimpleNamespace(), "SimpleNamespace"),
        (lambda _, x, y: (x.zero_(), y), None, "changes its arguments"),
        (lambda _, x, y: y + torch.rand(()), None, "random numbers"),
        (lambda self, x, y: (setattr(self, "count", self.count + 1), y), None, "its own state"),
        (lambda self, x, y: y + self.total.add_(1), None, "its own state"),
        (lambda _, x, y: (y, x[0, 0].item()), None, "plain values"),
    ],
)
def test_the_children_of_a_module_that_cannot_be_tuned_whole(trouble, extra, reason):
    model, random_state, x = Outer(trouble), torch.get_rng_state(), X.clone()
    backend = frozen(model, [(x, extra)])
    assert torch.equal(torch.get_rng_state(), random_state) and torch.equal(x, X)
    assert (model.total, model.count) == (0, 0)
    model(x, extra)
    assert (winners(model), backend.runs) == ({"net.forward": "frozen"}, 1) and reason in notes(model)


def test_a_cache_that_the_first_call_fills_stays_filled():
    class Lazy(Net):
        rows = 0

        def forward(self, x):
            if len(x) > self.rows:
                self.rows = len(x)
                self.register_buffer("table", torch.arange(len(x))[:, None])
            return super().forward(x) + self.table[: len(x)]

    model = Lazy()
    backend = frozen(model, [X], batch_sizes=[1, 8])
    assert torch.equal(model(torch.ones(5, 8)), Lazy()(torch.ones(5, 8))) and backend.runs == 1


def test_the_children_of_a_module_that_no_backend_builds():
    model = Outer(lambda _, x, y: y if y.sum() > 0 else -y)
    hotlap.tune(model, [X], backends=["aot_eager"])
    assert [candidates(model, index)["aot_eager"]["status"] == "failed" for index in (0, 1)] == [True, False]
    assert list(winners(model)) == ["forward", "net.forward"] and "no backend could build it" in notes(model)


def test_a_pipeline_with_a_strategy_for_each_module(monkeypatch):
    set_timings(monkeypatch, eager=1, frozen=2)
    pipeline = SimpleNamespace(first=Net(), parts={"second": Net(seed=1)}, unused=Net())

    def drive(x):
        return pipeline.first(x) + pipeline.parts["second"].forward(x) + pipeline.first(x, torch.ones(len(x)))

    want = drive(X)
    strategy = {"parts.second": "frozen", "first.forward 2": "frozen"}
    backend = frozen(pipeline, [X], call=drive, strategy=strategy)
    assert winners(pipeline) == {
        "first.forward": "eager",
        "first.forward 2": "frozen",
        "parts.second.forward": "frozen",
    }
    assert torch.equal(drive(X), want) and (backend.runs, calls(pipeline)) == (2, (3, 0))
    hotlap.untune(pipeline)
    assert "forward" not in vars(pipeline.first) and torch.equal(drive(X), want) and backend.runs == 2


def test_a_strategy_can_name_a_child():
    model = Net()
    backend = frozen(model, [X], strategy={"head": "frozen", "*": "eager"})
    model(X)
    assert winners(model)["head.forward"] == "frozen" and backend.runs == 1


def test_the_report_is_json_with_peak_memory():
    model = hotlap.tune(Net(4096), [X], backends=[])
    (eager,) = json.loads(hotlap.report(model).to_json())["graphs"][0]["candidates"]
    assert 2 * 2 * 4096 * 4 <= eager["peak_bytes"] < 10 * 2 * 4096 * 4 and eager["watts"] is None


def test_inspect_shows_the_tree_the_breaks_and_what_to_tune():
    model = Outer(lambda _, x, y: y if y.sum() > 0 else -y)
    inspection = hotlap.inspect(model, [X, X[:1]])
    rows = {row["path"]: row for row in json.loads(json.dumps(inspection.to_dict()))["modules"]}
    assert [(rows[path]["depth"], rows[path]["calls"]) for path in ("", "net", "net.body.0")] == [
        (0, 2),
        (1, 2),
        (3, 2),
    ]
    assert rows[""]["graph_breaks"] and not rows[""]["worth_tuning"] and rows["net"]["graph_breaks"] == []
    assert (rows["net"]["input_shapes"], rows["net"]["output_shapes"]) == (["[2, 8]", "[1, 8]"], ["[2, 3]", "[1, 3]"])
    assert 0 < rows["net.head"]["share"] < rows["net"]["share"] < rows[""]["share"] < 1
    assert "Worth tuning: net" in str(inspection) and "forward" not in vars(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": None}, "examples of its calls"),
        ({"samples": X}, "list of calls"),
        ({"samples": []}, "empty"),
        ({"samples": [torch.ones(5)]}, "fails on sample 0"),
        ({"samples": [X[:0]], "batch_sizes": [1, 4]}, r"shape \[0, 8\] is empty"),
        ({"samples": [X[:0]], "dynamic": {"x": {0: (1, 4)}}}, "Give a sample that is not empty"),
        ({"call": 3}, "cannot be called"),
        ({"call": len}, "call no module"),
        ({"target": object()}, "holds none"),
        ({"backends": ["warp"]}, "unknown backend 'warp'"),
        ({"backends": [3]}, "is no backend"),
        ({"backends": ["torchao:int3"]}, "choose from int8"),
        ({"strategy": 3}, "expected latency"),
        ({"strategy": {"tail": "eager"}}, "do not call"),
        ({"strategy": {"forward 2": "eager"}}, "the graphs are forward"),
        ({"dynamic": {"x": (1, 2)}}, "by argument and axis"),
        ({"dynamic": {"x": {2: (1, 2)}}}, "has 2 axes"),
        ({"dynamic": {"y": {0: (1, 2)}}}, "choose from x"),
        ({"time_budget": -1}, "seconds"),
        ({"latency_budget": 1}, "throughput"),
    ],
)
def test_bad_arguments(options, message):
    model = Net()
    with pytest.raises(hotlap.HotlapError, match=message):
        hotlap.tune(**{"target": model, "samples": [X], "backends": []} | options)
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("batch_sizes", [None, [1, 4]])
def test_an_empty_sample_may_come_before_others(batch_sizes):
    frozen(model := Net(), [X[:0], X], batch_sizes=batch_sizes)
    assert all(torch.equal(model(x), Net()(x)) for x in (X[:0], X[:1])) and calls(model) == (2, 0)


def test_measuring_memory_prints_nothing():
    script = "import hotlap, torch; hotlap.tune(torch.nn.Linear(2, 2).eval(), [torch.ones(2)], backends=[])"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.parametrize("busy", [False, True])
def test_a_timing_on_a_busy_device_is_marked(busy, monkeypatch, tmp_path):
    monkeypatch.setattr("hotlap.tuning.load.is_busy", lambda _: busy)
    hotlap.save(model := hotlap.tune(Net(), [X], backends=[]), tmp_path / "net.hotlap")
    for tuned in (model, hotlap.load(Net(), tmp_path / "net.hotlap")):
        assert data(tuned)["graphs"][0]["busy"] == busy
        assert ("device was busy" in " ".join(str(hotlap.report(tuned)).split())) == busy
