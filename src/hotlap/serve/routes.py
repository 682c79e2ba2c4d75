"""The endpoints."""

import asyncio
import contextlib
import json
import logging
import time
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from hotlap.errors import describe
from hotlap.serve.gate import Gate, client_left
from hotlap.serve.job import Job
from hotlap.serve.metrics import CONTENT_TYPE, Metrics
from hotlap.serve.protocol import ApiError, Body, ChatBody, CompletionBody, parse
from hotlap.serve.replies import Json, Reply
from hotlap.serve.text import Vocabulary
from hotlap.serve.translate import Served, translate
from hotlap.serve.worker import Worker

log = logging.getLogger("hotlap")

ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Routes:
    def __init__(self, served: Served, worker: Worker, gate: Gate) -> None:
        self.served = served
        self.worker = worker
        self.gate = gate
        self.vocabulary = Vocabulary(served.tokenizer)
        self.metrics = Metrics()
        self.jobs: set[Job] = set()
        self.created = int(time.time())

    def app(self) -> FastAPI:
        keyed = APIRouter(dependencies=[Depends(self.gate.check_key)])
        keyed.post("/v1/chat/completions")(self.chat)
        keyed.post("/v1/completions")(self.complete)
        keyed.get("/v1/models")(self.list_models)
        keyed.get("/v1/models/{name:path}")(self.show_model)
        keyed.get("/metrics")(self.show_metrics)
        app = FastAPI(openapi_url=None)
        app.include_router(keyed)
        app.get("/health")(self.health)
        for kind in (ApiError, HTTPException, Exception):
            app.add_exception_handler(kind, self.refuse)
        return app

    def fail_all(self) -> None:
        for job in self.jobs:
            job.close(ApiError(503, str(self.worker.failure)))

    async def chat(self, request: Request) -> Response:
        return await self._answer(ChatBody, request)

    async def complete(self, request: Request) -> Response:
        return await self._answer(CompletionBody, request)

    async def list_models(self) -> Response:
        return JSONResponse({"object": "list", "data": [self._model(name) for name in self.served.names]})

    async def show_model(self, name: str) -> Response:
        self.served.check_name(name)
        return JSONResponse(self._model(name))

    async def show_metrics(self) -> Response:
        return Response(self.metrics.render(self.worker, self.gate.num_seated), media_type=CONTENT_TYPE)

    async def health(self) -> Response:
        self._check_engine()
        return JSONResponse({"status": "ok"})

    async def refuse(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            mend = "POST to /v1/chat/completions or /v1/completions, or GET /v1/models"
            error = ApiError(error.status_code, f"{request.method} {request.scope['path']:.100} is not served: {mend}")
        elif not isinstance(error, ApiError):
            error = ApiError(500, f"the server has a bug ({describe(error)}): report it")
        self.metrics.statuses[error.status] += 1
        return JSONResponse(error.to_dict(), error.status, ERROR_HEADERS.get(error.status))

    async def _answer(self, kind: type[Body], request: Request) -> Response:
        body = parse(kind, await self.gate.read_body(request))
        self.served.check_name(body.model)
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(self.gate.seats(body.n * len(body.prompts)))
            # A long prompt takes long to tokenize, and the event loop has streams to feed.
            requests = await asyncio.to_thread(translate, body, self.served, self.worker.stream)
            self._check_engine()
            job = Job(body, requests, self.worker, self.vocabulary, self.metrics)
            self.jobs.add(job)
            cleanup.callback(self.jobs.remove, job)
            cleanup.callback(job.close)
            return Answer(job, cleanup.pop_all())

    def _check_engine(self) -> None:
        if self.worker.failure:
            raise ApiError(503, self.worker.failure)

    def _model(self, name: str) -> Json:
        return {"id": name, "object": "model", "created": self.created, "owned_by": "hotlap"}


class Answer(Response):
    """It watches for the client's leaving, also while there is nothing to send."""

    def __init__(self, job: Job, cleanup: contextlib.ExitStack) -> None:
        super().__init__()
        self.job = job
        self.reply = Reply(job)
        self.cleanup = cleanup

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        job = self.job
        with self.cleanup:
            self.cleanup.callback(asyncio.create_task(self._watch(receive)).cancel)
            if job.body.user is not None:
                log.info("%s is for the user %r", self.reply.id, job.body.user)
            job.start()
            status = 200
            if job.body.stream:
                status = await self._stream(send)
            else:
                await JSONResponse(self.reply.whole(await job.next_pieces()))(scope, receive, send)
            job.metrics.statuses[status] += 1

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.job.close(client_left())

    async def _stream(self, send: Send) -> int:
        """Return the status that it would have had, had that not been sent first."""

        async def write(events: list[Any], end: bytes = b"", is_last: bool = False) -> None:
            data = b"".join([b"data: %s\n\n" % json.dumps(event).encode() for event in events])
            await send({"type": "http.response.body", "body": data + end, "more_body": not is_last})

        await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
        await write(self.reply.first_chunks())
        try:
            while pieces := await self.job.next_pieces():
                await write([self.reply.chunk(piece) for piece in pieces])
        except ApiError as error:
            await write([error.to_dict()], is_last=True)
            return error.status
        await write(self.reply.last_chunks(), b"data: [DONE]\n\n", is_last=True)
        return 200
