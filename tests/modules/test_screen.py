"""The screen judges a short call's values in Python, as it does a long call's in PyTorch."""

import itertools

import pytest
import torch

from hotlap.modules import screen
from hotlap.modules.screen import Rule, Screen


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.bool])
@pytest.mark.parametrize("trait", ["nan", "below", "above", "zero", "row on", "row off"])
def test_lists_and_tensors_get_the_same_objections(dtype, trait, monkeypatch):
    values = torch.tensor(list(itertools.product([-1, 0, 1, 2], repeat=4))).to(dtype)
    tensors = [row.view(shape) for row in values for shape in [(1, 4), (2, 2), (4,)]]

    def objections():
        return [Screen([Rule(0, trait, bound)]).objection([tensor]) for tensor in tensors for bound in (0, 1)]

    listed = objections()
    monkeypatch.setattr(screen, "MOST_LISTED", 0)
    assert listed == objections()
    assert any(listed) == (trait != "nan")
