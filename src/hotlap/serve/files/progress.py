"""Shows the rows that are done, the speed and the time left, on standard error."""

import sys
import time
from typing import NamedTuple

from hotlap.gpus.progress import say
from hotlap.gpus.text import duration

TERMINAL_SECONDS = 0.5
LOG_SECONDS = 15.0


class Tally(NamedTuple):
    """Of the rows that this run has finished."""

    rows: int = 0
    tokens: int = 0


class Meter:
    """Its clock starts with the first tally, so that waiting, loading and tuning do not count."""

    def __init__(self, total: int, to_do: int) -> None:
        self.total = total
        self.to_do = to_do
        self.tally = Tally()
        self.started: float | None = None
        self.seconds = 0.0
        self.next_line = 0.0
        self.on_terminal = sys.stderr.isatty()

    def update(self, tally: Tally) -> None:
        now = time.monotonic()
        if self.started is None:
            self.started = now
        self.tally = tally
        self.seconds = now - self.started
        if now < self.next_line:
            return
        self.next_line = now + (TERMINAL_SECONDS if self.on_terminal else LOG_SECONDS)
        if self.on_terminal:
            print(f"\r{self}\x1b[K", end="", file=sys.stderr, flush=True)
        else:
            say(str(self))

    def close(self) -> None:
        if self.on_terminal and self.started is not None:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    @property
    def speed(self) -> str:
        return f"{self.tally.tokens / max(self.seconds, 1e-9):,.0f} tokens/s"

    def __str__(self) -> str:
        left = self.to_do - self.tally.rows
        text = f"{self.total - left:,} of {self.total:,} rows"
        if not self.tally.tokens or not self.seconds:
            return text
        return f"{text}, {self.speed}, {duration(left * self.seconds / self.tally.rows)} left"
