"""Drafts the tokens that followed a text's ending the last time."""

from collections.abc import Callable, Iterable
from itertools import cycle, islice
from typing import NamedTuple

from hotlap.engine.pace import Costs, HitRate
from hotlap.engine.sequence import Sequence
from hotlap.engine.speculation import MOST_DRAFTS, Bounds, Drafter, Drafts, Outcome, Tally, counts_of

USUAL_NGRAM, LONGEST_NGRAM = 4, 16


class Lookup(NamedTuple):
    num_drafts: int
    ngram: int

    @classmethod
    def of(cls, num_drafts: int, ngram: int | None) -> "Lookup":
        return cls(min(num_drafts, MOST_DRAFTS), min(ngram or USUAL_NGRAM, LONGEST_NGRAM))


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
        """Drafts that reach the text's end go on with themselves, as a text does that repeats itself."""
        start = next((self.follower[ending] for ending in self._endings() if ending in self.follower), None)
        return [] if start is None else list(islice(cycle(self.tokens[start : start + most]), most))

    def _endings(self) -> list[tuple[int, ...]]:
        return [tuple(self.tokens[-size:]) for size in range(min(self.longest, len(self.tokens)), 0, -1)]


class _Text:
    """Its rate is of the guesses that it would have made, so it stays current while nothing is drafted."""

    def __init__(self, prompt: Iterable[int], lookup: Lookup) -> None:
        self.num_drafts = lookup.num_drafts
        self.ngrams = Ngrams(lookup.ngram)
        self.rate = HitRate()
        self.num_read = 0  # of the generated tokens
        for token in prompt:
            self.ngrams.add(token)

    def read(self, sequence: Sequence) -> None:
        for token in sequence.tokens[sequence.prompt_len + self.num_read :]:
            if token < 0:
                return
            if self.num_read:  # The first token is never drafted.
                self.rate.note(self.ngrams.draft(1) == [token])
            self.ngrams.add(token)
            self.num_read += 1


class PromptLookup(Drafter):
    def __init__(
        self,
        lookup_of: Callable[[Sequence], Lookup | None],
        prompt_of: Callable[[Sequence], Iterable[int]],
        bounds: Bounds,
        costs: Costs,
        tally: Tally,
    ) -> None:
        self.lookup_of = lookup_of
        self.prompt_of = prompt_of
        self.bounds = bounds
        self.costs = costs
        self.tally = tally
        self.texts: dict[Sequence, _Text] = {}

    def may_propose(self, sequences: list[Sequence], together: bool) -> bool:
        texts = self._read(sequences)
        return self._depth(texts, [text.num_drafts if text else 0 for text in texts], together) > 0

    def propose(self, sequences: list[Sequence], rooms: list[int], together: bool) -> Drafts | None:
        texts = self._read(sequences)
        found = [
            text.ngrams.draft(min(room, text.num_drafts, self.bounds.room(sequence))) if text else []
            for sequence, text, room in zip(sequences, texts, rooms, strict=True)
        ]
        depth = self._depth(texts, list(map(len, found)), together)
        return Drafts([tuple(drafts[:depth]) for drafts in found]) if depth else None

    def record(self, outcomes: list[Outcome]) -> None:
        if asked := [outcome for outcome in outcomes if self.lookup_of(outcome.sequence)]:
            self.tally(counts_of(asked))

    def _depth(self, texts: list[_Text | None], rooms: list[int], together: bool) -> int:
        return self.costs.best_depth([text.rate.value if text else 0.0 for text in texts], rooms, together)

    def _read(self, sequences: list[Sequence]) -> list[_Text | None]:
        self.texts = {sequence: text for sequence, text in self.texts.items() if not sequence.finished}
        for sequence in sequences:
            if sequence not in self.texts and (lookup := self.lookup_of(sequence)):
                self.texts[sequence] = _Text(self.prompt_of(sequence), lookup)
            if text := self.texts.get(sequence):
                text.read(sequence)
        return [self.texts.get(sequence) for sequence in sequences]
