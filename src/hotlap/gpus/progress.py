"""What a waiter shows on standard error: a block redrawn in a terminal, one line per change in a log."""

import errno
import os
import select
import sys
import time
from typing import TYPE_CHECKING, Self

from hotlap.gpus.blockers import Blocker
from hotlap.gpus.text import named

if TYPE_CHECKING:
    from rich.live import Live

_REDRAW = 5.0  # seconds between redraws that would change only ages and memory


def say(message: str) -> None:
    try:
        print(f"hotlap: {message}", file=sys.stderr, flush=True)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # A log on a full disk must not end the wait.
            raise


def obstacles(in_the_way: dict[int, list[Blocker]]) -> list[str]:
    """One phrase per blocker; the cards of one job share theirs."""
    cards: dict[str, list[int]] = {}
    shown: dict[str, Blocker] = {}
    for index, blockers in in_the_way.items():
        for blocker in blockers:
            cards.setdefault(blocker.who, []).append(index)
            shown.setdefault(blocker.who, blocker)
    return [f"{named(indices)} {shown[who]}" for who, indices in cards.items()]


class Progress:
    def __init__(self, redraw: bool) -> None:
        self._live: Live | None = None
        self._state: object = None
        self._drawn = 0.0
        self._redraws = redraw and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def note(self, message: str) -> None:
        if self._live:
            self._live.console.out(f"hotlap: {message}", highlight=False)
        else:
            say(message if self._redraws else f"{time.strftime('%F %T')} {message}")

    def show(self, summary: str, in_the_way: dict[int, list[Blocker]]) -> None:
        _check_connection()
        state = summary, {index: [blocker.who for blocker in blockers] for index, blockers in in_the_way.items()}
        if self._redraws and (state != self._state or time.monotonic() - self._drawn > _REDRAW):
            self._draw("\n  ".join([f"hotlap: {summary}", *obstacles(in_the_way)]))
        elif state != self._state:
            self.note("; ".join([summary, *obstacles(in_the_way)]))
        self._state = state

    def _draw(self, text: str) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        if self._live is None:
            self._live = Live(
                console=Console(stderr=True),
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start()
            self._live.console.show_cursor()  # Live hides it, and a killed waiter could not bring it back
        self._live.update(Text(text), refresh=True)
        self._drawn = time.monotonic()


def _check_connection() -> None:
    """`ssh host hotlap grab` gets no SIGHUP when the link drops: only its output closes."""
    output = select.poll()
    output.register(2, 0)
    if any(event & (select.POLLERR | select.POLLHUP) for _, event in output.poll(0)):
        raise BrokenPipeError(errno.EPIPE, "standard error was closed while waiting for GPUs")
