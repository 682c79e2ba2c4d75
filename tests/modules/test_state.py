"""State, settings and files that tuning must neither miss nor spoil."""

import copy
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import hotlap
from hotlap.errors import Unsupported
from hotlap.graphs.calls import flatten
from hotlap.guard.guard import Guard
from hotlap.tuning.saved import weights_digest


class Stateful(nn.Module):
    _factor = 1.0

    def __init__(self, kind="none"):
        super().__init__()
        self.kind, self.layer = kind, nn.Linear(4, 4)
        self.register_buffer("last", torch.zeros(1, 4))
        self.recent, self.nested, self.table = deque(maxlen=30), {"seen": []}, torch.ones(3)
        self.config, self.args = SimpleNamespace(scales=[1]), SimpleNamespace(heat=1)

    def forward(self, x):
        y = self.layer(x)
        if self.kind == "buffer":
            change = y - self.last
            self.last.copy_(y)
            return change
        history = self.recent if self.kind == "deque" else self.nested["seen"]
        history.append(y)
        return sum(history)


@pytest.mark.parametrize("kind", ["buffer", "deque", "nested"])
@torch.no_grad()
def test_tuning_leaves_state_as_it_was(kind):
    model, inputs = Stateful(kind).eval(), torch.rand(3, 1, 4)
    stock = copy.deepcopy(model)
    hotlap.tune(model, [inputs[0]], backends=["eager"])
    assert all(torch.equal(model(x), stock(x)) for x in inputs)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.config.scales.append(2),
        lambda model: setattr(model.args, "heat", 2),
        lambda model: setattr(model, "_factor", 0.5),
    ],
)
def test_a_changed_setting_is_noticed(change):
    guard = Guard(model := Stateful().eval())
    assert guard.holds()
    change(model)
    assert not guard.holds() and Guard(model).changes_since(guard, guard.settings)


@pytest.mark.parametrize("setting", [torch.backends.cuda.matmul, torch.backends.cudnn.conv])
def test_a_changed_tf32_setting_is_noticed(setting, monkeypatch):
    model = Stateful().eval()
    monkeypatch.setattr(nn.Parameter, "is_cuda", True, raising=False)
    guard = Guard(model)
    assert guard.holds()
    before = setting.fp32_precision
    try:
        setting.fp32_precision = "ieee" if before == "tf32" else "tf32"
        assert not guard.holds() and Guard(model).changes_since(guard, guard.settings) == ["the TF32 setting"]
    finally:
        setting.fp32_precision = before


def test_a_plain_tensor_counts_as_a_weight():
    before = weights_digest(model := Stateful())
    model.table[1] = 2
    assert weights_digest(model) != before


def test_a_dataclass_with_other_attributes_is_not_rebuilt():
    @dataclass
    class Result:
        y: torch.Tensor

        def __post_init__(self):
            self.label = self.y.argmax()

    with pytest.raises(Unsupported, match="not its fields"):
        flatten(Result(torch.ones(2)), [])


def test_saving_replaces_only_a_saved_result(tmp_path):
    model = hotlap.tune(nn.Linear(2, 2).eval(), [torch.ones(1, 2)], backends=["eager"])
    torch.save(model.state_dict(), checkpoint := tmp_path / "model.pt")
    with pytest.raises(hotlap.HotlapError, match="holds something else"):
        hotlap.save(model, checkpoint)
    for _ in range(2):
        hotlap.save(model, tmp_path / "model.hotlap")
    assert "weight" in torch.load(checkpoint)
