"""One HTTP request while it is answered. Its choices gather their text whether or not the client is reading."""

import asyncio
import logging
import time
from typing import NamedTuple

from hotlap.errors import describe
from hotlap.hf.requests import Request
from hotlap.llm.stream import Progress
from hotlap.serve.metrics import Metrics
from hotlap.serve.protocol import ApiError, Body, ChatBody
from hotlap.serve.text import Detokenizer, StopFinder, Vocabulary
from hotlap.serve.worker import Worker

log = logging.getLogger("hotlap")


class Logprob(NamedTuple):
    token: int
    logprob: float
    top: dict[int, float]
    offset: int  # where its text starts in the choice's


class Piece(NamedTuple):
    """What a choice has gained since the last one was taken."""

    choice: int
    text: str
    logprobs: list[Logprob] | None
    finish_reason: str | None


class Job:
    def __init__(
        self, body: Body, requests: list[Request], worker: Worker, vocabulary: Vocabulary, metrics: Metrics
    ) -> None:
        self.body = body
        self.worker = worker
        self.vocabulary = vocabulary
        self.metrics = metrics
        self.choices = [Choice(self, index, request) for index, request in enumerate(requests)]
        self.prompt_tokens = sum(request.prompt_len for request in requests[:: body.n])
        self.num_open = len(requests)
        self.changed: dict[Choice, None] = {}
        self.news = asyncio.Event()
        self.error: ApiError | None = None
        self.started_at = time.monotonic()

    @property
    def completion_tokens(self) -> int:
        return sum(choice.num_tokens for choice in self.choices)

    def start(self) -> None:
        self.metrics.prompt_tokens += self.prompt_tokens
        for choice in self.choices:
            self.worker.submit(choice)

    def close(self, error: ApiError | None = None) -> None:
        """Take its open choices out of the engine."""
        self.error = self.error or error
        for choice in self.choices:
            choice.end()
        self.news.set()

    async def next_pieces(self) -> list[Piece]:
        """There are none once all have been taken. Without streaming, each choice has one."""
        while self.num_open and not (self.changed and self.body.stream):
            await self.news.wait()
            self.news.clear()
        if self.error:
            raise self.error
        pieces = [choice.take() for choice in self.changed]
        self.changed.clear()
        return pieces

    def note_change(self, choice: "Choice") -> None:
        self.changed[choice] = None
        if self.body.stream or not self.num_open:
            self.news.set()


class Choice:
    def __init__(self, job: Job, index: int, request: Request) -> None:
        self.job = job
        self.index = index
        self.request = request
        continued = () if isinstance(job.body, ChatBody) else memoryview(request.prompt).cast("i")
        self.detokenizer = Detokenizer(job.vocabulary, continued)
        self.stops = StopFinder(job.body.stop)
        self.num_tokens = 0
        self.num_characters = 0
        self.text = ""  # that has not been taken
        self.logprobs: list[Logprob] = []
        self.finish_reason: str | None = None
        self.has_ended = False

    def receive(self, progress: Progress) -> None:
        if self.has_ended:  # The engine runs on until it learns of a stop string or a client's leaving.
            return
        problem = progress.error
        if problem is None:
            try:
                self._add(progress)
            except Exception as error:  # It must not cost the other requests of this step their tokens.
                problem = f"its tokens could not be decoded ({describe(error)})"
        if problem is not None:
            log.warning("a request failed: %s", problem)
            self.job.close(ApiError(500, f"the request failed: {problem}"))
        elif self.text or self.finish_reason:
            self.job.note_change(self)

    def take(self) -> Piece:
        piece = Piece(
            self.index, self.text, self.logprobs if self.request.params.logprobs else None, self.finish_reason
        )
        self.text = ""
        self.logprobs = []
        return piece

    def end(self) -> None:
        if not self.has_ended:
            self.has_ended = True
            self.job.num_open -= 1
            self.job.worker.cancel(self)

    def _add(self, progress: Progress) -> None:
        metrics = self.job.metrics
        if not self.num_tokens:
            metrics.note_first_token(time.monotonic() - self.job.started_at)
        for position, token in enumerate(progress.tokens):
            self.num_tokens += 1
            metrics.completion_tokens += 1
            if progress.logprobs:
                top = progress.top_logprobs[position] if progress.top_logprobs else {}
                self.logprobs.append(Logprob(token, progress.logprobs[position], top, self.num_characters))
            self._add_text(self.detokenizer.add(token))
            if self.stops.has_stopped:
                break
        if progress.finish_reason and not self.stops.has_stopped:
            self._add_text(self.detokenizer.rest())
            self.text += self.stops.held
        self.finish_reason = "stop" if self.stops.has_stopped else progress.finish_reason
        if self.finish_reason:
            self.end()

    def _add_text(self, text: str) -> None:
        self.num_characters += len(text)
        self.text += self.stops.add(text)
