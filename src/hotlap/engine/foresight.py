"""Chooses a rectangle's tokens ahead of their turn, with the noise that their turn will have.

A token is the one with the largest probability / noise. The columns' noise is drawn once, in order, for whoever asks.
So the target's tokens are those of plain sampling, and a draft model with similar probabilities tends to pick them too.
"""

import torch

from hotlap.engine.choose import Chooser, Filters
from hotlap.engine.sequence import Sequence

MOST_NOISE_BYTES = 2**28


class Noise:
    """For the columns of new tokens, which count from 0."""

    def __init__(self, num_rows: int, vocabulary: int) -> None:
        self.num_rows = num_rows
        self.first = 0  # Earlier columns are forgotten.
        self.columns: list[torch.Tensor] = []
        self.most_columns = MOST_NOISE_BYTES // (4 * num_rows * vocabulary)

    def of(self, column: int, logits: torch.Tensor) -> torch.Tensor:
        """[rows, vocabulary], as `torch.multinomial` would draw it."""
        while self.first + len(self.columns) <= column:
            self.columns.append(logits.new_empty(self.num_rows, logits.shape[1], dtype=torch.float32).exponential_())
        return self.columns[column - self.first]

    def take(self, logits: torch.Tensor) -> torch.Tensor:
        """The earliest column, which is then forgotten. `logits` are those of all rows."""
        self.first += 1
        if self.columns:
            return self.columns.pop(0)
        return logits.new_empty(logits.shape, dtype=torch.float32).exponential_()

    def forget_before(self, column: int) -> None:
        del self.columns[: column - self.first]
        self.first = column

    def room(self, sequence: Sequence) -> int:
        """The drafts that it may have, so that no row gets too far ahead of the last."""
        return max(0, self.first + self.most_columns - 1 - next_column(sequence))


class Foresight:
    def __init__(self, filters: Filters, noise: Noise | None) -> None:
        """Without noise it is greedy."""
        self.filters = filters
        self.noise = noise
        self.choose = Chooser()

    def __call__(self, places: list[tuple[int, int]], logits: torch.Tensor) -> torch.Tensor:
        """A token for each row of `logits`, whose place is a row of the rectangle and a column."""
        noise = None
        if self.noise is not None:
            rows = [self.noise.of(column, logits)[row : row + 1] for row, column in places]
            noise = rows[0] if len(rows) == 1 else torch.cat(rows)
        return self.choose(logits, [self.filters] * len(places), noise)


def next_column(sequence: Sequence) -> int:
    return len(sequence.tokens) - sequence.prompt_len
