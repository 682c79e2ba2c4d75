"""What the engine asks of a model."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch

from hotlap.engine.batch import Batch, Shape
from hotlap.engine.kv_cache import KVCache
from hotlap.engine.sequence import Span


class ModelRunner(ABC):
    """A call stores the new tokens' keys and values and changes nothing else, so it can be repeated."""

    holds_weights = False  # It keeps views of the weights, and has to be built again when they are replaced.
    checks_drafts = True  # whether a step with drafts costs little more than one without
    beats_compilers = False  # Once it leads, a compiler is not worth its wait.
    wraps_forward = False  # It runs the model's own code, which may treat a longer text in another way.
    turning_lengths: tuple[int, ...] = ()  # past which the runner itself does
    takes_embeds = True  # in place of ids
    num_positions: int | None = None  # if it looks them up in a table
    needs_graphs = False  # Without its CUDA graphs it is only `eager` again.
    cuda_graph = False  # whether any of its steps has been captured

    @abstractmethod
    def __call__(self, batch: Batch, cache: KVCache) -> torch.Tensor:
        """A row for each of `batch.logit_indices`. The next call may overwrite them."""

    def begin_call(self) -> None:  # noqa: B027
        """Renew what it works out from the weights, whose values may have changed since the last call."""

    def read_from(self, model: object) -> None:
        """Go on with another model of the same build. It is asked only of a runner that does not hold weights."""
        raise NotImplementedError

    def logits(self, output: torch.Tensor) -> torch.Tensor:
        """From rows of a call's result. Only for a few decoding rows is it part of their CUDA graph."""
        return output

    def bucket(self, shape: Shape, spans: list[Span]) -> Shape | None:
        """The shape to which this batch can be padded for a replay, if any."""
        return None

    def longer_ways(self) -> dict[int, AbstractContextManager[None]]:
        """For each length from which a lone row runs other kernels: a context in which a short one runs them too."""
        return {}

    def prefill_buckets(self) -> list[Shape]:
        """Those that are worth capturing before they are needed."""
        return []

    def decode_buckets(self, max_rows: int) -> list[Shape]:
        return []


class Runners(NamedTuple):
    """If they are one and the same, prompts and decoding rows share a batch."""

    prefill: ModelRunner  # for the tokens of prompts
    decode: ModelRunner  # for generated tokens
