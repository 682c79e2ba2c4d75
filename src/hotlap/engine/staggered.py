"""Lets the rows of a rectangle advance apart, each by its own right drafts, where nobody can tell."""

from collections import deque
from collections.abc import Callable

import torch

from hotlap.engine.foresight import Foresight, next_column
from hotlap.engine.lockstep import Lockstep
from hotlap.engine.sampler import Draw
from hotlap.engine.sequence import Sequence, Span
from hotlap.engine.speculation import MOST_DRAFTS


class Staggered:
    """A sampler whose tokens depend on nothing but their logits and places. The rectangle gets each full column."""

    def __init__(
        self, rectangle: Lockstep, foresee: Foresight, eos: set[int], may_run_ahead: Callable[[int], bool]
    ) -> None:
        """`may_run_ahead` takes the number of a row's new tokens."""
        self.rectangle = rectangle
        self.foresee = foresee
        self.eos = eos
        self.may_run_ahead = may_run_ahead
        self.queues: list[deque[int]] = [deque() for _ in rectangle.rows]  # the tokens past the last full column
        self.has_ended = [False] * len(rectangle.rows)
        self.num_columns = 0

    def sample(self, sequences: list[Sequence], logits: torch.Tensor) -> Draw | None:
        if not next_column(sequences[0]):  # All prompts are read before any row decodes.
            return self.rectangle.sample(sequences, logits)
        places = [(sequence.index, next_column(sequence)) for sequence in sequences]
        run_ahead = all(self.may_run_ahead(column + 1) for _, column in places)
        return Draw(sequences, self.foresee(places, logits), run_ahead=run_ahead)

    def sample_drafted(self, spans: list[Span], logits: torch.Tensor) -> torch.Tensor:
        """For each row of `logits`, the token that follows if the drafts before it are right."""
        places = [
            (span.sequence.index, next_column(span.sequence) + ahead)
            for span in spans
            for ahead in range(span.num_logits)
        ]
        return self.foresee(places, logits)

    def room(self, sequence: Sequence) -> int:
        return MOST_DRAFTS if self.foresee.noise is None else self.foresee.noise.room(sequence)

    def accept(self, sequences: list[Sequence], tokens: list[int], *extras: list) -> list[bool]:
        for sequence, token in zip(sequences, tokens, strict=True):
            if not sequence.finished:
                self.queues[sequence.index].append(token)
                self.has_ended[sequence.index] = token in self.eos
        while any(self.queues) and all(
            queue or ended for queue, ended in zip(self.queues, self.has_ended, strict=True)
        ):
            self.rectangle.ended([queue.popleft() if queue else 0 for queue in self.queues])  # It pads the ended rows.
            self.num_columns += 1
        if self.foresee.noise is not None:
            self.foresee.noise.forget_before(self.num_columns)
        return [self.has_ended[sequence.index] for sequence in sequences]
