"""Turns tokens into text as they come, without ever showing half a character or the start of a stop string."""

import re
from collections.abc import Sequence
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

BROKEN = "\ufffd"  # what a decoder gives for bytes that are no character, or not yet
MOST_CONTEXT = 8  # tokens of a prompt among which its last character starts

_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        # The tokenizer's own `decode` costs several times as much, and this one runs twice for every token.
        self.decode = getattr(tokenizer, "backend_tokenizer", tokenizer).decode
        self.spellings: dict[int, tuple[str, bytes]] = {}

    def text(self, tokens: list[int]) -> str:
        return self.decode(tokens, skip_special_tokens=True)

    def spell(self, token: int) -> tuple[str, bytes]:
        """Its name in logprobs, and its bytes, which may be part of a character."""
        if token not in self.spellings:
            raw = self._bytes(token)
            try:
                name = raw.decode()
            except UnicodeDecodeError:
                name = "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
            self.spellings[token] = name, raw
        return self.spellings[token]

    def _bytes(self, token: int) -> bytes:
        # Some decoders drop the space that starts a text, so the token is read as the second of two.
        once, twice = (self.decode([token] * count, skip_special_tokens=False) for count in (1, 2))
        if BROKEN in once:
            piece = self.tokenizer.convert_ids_to_tokens(token)
            if match := _BYTE_TOKEN.fullmatch(piece):
                return bytes.fromhex(match[1])
            if all(character in _BYTE_OF for character in piece):
                return bytes(_BYTE_OF[character] for character in piece)
        return twice[len(once) :].encode()


class Detokenizer:
    """A token's text depends on those before it, so each is decoded behind the last ones that gave text."""

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int] = ()) -> None:
        """With a `prompt`, the text continues it, and so may start with a space."""
        self.text = vocabulary.text
        self.context: list[int] = []
        self.context_text = ""
        self.pending: list[int] = []
        for count in range(1, min(len(prompt), MOST_CONTEXT) + 1):
            tail = list(prompt[-count:])
            if BROKEN not in (text := self.text(tail)) and (text or count == len(prompt)):
                self.context = tail
                self.context_text = text
                break

    def add(self, token: int) -> str:
        self.pending.append(token)
        new = self.rest()
        if not new or new.endswith(BROKEN):
            return ""
        self.context = self.pending
        self.context_text = self.text(self.context)
        self.pending = []
        return new

    def rest(self) -> str:
        """The text of the tokens that are held back."""
        whole = self.text(self.context + self.pending)
        if whole.startswith(self.context_text):
            return whole[len(self.context_text) :]
        return self.text(self.pending)  # SentencePiece lets one bad byte spoil the characters before it.


class StopFinder:
    def __init__(self, stops: Sequence[str]) -> None:
        self.stops = stops
        self.held = ""  # It may be the start of a stop string.
        self.has_stopped = False

    def add(self, new: str) -> str:
        """Return the text that can be shown. It ends before the first stop string to be completed."""
        if not self.stops:
            return new
        text = self.held + new
        found = [(start + len(stop), start) for stop in self.stops if (start := text.find(stop)) >= 0]
        if found:
            self.has_stopped = True
            self.held = ""
            return text[: min(found)[1]]
        safe = min(_start_of_partial(text, stop) for stop in self.stops)
        self.held = text[safe:]
        return text[:safe]


def _start_of_partial(text: str, stop: str) -> int:
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
