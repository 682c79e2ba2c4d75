"""Cheap checks of a call's values, which keep from a runner those on which it may differ from the original."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

MOST_LISTED = 128  # whole numbers in one row: Python looks through them faster than PyTorch starts an operation
_WHOLE = (torch.int64, torch.int32, torch.bool)


class Rule(NamedTuple):
    """It turns a call away if the input with this index has such a trait."""

    input: int
    trait: str
    bound: Any = 0  # for a mask, the largest value that means "off"


def _steps(mask: torch.Tensor, bound: float) -> torch.Tensor:
    return (mask > bound).to(torch.int8).diff(dim=-1)


# The traits that the lowest and the highest value tell, and then the others.
_BY_ENDS: dict[str, tuple[str, Callable[[float, float, Any], bool]]] = {
    "nan": ("holds a NaN", lambda low, high, _: math.isnan(high)),
    "below": ("has a value under {:.6g}", lambda low, high, bound: low < bound),
    "above": ("has a value over {:.6g}", lambda low, high, bound: high > bound),
}
_BY_TENSOR: dict[str, tuple[str, Callable[[torch.Tensor, Any], torch.Tensor]]] = {
    "above column": ("has a value over its column's highest", lambda t, highest: t > t.new_tensor(highest)),
    "zero": ("holds a zero", lambda t, _: t == 0),
    "zero row": ("has a row of zeros", lambda t, _: (t == 0).all(-1)),
    "tie": ("has equal values in a row", lambda t, _: t.sort(-1).values.diff(dim=-1) == 0),
    "row on": ("is a mask with a row that is all on", lambda t, bound: (t > bound).all(-1)),
    "row off": ("is a mask with a row that is all off", lambda t, bound: (t <= bound).all(-1)),
    "on then off": ("is a mask that goes from on to off", lambda t, bound: _steps(t, bound) < 0),
    "off then on": ("is a mask that goes from off to on", lambda t, bound: _steps(t, bound) > 0),
    "holes": ("is a mask with holes", lambda t, bound: _steps(t, bound).count_nonzero(-1) > 1),
}
_BY_ROW: dict[str, Callable[[list[int]], bool]] = {  # the same, for a list and a bound of 0
    "zero": lambda row: 0 in row,
    "row on": lambda row: min(row) > 0,
    "row off": lambda row: max(row) <= 0,
}


class Screen:
    def __init__(self, rules: Iterable[Rule] = ()) -> None:
        self.rules = tuple(rules)

    def objection(self, tensors: Sequence[torch.Tensor]) -> tuple[int, str] | None:
        """The index of an input that is turned away, and what it has."""
        ends: dict[int, tuple[float, float]] = {}
        for index, trait, bound in self.rules:
            tensor = tensors[index]
            if not tensor.numel():
                continue
            if trait in _BY_TENSOR:
                if _has(tensor, trait, bound):
                    return index, _BY_TENSOR[trait][0]
                continue
            if index not in ends or math.isnan(ends[index][1]):
                ends[index] = _ends(tensor, with_nan=trait == "nan")
            text, applies = _BY_ENDS[trait]
            if applies(*ends[index], bound):
                return index, text.format(bound)
        return None

    def with_rules(self, rules: Iterable[Rule]) -> "Screen":
        """Those about NaN come first, so that one look at a tensor without any serves all its rules."""
        return Screen(sorted(dict.fromkeys([*self.rules, *rules]), key=lambda rule: rule.trait != "nan"))

    def to_json(self) -> list[list[Any]]:
        return [list(rule) for rule in self.rules]

    @classmethod
    def from_json(cls, data: list[list[Any]]) -> "Screen":
        return cls(Rule(*rule) for rule in data)


def _has(tensor: torch.Tensor, trait: str, bound: Any) -> bool:
    if trait in _BY_ROW and bound == 0 and (row := _listed(tensor)):
        return _BY_ROW[trait](row)
    return bool(_BY_TENSOR[trait][1](tensor, bound).any())


def _ends(tensor: torch.Tensor, with_nan: bool) -> tuple[float, float]:
    """The lowest and the highest value. A NaN hides the others."""
    if row := _listed(tensor):
        return min(row), max(row)
    low, high = (tensor if with_nan else _without_nan(tensor)).aminmax()
    return low.item(), high.item()


def _listed(tensor: torch.Tensor) -> list[int] | None:
    """The values of one short text's ids or mask."""
    shape = tensor.shape
    is_short_row = len(shape) == 2 and shape[0] == 1 and shape[1] <= MOST_LISTED
    return tensor.tolist()[0] if is_short_row and tensor.dtype in _WHOLE and tensor.is_cpu else None


def _without_nan(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.nan_to_num(0.0, math.inf, -math.inf) if tensor.is_floating_point() else tensor
