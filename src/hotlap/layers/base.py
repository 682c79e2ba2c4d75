"""What all layers work on."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from hotlap.engine.batch import Batch
from hotlap.engine.kv_cache import KVCache
from hotlap.kernels.norm import Norm, Update, normalize, settle
from hotlap.kernels.settings import Settings


class Residual(NamedTuple):
    """The residual stream. The norm that reads it next applies the `update`, so no kernel is spent on that."""

    hidden: torch.Tensor  # [tokens, size], changed in place
    update: Update | None = None

    def settled(self, pdl: bool) -> torch.Tensor:
        """Afterwards `hidden` has the update, so this or `normed` may be called only once."""
        return settle(self.hidden, self.update, pdl=pdl)

    def normed(self, norm: Norm | None, pdl: bool) -> torch.Tensor:
        if norm is None:
            return self.settled(pdl)
        return normalize(self.hidden, self.update, norm, torch.empty_like(self.hidden), pdl=pdl)


@dataclass(frozen=True)
class Step:
    """What is the same for every layer."""

    batch: Batch
    cache: KVCache
    rotations: dict[str | None, torch.Tensor]  # [tokens, 2, pairs] for each rope, and one of no pairs for None
    counters: torch.Tensor  # zeros, for the attention's splits to count on
    settings: Settings
    pdl: bool
    layer_inputs: torch.Tensor | None = None  # [tokens, layers, size]


class Layer(Protocol):
    def __call__(self, x: Residual, step: Step) -> Residual: ...


def pieces_of(whole: Any) -> Iterator[Any]:
    """It, and the dataclasses that it is made of, in order."""
    if isinstance(whole, list):
        for one in whole:
            yield from pieces_of(one)
    elif dataclasses.is_dataclass(whole):
        yield whole
        yield from pieces_of(list(vars(whole).values()))


def changed_pieces(whole: Any, change: Callable[[Any], Any]) -> Any:
    """A copy in which each piece has gone through `change`."""
    if isinstance(whole, list):
        return [changed_pieces(one, change) for one in whole]
    if dataclasses.is_dataclass(whole) and not isinstance(whole, type):
        fields = {name: changed_pieces(value, change) for name, value in vars(whole).items()}
        return change(dataclasses.replace(whole, **fields))
    return whole
