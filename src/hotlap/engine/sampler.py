"""What turns logits into tokens, and tells when a sequence has ended."""

from typing import NamedTuple, Protocol

import torch

from hotlap.engine.sequence import Sequence


class Draw(NamedTuple):
    sequences: list[Sequence]
    tokens: torch.Tensor  # one for each, in int32; -1 where the logits made no distribution
    extras: tuple[torch.Tensor, ...] = ()  # They go to the host with the tokens.
    run_ahead: bool = False  # whether the next step may start before the host has seen these tokens


class Sampler(Protocol):
    def sample(self, sequences: list[Sequence], logits: torch.Tensor) -> Draw | None:
        """It must not wait for the device. None means that it waits for the logits of other sequences."""

    def accept(self, sequences: list[Sequence], tokens: list[int], *extras: list) -> list[bool]:
        """See a draw on the host, and tell which sequences end with it."""
