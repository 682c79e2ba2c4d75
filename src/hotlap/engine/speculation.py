"""Drafts: guesses at a sequence's next tokens, which one step checks all at once."""

from collections import Counter
from typing import Protocol

from hotlap.engine.sequence import Sequence

MOST_DRAFTS = 15  # With the token before them, they fill one tile of the matrix kernels.
USUAL_NGRAM, LONGEST_NGRAM = 4, 16


class Drafter(Protocol):
    """It serves a lone sequence. The sampler still picks every token: a right draft only has its logits ready."""

    tally: Counter[str]

    def propose(self, sequence: Sequence) -> tuple[int, ...]: ...


class Ngrams:
    def __init__(self, longest: int) -> None:
        self.longest = longest
        self.tokens: list[int] = []
        self.follower: dict[tuple[int, ...], int] = {}  # where the token after each n-gram's last occurrence stands

    def add(self, token: int) -> None:
        for ending in self._endings():
            self.follower[ending] = len(self.tokens)
        self.tokens.append(token)

    def draft(self, most: int) -> list[int]:
        start = next((self.follower[ending] for ending in self._endings() if ending in self.follower), None)
        return [] if start is None else self.tokens[start : start + max(most, 0)]

    def _endings(self) -> list[tuple[int, ...]]:
        return [tuple(self.tokens[-size:]) for size in range(min(self.longest, len(self.tokens)), 0, -1)]


class PromptLookup:
    """Drafts the tokens that followed the text's ending the last time."""

    def __init__(self, prompt: list[int], num_drafts: int, ngram: int, border: int | None, positions: int) -> None:
        """No span reaches across the length `border`, at which the rope changes, or past the model's `positions`."""
        self.unread = prompt
        self.num_drafts = num_drafts
        self.ngrams = Ngrams(ngram)
        self.border = border
        self.positions = positions
        self.num_read = 0  # of the generated tokens
        self.tally = Counter(steps=0, drafted=0, accepted=0)

    def propose(self, sequence: Sequence) -> tuple[int, ...]:
        length = len(sequence.tokens)
        for token in (*self.unread, *sequence.tokens[sequence.prompt_len + self.num_read :]):
            self.ngrams.add(token)
        self.unread = []
        self.num_read = length - sequence.prompt_len
        end = min(sequence.max_len - 1, self.positions)
        if self.border is not None and length <= self.border:
            end = min(end, self.border)
        drafts = self.ngrams.draft(min(self.num_drafts, end - length))
        self.tally.update(steps=1, drafted=len(drafts))
        return tuple(drafts)
