"""Sequences that get their tokens together, as the rows of one rectangle."""

from abc import ABC, abstractmethod

import torch

from hotlap.engine.batch import to_device
from hotlap.engine.sampler import Draw, Sampler
from hotlap.engine.sequence import Sequence


class Lockstep(ABC):
    """A sampler that collects logits, over several steps if need be, until every unfinished row has its own."""

    def __init__(self, rows: list[Sequence]) -> None:
        self.rows = rows
        self.collected: torch.Tensor | None = None
        longest = max(len(row.tokens) for row in rows)
        for row in rows:
            row.lead = longest - len(row.tokens)

    @abstractmethod
    def draw(self, logits: torch.Tensor) -> Draw:
        """From the logits of all rows, in their order. Those of a finished row are zero."""

    def ended(self, tokens: list[int], *extras: list) -> list[bool]:
        """Which rows need no more steps, given a draw on the host."""
        return [False] * len(tokens)

    def for_drafts(self) -> Sampler:
        """What samples in its place in a call with drafts."""
        return self

    def sample(self, sequences: list[Sequence], logits: torch.Tensor) -> Draw | None:
        if sequences == self.rows:
            return self.draw(logits)
        if self.collected is None:
            self.collected = logits.new_zeros(len(self.rows), logits.shape[1], dtype=torch.float32)
        places = to_device([sequence.index for sequence in sequences], torch.long, logits.device)
        self.collected.index_copy_(0, places, logits.float())
        if not all(row.finished or row.num_computed == len(row.tokens) for row in self.rows):
            return None
        logits, self.collected = self.collected, None
        return self.draw(logits)

    def accept(self, sequences: list[Sequence], tokens: list[int], *extras: list) -> list[bool]:
        ended = self.ended(tokens, *extras)
        # If the rows that are still missing left now, the others would wait for ever.
        return ended if self.collected is None or all(ended) else [False] * len(ended)
