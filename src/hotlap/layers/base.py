"""What all layers work on."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from hotlap.engine.batch import Batch
from hotlap.engine.kv_cache import KVCache
from hotlap.kernels.settings import Settings


class Residual(NamedTuple):
    """The residual stream. The norm that reads it next adds the split-K `parts`, so no kernel is spent on that."""

    hidden: torch.Tensor  # [tokens, size], updated in place
    parts: torch.Tensor | None = None  # [tokens, parts, size]


@dataclass(frozen=True)
class Step:
    """What is the same for every layer."""

    batch: Batch
    cache: KVCache
    rotation: torch.Tensor  # [tokens, 2, pairs]
    counters: torch.Tensor  # zeros, for the attention's splits to count on
    settings: Settings
    pdl: bool


class Layer(Protocol):
    def __call__(self, x: Residual, step: Step) -> Residual: ...
