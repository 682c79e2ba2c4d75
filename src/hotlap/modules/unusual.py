"""Makes values that are unlike the samples', each with the rules that would keep such values from a runner."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from hotlap.modules.screen import Rule
from hotlap.tuning.verify import MASK_VALUE

SCALES = (3, 100, 10_000)


@dataclass(frozen=True)
class Variant:
    name: str
    value: torch.Tensor
    rules: Sequence[Rule]
    is_ordinary: bool = False  # Real calls have such values, so a runner that gets them wrong is refused.
    is_assumed: bool = False  # Its rules apply without a trial.


class Input:
    """One input of a graph, as the samples have it."""

    def __init__(self, index: int, samples: Sequence[torch.Tensor], has_columns: bool) -> None:
        """`has_columns` if its last axis is short and never varies, as in a table of categories."""
        self.index = index
        self.has_columns = has_columns
        self.sample = samples[0]
        values = torch.cat([sample.flatten() for sample in samples]).cpu().double()
        finite = values[values.isfinite()]
        self.low, self.high = (finite.min().item(), finite.max().item()) if len(finite) else (0.0, 0.0)
        self.has_nan = bool(values.isnan().any())
        self.has_inf = bool(values.isinf().any())
        self.has_zero = bool((values == 0).any())
        self.lowest = values.min().item()
        self.is_binary = bool(((values == 0) | (values == 1)).all())
        self.is_additive_mask = self.lowest <= MASK_VALUE and bool(((values == 0) | (values <= MASK_VALUE)).all())

    def rule(self, trait: str, bound: object = 0) -> Rule:
        return Rule(self.index, trait, bound)

    def with_one(self, value: float) -> torch.Tensor:
        changed = self.sample.clone()
        changed.view(-1)[changed.numel() // 2] = value
        return changed

    def uniform(self, low: float, high: float) -> torch.Tensor:
        draws = torch.rand(
            self.sample.shape, dtype=torch.double, device="cpu", generator=torch.Generator().manual_seed(0)
        )
        return low + draws * (high - low)


def variants_of(one: Input, ceiling: int, accepts: Callable[[torch.Tensor], bool]) -> Iterator[Variant]:
    """`ceiling` is an index past all tables. `accepts` tells whether the original takes a value without an error."""
    sample = one.sample
    if sample.dim() and (one.is_binary or one.is_additive_mask):
        yield from _masks(one)
    if sample.is_floating_point():
        yield from () if one.is_additive_mask else _numbers(one)
        yield _nan(one)
    # On a GPU a wrong offset or size may end the CUDA context. Rows of whole numbers are ids or masks.
    elif sample.dtype != torch.bool and (sample.is_cpu or sample.dim() > 1):
        yield from _indices(one, min(ceiling, torch.iinfo(sample.dtype).max), accepts)


def _masks(one: Input) -> Iterator[Variant]:
    sample = one.sample
    on, off, bound = (0.0, one.lowest, MASK_VALUE) if one.is_additive_mask else (1, 0, 0)
    width = sample.shape[-1]
    columns = torch.arange(width, device=sample.device).expand(sample.shape)
    is_first_row = torch.arange(sample.numel(), device=sample.device).view(sample.shape) < width
    for name, trait, is_on in [
        ("on", "row on", columns >= 0),
        ("off at the end", "on then off", columns < (width + 1) // 2),
        ("off at the start", "off then on", columns >= width // 2),
        ("off in places", "holes", columns % 3 != 1),
        ("off in one row", "row off", ~is_first_row),
        ("off", "row off", columns < 0),
    ]:
        mask = torch.full_like(sample, off).masked_fill(is_on, on)
        yield Variant(f"a mask that is {name}", mask, [one.rule(trait, bound)])


def _numbers(one: Input) -> Iterator[Variant]:
    sample = one.sample
    peak = max(-one.low, one.high) or 1.0
    low, high = (one.low, one.high) if one.low < one.high else (min(one.low, 0), max(one.high, 0) or float(not one.low))
    random = one.uniform(low, high).to(sample)
    finite = sample.nan_to_num(0.0, 0.0, 0.0)
    base = finite if finite.min() < finite.max() else random

    def within(low: float, high: float) -> list[Rule]:
        return [] if one.has_inf else [one.rule("below", low), one.rule("above", high)]

    seen = within(one.low, one.high)
    yield Variant("random values", random, seen, is_ordinary=True)
    yield Variant("small values", base / 10, seen, is_ordinary=True)
    signs = within(min(one.low, 0), math.inf) if one.low >= 0 else within(-math.inf, max(one.high, 0))
    yield Variant("the other sign", -base, [rule for rule in signs if math.isfinite(rule.bound)], low < 0 < high)
    rules = seen
    for scale in SCALES:
        scaled = (base.double() * (scale * peak / (base.abs().max().item() or 1))).to(sample.dtype)
        yield Variant(f"values {scale} times as large", scaled, rules, is_ordinary=scale == SCALES[0])
        rules = within(-scale * peak, scale * peak)
    is_assumed = sample.is_cpu and not one.has_inf
    yield Variant("infinity", one.with_one(math.inf), rules, is_assumed=is_assumed)
    yield Variant("minus infinity", one.with_one(-math.inf), rules, is_assumed=is_assumed)

    row = base.clone()
    row.view(-1)[: sample.shape[-1] if sample.dim() else 1] = 0
    yield Variant("zeros", torch.zeros_like(sample), [one.rule("zero row")])
    yield Variant("a row of zeros", row, [one.rule("zero row")])
    if not one.has_zero:
        yield Variant("a zero", one.with_one(0), [one.rule("zero")])
    if sample.dim() and sample.shape[-1] > 1:  # Sorting may put equal values in any order.
        pairs = torch.arange(sample.shape[-1], device=sample.device) // 2 * 2
        yield Variant("equal values", base.index_select(-1, pairs), [one.rule("tie")])


def _nan(one: Input) -> Variant:
    """Whether a NaN is lost depends on where it stands, so a CPU, on which the check is cheap, always has it."""
    is_assumed = one.sample.is_cpu and not one.has_nan
    return Variant("a NaN", one.with_one(math.nan), [one.rule("nan")], is_assumed=is_assumed)


def _indices(one: Input, ceiling: int, accepts: Callable[[torch.Tensor], bool]) -> Iterator[Variant]:
    sample = one.sample
    low, high = int(min(one.low, 0)), int(one.high)
    if sample.dtype.is_signed:
        for value in (low - 1, -ceiling):
            yield Variant("a negative number", one.with_one(max(value, -ceiling)), [one.rule("below", low)])
    if not one.has_zero:
        yield Variant("zeros", torch.zeros_like(sample), [one.rule("zero")])
    if high >= ceiling:
        return
    if accepts(torch.full_like(sample, ceiling)):
        step = min(ceiling, 3 * high + 2)
        yield Variant("a larger number", one.with_one(step), [one.rule("above", max(high, 1))])
        yield Variant("a much larger number", one.with_one(ceiling), [one.rule("above", step)])
        return

    def accepts_in(column: int | slice, value: int) -> bool:
        changed = sample.clone()
        changed.view(-1, sample.shape[-1] if sample.dim() else 1)[:, column] = value
        return accepts(changed)

    highest = _highest(functools.partial(accepts_in, slice(None)), 0, ceiling)
    rule = one.rule("above", max(highest, high))
    if one.has_columns:  # Each may index a table of its own.
        each = [_highest(functools.partial(accepts_in, c), highest, ceiling) for c in range(sample.shape[-1])]
        rule = one.rule("above column", tuple(each)) if len(set(each)) > 1 else rule
    yield Variant("an index out of range", torch.full_like(sample, ceiling), [rule], is_assumed=True)
    yield Variant("other indices", one.uniform(0, highest + 1).to(sample), [], is_ordinary=True)


def _highest(accepts: Callable[[int], bool], low: int, ceiling: int) -> int:
    """The last value from `low` on that is accepted."""
    if not accepts(low + 1):
        return low
    high = ceiling + 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if accepts(middle) else (low, middle)
    return low
