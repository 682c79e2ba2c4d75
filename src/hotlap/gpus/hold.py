"""A hold: a process of our own that fills a card, so that people who don't use hotlap see it taken."""

import os
import subprocess
import sys
from pathlib import Path

from hotlap.gpus import helper
from hotlap.gpus.folder import PassingFault
from hotlap.gpus.nvml import CONTEXT, Card
from hotlap.gpus.request import VISIBLE
from hotlap.gpus.text import plain

NAME = "hotlap-hold"


class Hold:
    def __init__(self, card: Card, lock: int) -> None:
        """The holder inherits `lock`. Once the caller has closed its copy, the lock ends with the memory."""
        room = card.total - card.used
        amount = max(room // 2, min(room * 9 // 10, room - CONTEXT))
        self.card = card
        self.settled = False  # the memory is allocated
        self.failure: str | None = None
        self._expected = card.used - card.graphics + amount + CONTEXT
        self._said = b""
        arguments = [str(Path(__file__).with_name("holder.py")), str(amount), str(os.getpid())]
        try:
            self._process = helper.start(
                NAME, arguments, {VISIBLE: card.uuid}, stderr=subprocess.STDOUT, pass_fds=[lock]
            )
        except OSError as error:
            raise PassingFault(f"can't start {sys.executable} to hold GPU {card.index}: {error.strerror}") from None
        assert self._process.stdout
        self._output = self._process.stdout
        os.set_blocking(self._output.fileno(), False)

    def has_ended(self) -> bool:
        """Catch up with the holder. Ask before reading the card, so that `settled` is true of that reading."""
        ended = self._process.poll() is not None
        if not self.settled:
            self._said += self._output.read() or b""
            lines = self._said.decode(errors="replace").splitlines()
            self.settled = "held" in lines
            if ended and not self.settled:
                self.failure = plain(lines[-1]) if lines else f"the holder ended with {self._process.returncode}"
        return ended

    def is_intruded(self, card: Card, max_used: int) -> bool:
        """By count and by memory, never by pid: in a container the holder's own is not recognisable."""
        used = card.used - card.graphics
        if self.settled:
            self._expected = min(self._expected, used)
        return card.clients > 1 or used >= self._expected + max_used

    def end(self) -> None:
        self._process.kill()

    def release(self) -> None:
        self.end()
        self._process.__exit__(None, None, None)  # closes the pipes and waits
