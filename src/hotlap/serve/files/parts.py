"""Files of answers that wait for their turn in the output. Each is in the rows' order, and may still be growing."""

import contextlib
import heapq
import json
from collections import deque
from collections.abc import Iterable
from pathlib import Path

from hotlap.serve.files.rows import Answer, Fields

READ_BYTES = 2**16


class Parts:
    """Merges them. A row may be in several, or in none."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.parts = [_Part(path) for path in paths]
        self.heads: list[tuple[int, int, Fields]] = []  # a heap of each part's next row: its number, the part, itself
        self.at_end = list(range(len(self.parts)))
        self.look_again()

    def look_again(self) -> None:
        """For what has been written since."""
        ended = self.at_end
        self.at_end = []
        for index in ended:
            self._advance(index)

    def take(self, number: int) -> Fields | None:
        """Earlier rows are passed over."""
        found = None
        while self.heads and self.heads[0][0] <= number:
            head, index, fields = heapq.heappop(self.heads)
            self._advance(index)
            if head == number:
                found = fields
        return found

    def _advance(self, index: int) -> None:
        if answer := self.parts[index].next():
            heapq.heappush(self.heads, (answer.number, index, answer.fields))
        else:
            self.at_end.append(index)


class _Part:
    """It is opened for each read, because only then does NFS show what another node has added."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.offset = 0
        self.answers: deque[Answer] = deque()

    def next(self) -> Answer | None:
        if not self.answers:
            self._read()
        return self.answers.popleft() if self.answers else None

    def _read(self) -> None:
        """Up to a line that is not whole yet. A file system may also show zeros for what has not arrived."""
        with contextlib.suppress(FileNotFoundError, ValueError), self.path.open("rb") as file:
            file.seek(self.offset)
            for line in file.readlines(READ_BYTES):
                if not line.endswith(b"\n"):
                    break
                self.answers.append(Answer(*json.loads(line)))
                self.offset += len(line)
