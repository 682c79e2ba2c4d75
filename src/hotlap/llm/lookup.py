"""Prompt lookup: drafts the tokens that followed the text's ending the last time, and checks them in one step."""

from collections import Counter, deque
from dataclasses import dataclass

import torch

from hotlap.llm.decoders import Prompt, StaticDecoder

MOST_DRAFTS = 15  # With the token before them, they fill one tile of the matrix kernels.
USUAL_NGRAM, LONGEST_NGRAM = 4, 16


@dataclass(frozen=True)
class Lookup:
    drafts: int
    ngram: int
    border: int | None  # The slot at which the position encoding changes. No span reaches across it.
    until: int  # No draft goes to this slot or a later one.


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


class LookupDecoder:
    """It looks like any decoder, so the loop still picks every token: a right draft only has its logits ready."""

    def __init__(self, decoder: StaticDecoder, ids: torch.Tensor, lookup: Lookup) -> None:
        self.decoder, self.lookup = decoder, lookup
        self.unread, self.ngrams = ids[0].tolist(), Ngrams(lookup.ngram)
        self.ahead: deque[tuple[int, torch.Tensor]] = deque()  # drafts, each with the logits after it
        self.tally = Counter(steps=0, drafted=0, accepted=0)

    @property
    def length(self) -> int:
        return self.decoder.length - len(self.ahead)

    def start(self, prompt: Prompt) -> torch.Tensor:
        self.ahead.clear()
        logits = self.decoder.start(prompt)
        for token in self.unread:  # A GPU is busy with the prompt meanwhile.
            self.ngrams.add(token)
        self.unread = []
        return logits

    def advance(self, tokens: torch.Tensor) -> torch.Tensor:
        token, lookup = int(tokens), self.lookup
        self.ngrams.add(token)
        if self.ahead and self.ahead[0][0] == token:
            self.tally["accepted"] += 1
            return self.ahead.popleft()[1]
        if self.ahead:
            self.decoder.rewind(self.length)
            self.ahead.clear()

        end = min(lookup.until, lookup.border) if lookup.border and lookup.border > self.length else lookup.until
        drafts = self.ngrams.draft(min(lookup.drafts, end - self.length - 1))
        self.tally.update(steps=1, drafted=len(drafts))
        if not drafts:
            return self.decoder.advance(tokens)
        span = torch.tensor([[token, *drafts]], device=tokens.device)
        first, *rest = self.decoder.extend(span, 1 + lookup.drafts).split(1)
        self.ahead.extend(zip(drafts, rest, strict=True))
        return first

    def release(self, everything: bool) -> None:
        self.decoder.release(everything)
