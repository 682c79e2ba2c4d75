"""What "the same results" means."""

import math
import statistics
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from hotlap.graphs.leaves import tensors_in

FULL_PRECISION_ERROR = 1e-4
STOCK_ERROR_FACTOR = 1.5
MASK_VALUE = -9e3  # Models mask scores with anything from -1e4 down.
TRUSTED_STOCK_ERROR = 0.03  # Above this the rule is a weaker proof, and the report says so.
USELESS_STOCK_ERROR = 0.25  # Above this the rule would let a wrong candidate through.
QUARTILE_FACTOR = 3.0  # Chance moves an upper quartile further than a median.
WORST_TOKEN_ERROR = 0.75  # Other experts at a near-tie move a token by less. Zeros or another's logits move it by more.


class Verdict(NamedTuple):
    error: float
    allowed: float
    problem: str | None


@dataclass(frozen=True)
class Expectation:
    """The outputs that a candidate has to come close to."""

    reference: list[torch.Tensor]
    allowed: float
    stock_error: float | None = None
    same_argmax: bool = False

    @classmethod
    def exact(cls, stock: Any, *, same_argmax: bool = False) -> "Expectation":
        """For full precision: agree with the stock model itself."""
        return cls(tensors_in(stock), FULL_PRECISION_ERROR, same_argmax=same_argmax)

    @classmethod
    def like_stock(cls, stock: Any, reference: Any) -> "Expectation":
        """For reduced precision: be about as close to a more precise reference as the stock model is."""
        pairs = zip(tensors_in(stock), tensors_in(reference), strict=True)
        reference = [_with_overflows(want, got) for got, want in pairs]
        stock_error = relative_error(tensors_in(stock), reference)
        return cls(reference, _allowed_beside(stock_error), stock_error)

    def check(self, outputs: Any) -> tuple[float, str | None]:
        """Return the error, and what is wrong, if anything."""
        found = tensors_in(outputs)
        error = relative_error(found, self.reference)
        if error > self.allowed:
            return error, f"error {error:.2g} is over the {self.allowed:.2g} allowed"
        pairs = list(zip(found, self.reference, strict=True))
        whole = [(got, want) for got, want in pairs if not (want.is_floating_point() or want.is_complex())]
        if self.allowed <= FULL_PRECISION_ERROR and not all(torch.equal(got, want) for got, want in whole):
            return error, "its whole numbers are not the stock model's"
        if self.same_argmax and not all(torch.equal(got.argmax(-1), want.argmax(-1)) for got, want in pairs):
            return error, "its largest outputs are not the stock model's"
        return error, None


class TokenErrors(NamedTuple):
    """For reduced precision, where a few tokens may be far off: each one's distance from the reference."""

    found: list[float]
    stock: list[float]

    @classmethod
    def of(cls, found: torch.Tensor, stock: torch.Tensor, reference: torch.Tensor) -> "TokenErrors":
        """From logits [tokens, vocabulary]."""
        reference = _with_overflows(reference, stock)
        return cls(_token_errors(found, reference), _token_errors(stock, reference))

    def judge_median(self) -> Verdict:
        error = statistics.median_high(self.found)
        allowed = _allowed_beside(statistics.median_high(self.stock))
        if error <= allowed and max(self.found) > WORST_TOKEN_ERROR:
            return _verdict("a token's", max(self.found), WORST_TOKEN_ERROR)
        return _verdict("the median token's", error, allowed)

    def judge_quartile(self) -> Verdict:
        """It shows a bug that most tokens miss, such as one in a single expert."""
        error, stock_error = (sorted(errors)[len(errors) * 3 // 4] for errors in self)
        return _verdict("the upper quartile's", error, max(QUARTILE_FACTOR * stock_error, FULL_PRECISION_ERROR))


def median_error(found: torch.Tensor, reference: torch.Tensor) -> float:
    return statistics.median_high(_token_errors(found, reference))


def _token_errors(found: torch.Tensor, reference: torch.Tensor) -> list[float]:
    return [relative_error([got], [want]) for got, want in zip(found, reference, strict=True)]


def _verdict(whose: str, error: float, allowed: float) -> Verdict:
    problem = f"{whose} error {error:.2g} is over the {allowed:.2g} allowed"
    return Verdict(error, allowed, problem if error > allowed else None)


def _allowed_beside(stock_error: float) -> float:
    return max(STOCK_ERROR_FACTOR * min(stock_error, USELESS_STOCK_ERROR), FULL_PRECISION_ERROR)


def _with_overflows(reference: torch.Tensor, stock: torch.Tensor) -> torch.Tensor:
    """Where the stock model gives NaN or infinity, that is the answer, although more precision would avoid it."""
    if stock.shape != reference.shape or not stock.is_floating_point() or stock.isfinite().all():
        return reference
    return torch.where(stock.isfinite(), reference, stock.to(reference))


def relative_error(found: list[torch.Tensor], reference: list[torch.Tensor]) -> float:
    """The worst ‖found - reference‖ / ‖reference‖ of any tensor; infinite for other shapes, or a new NaN or inf."""
    if [tensor.shape for tensor in found] != [tensor.shape for tensor in reference]:
        return math.inf
    worst = 0.0
    for got, want in zip(found, reference, strict=True):
        got = got.to(want.device)
        if want.is_complex():
            got, want = torch.view_as_real(got.to(want.dtype)), torch.view_as_real(want)
        got, want = got.double(), want.double()
        masked = want <= MASK_VALUE
        if masked.any() and not masked.all() and not (want[~masked].abs() > -MASK_VALUE / 10).any():
            # Mask values would swamp the norm, and each precision has its own.
            got, want = got.masked_fill(masked & (got <= MASK_VALUE), -math.inf), want.masked_fill(masked, -math.inf)
        # Both may mask an output with the same infinity, or pass the same NaN on.
        difference = torch.where((got == want) | (got.isnan() & want.isnan()), 0.0, got - want).norm().item()
        error = difference and difference / max(want.nan_to_num(0.0, 0.0, 0.0).norm().item(), 1e-300)
        worst = max(worst, error if math.isfinite(error) else math.inf)
    return worst
