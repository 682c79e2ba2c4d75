"""Commands that run in the background, here or on a cluster, and that never outlive an interrupt."""

import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Protocol

import psutil


class Job(Protocol):
    ending: str  # in words, once it has ended

    def poll(self) -> int | None: ...

    def cancel(self) -> None: ...


def ending(code: int) -> str:
    if code == -9:
        return "it was killed by signal 9, as happens when the machine runs out of memory"
    return f"it was killed by signal {-code}" if code < 0 else f"it ended with status {code}"


class LocalJob:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL)
        self.ending = ""

    def poll(self) -> int | None:
        if (code := self._process.poll()) is not None:
            self.ending = ending(code)
        return code

    def cancel(self) -> None:
        if self._process.poll() is not None:
            return
        with suppress(psutil.NoSuchProcess):
            root = psutil.Process(self._process.pid)
            root.suspend()  # so that it starts nothing new
            for process in [*root.children(recursive=True), root]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self._process.wait()


@contextmanager
def interruptible() -> Iterator[None]:
    """Within the block, `kill` and a dropped connection clean up as Ctrl-C does."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    numbers = [number for number in numbers if signal.getsignal(number) is signal.SIG_DFL]  # nohup stays in force
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
