"""Whether a measurement had its card to itself."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from hotlap.errors import HotlapError
from hotlap.gpus import cuda, processes
from hotlap.gpus.nvml import Card, Driver
from hotlap.gpus.request import Request

_PERIOD = 0.25  # seconds; starting and ending CUDA takes a process longer than that


@dataclass
class Watch:
    shared: bool | None = False  # None: it can't be told, as where the driver lists no processes

    def observe(self, card: Card) -> None:
        own = sum(map(processes.is_own, card.processes))
        if not own and cuda.is_initialised():
            own = 1  # in a container this process is listed under a pid that means nothing here
        if card.clients > own:
            self.shared = True
        elif not self.shared and not card.clients and not card.idle(Request().max_used):
            self.shared = None


@contextmanager
def watch_card(uuid: str) -> Iterator[Watch]:
    """After the block, `.shared` says whether another process used the card during it.

    Call it in the process that uses the card. `uuid` may lack its "GPU-", as torch's does.
    """
    with ExitStack() as stack:
        try:
            driver = stack.enter_context(Driver())
            found = [card for card in driver.cards() if card.uuid == f"GPU-{uuid.removeprefix('GPU-')}"]
        except HotlapError:
            found = []
        if not found:  # no driver, or a MIG instance
            yield Watch(shared=None)
            return
        watch, done = Watch(), threading.Event()
        watch.observe(found[0])

        def sample() -> None:
            while not done.wait(_PERIOD):
                watch.observe(driver.card(found[0].index))

        thread = threading.Thread(target=sample, name="hotlap-watch", daemon=True)
        thread.start()
        try:
            yield watch
        finally:
            done.set()
            thread.join()
            watch.observe(driver.card(found[0].index))
