"""Reads a JSON array item by item, so that its size does not matter."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from hotlap.bench.limits import MOST_FILE_BYTES
from hotlap.errors import HotlapError

CHUNK = 2**16  # characters
_LONGEST_TOKEN = 16  # An error this close to a chunk's end may come from the cut, as in "-Infin".
_SPACE = re.compile(r"[ \t\r\n]*")
_DECODER = json.JSONDecoder()


class NoArray(Exception):
    """The text does not start with "[", or goes on after the array."""


class BrokenArray(HotlapError):
    pass


def array_items(file: TextIO) -> Iterator[Any]:
    text = _Window(file)
    if not text.take("["):
        raise NoArray
    has_ended = text.take("]")
    while not has_ended:
        item, has_ended = text.take_item()
        yield item
    while text.take("\x1a"):
        pass
    if text.peek():
        raise NoArray


class _Window:
    """The part of a file that has been read and not yet parsed."""

    def __init__(self, file: TextIO) -> None:
        file.seek(0)
        self.file = file
        self.text = ""
        self.at = 0
        self.lines_before = 0

    def peek(self) -> str:
        """The next character that is not a space, if there is one."""
        while (start := self._skip_space(self.at)) == len(self.text):
            self.at = start
            if not self._read_more():
                return ""
        self.at = start
        return self.text[start]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self.at += found
        return found

    def take_item(self) -> tuple[Any, bool]:
        """And whether it is the last. Only the character after it shows that a number is whole."""
        self.peek()
        while True:
            try:
                item, end = _DECODER.raw_decode(self.text, self.at)
                end = self._skip_space(end)
                if not self.text.startswith((",", "]"), end):
                    raise json.JSONDecodeError("Expecting ',' delimiter", self.text, end)
            except json.JSONDecodeError as error:
                line = self.lines_before + error.lineno
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self.text) - _LONGEST_TOKEN
                if not (may_be_cut and len(self.text) - self.at < MOST_FILE_BYTES and self._read_more()):
                    raise BrokenArray(f"line {line} is not valid JSON ({error.msg}): correct it") from None
            except (ValueError, RecursionError):
                cause = "its JSON is nested too deeply, or has a number that is too long"
                raise BrokenArray(f"{cause}: correct it") from None
            else:
                self.at = end + 1
                return item, self.text[end] == "]"

    def _skip_space(self, start: int) -> int:
        return _SPACE.match(self.text, start).end()  # type: ignore[union-attr]

    def _read_more(self) -> bool:
        """A long item doubles the window, so that it is parsed only a few times."""
        more = self.file.read(max(CHUNK, len(self.text) - self.at))
        self.lines_before += self.text.count("\n", 0, self.at)
        self.text = self.text[self.at :] + more
        self.at = 0
        return bool(more)
