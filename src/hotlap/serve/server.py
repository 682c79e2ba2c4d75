"""Runs the event loop and the engine's thread, and ends them in order."""

import asyncio
import logging
import socket
from collections.abc import Callable

import uvicorn

from hotlap.errors import HotlapError
from hotlap.hf.adapters import NO_ADAPTER
from hotlap.llm.stream import prepare_adapters
from hotlap.serve.gate import Gate
from hotlap.serve.routes import Routes
from hotlap.serve.translate import Served
from hotlap.serve.worker import Worker

GRACE_SECONDS = 600  # A client that has stopped reading must not keep the GPU for ever.
# The client has to be the first to drop an idle connection, or a request may be lost on it. OpenAI's waits 5 seconds.
KEEP_ALIVE_SECONDS = 75


class Server:
    """Tune the model first: CUDA graphs are not captured beside the server's threads."""

    def __init__(self, served: Served, gate: Gate) -> None:
        if served.adapters:
            prepare_adapters(served.model, [NO_ADAPTER, *served.adapters])
        self.worker = Worker(served, self._fail)
        self.routes = Routes(served, self.worker, gate)
        config = uvicorn.Config(
            self.routes.app(),
            lifespan="off",
            ws="none",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
        self.http = uvicorn.Server(config)
        logging.getLogger("uvicorn.error").addFilter(_is_no_cancellation)

    def run(self, listener: socket.socket, on_ready: Callable[[], None]) -> None:
        """Until `stop`, or in the main thread until SIGTERM or SIGINT. Running requests then finish."""
        asyncio.run(self._serve(listener, on_ready))
        if self.worker.failure:
            raise HotlapError(self.worker.failure)

    def stop(self) -> None:
        self.http.should_exit = True

    async def _serve(self, listener: socket.socket, on_ready: Callable[[], None]) -> None:
        with self.worker.running():
            on_ready()
            await self.http.serve([listener])

    def _fail(self) -> None:
        self.routes.fail_all()
        self.stop()


def _is_no_cancellation(record: logging.LogRecord) -> bool:
    """uvicorn logs a traceback for each request that a forced exit cuts short."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))
