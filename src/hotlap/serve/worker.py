"""The engine's thread. It never waits for a client: it only posts each step's tokens to the event loop."""

import asyncio
import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Protocol

from hotlap.errors import describe
from hotlap.hf.requests import Request
from hotlap.llm.stream import Progress, Stream, open_stream
from hotlap.serve.translate import Served

log = logging.getLogger("hotlap")

# Sending a chunk takes the interpreter's lock from the engine. With many streams, a chunk holds several steps' tokens.
MOST_CHUNKS_PER_SECOND = 5000


class Listener(Protocol):
    request: Request
    has_ended: bool  # It is set before `cancel` is called.

    def receive(self, progress: Progress) -> None:
        """It is called in the event loop."""


class Worker:
    def __init__(self, served: Served, on_failure: Callable[[], None]) -> None:
        self.served = served
        self.on_failure = on_failure
        self.loop: asyncio.AbstractEventLoop
        self.stream: Stream
        self.failure: str | None = None  # why the engine has stopped for good
        self.pages_in_use = 0
        self.num_open = 0
        self.is_stopping = False
        self.wake = threading.Event()
        self.arrivals: queue.SimpleQueue[Listener] = queue.SimpleQueue()
        self.departures: queue.SimpleQueue[Listener] = queue.SimpleQueue()
        # The rest belongs to the thread.
        self.listeners: dict[int, Listener] = {}
        self.ids: dict[Listener, int] = {}
        self.unposted: list[tuple[Listener, Progress]] = []
        self.posted_at = 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.loop = asyncio.get_running_loop()
        opened: Future[None] = Future()
        thread = threading.Thread(target=self._run, args=[opened], name="hotlap-engine")
        thread.start()
        try:
            opened.result()
            yield
        finally:
            self.is_stopping = True
            self.wake.set()
            thread.join()

    def submit(self, listener: Listener) -> None:
        self.arrivals.put(listener)
        self.wake.set()

    def cancel(self, listener: Listener) -> None:
        self.departures.put(listener)
        self.wake.set()

    def _run(self, opened: Future[None]) -> None:
        try:
            with open_stream(self.served.model, self.served.tokenizer, {}) as stream:
                self.stream = stream
                opened.set_result(None)
                while not self.is_stopping:
                    self._turn()
        except Exception as error:
            if not opened.done():
                opened.set_exception(error)
                return
            log.debug("the engine failed", exc_info=error)
            self.failure = f"the engine has failed ({describe(error)}): start the server again"
            self.loop.call_soon_threadsafe(self.on_failure)

    def _turn(self) -> None:
        if not self.stream.num_open:
            self._post()
            self.wake.wait()
            self.wake.clear()
        while not self.arrivals.empty():
            listener = self.arrivals.get()
            if not listener.has_ended:
                self.ids[listener] = self.stream.submit(listener.request)
                self.listeners[self.ids[listener]] = listener
        self._cancel_departed()
        self._report(self.stream.step(self._report))

    def _report(self, progress: list[Progress]) -> None:
        for one in progress:
            if listener := self.listeners.get(one.id):
                self.unposted.append((listener, one))
                if one.has_ended:
                    del self.listeners[self.ids.pop(listener)]
        self._cancel_departed()
        if self.is_stopping:
            for index in self.listeners:
                self.stream.cancel(index)
        if time.monotonic() - self.posted_at >= len(self.listeners) / MOST_CHUNKS_PER_SECOND:
            self._post()

    def _cancel_departed(self) -> None:
        while not self.departures.empty():
            if (index := self.ids.pop(self.departures.get(), None)) is not None:
                del self.listeners[index]
                self.stream.cancel(index)
        self.pages_in_use = self.stream.pages_in_use
        self.num_open = len(self.listeners)

    def _post(self) -> None:
        if self.unposted:
            self.loop.call_soon_threadsafe(_deliver, self.unposted)
            self.unposted = []
            self.posted_at = time.monotonic()


def _deliver(posted: list[tuple[Listener, Progress]]) -> None:
    for listener, progress in posted:
        listener.receive(progress)
