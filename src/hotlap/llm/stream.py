"""A long-lived way into the engine, where requests come and go. The commands `generate` and `serve` sit on it."""

import contextlib
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from hotlap.engine.request_sampler import Drawn
from hotlap.engine.sequence import Sequence
from hotlap.errors import HotlapError, Unsupported, describe
from hotlap.hf.compat import without_peft
from hotlap.hf.requests import Request, RequestReader
from hotlap.llm.batching import Batcher, RefusedImages, check_requests, finish_reason, run_stock, sequence_of
from hotlap.llm.plan import Plan
from hotlap.llm.routing import TunedGenerate
from hotlap.tuning.attach import overrides_of

OUT_OF_MEMORY = "out of memory in a step that this request was part of: send it again, or free memory on the device"


class Progress(NamedTuple):
    """What one request has gained since its last `Progress`. The last one has a `finish_reason` or an `error`."""

    id: int
    tokens: list[int]  # an EOS included
    logprobs: list[float]  # one for each token, if the request asked for them
    top_logprobs: list[dict[int, float]]  # likewise
    finish_reason: str | None = None  # "stop" or "length"
    error: str | None = None

    @property
    def has_ended(self) -> bool:
        return self.finish_reason is not None or self.error is not None


@contextlib.contextmanager
def open_stream(
    model: Any, tokenizer: Any, options: dict[str, Any], *, finished_only: bool = False
) -> Iterator["Stream"]:
    """`options` are those of `hotlap.generate`. With `finished_only`, a request has one `Progress`, with all tokens.

    The stream has the model to itself, which must not change meanwhile. Each request is one call in the report.
    """
    inner = without_peft(model)
    tuned = next((override for override in overrides_of(inner) if isinstance(override, TunedGenerate)), None)
    if tuned is None:
        raise HotlapError(f"this {type(model).__name__} is not a tuned language model: call hotlap.tune on it first")
    reader = RequestReader(tuned.owner, tuned.defaults, tokenizer, options)
    with contextlib.ExitStack() as turn:
        plan: Plan | str
        try:
            plan = tuned.take_turn(turn)
        except Unsupported as reason:
            plan = str(reason)
        else:
            turn.enter_context(tuned.using(plan))
        yield Stream(model, tuned, plan, reader, finished_only)


def prepare_adapters(model: Any, names: list[str]) -> None:
    """Refuse an adapter that no request could choose. Build and capture now what mixing them needs."""
    with open_stream(model, None, {}) as stream:
        for name in names:
            stream.read({"input_ids": [0], "max_new_tokens": 1, "adapter": name})
        if isinstance(stream.plan, Plan):
            with contextlib.suppress(Unsupported):  # Each request is then counted as a fallback, with this reason.
                stream.plan.mixing_adapters()


class Stream:
    """It belongs to the thread that opened it. Only `read` may be called from another."""

    def __init__(
        self, model: Any, tuned: TunedGenerate, plan: Plan | str, reader: RequestReader, finished_only: bool
    ) -> None:
        """`plan` is the reason if there is no fast path."""
        self.model = model
        self.findings = tuned.findings
        self.plan = plan
        self.reader = reader
        self.finished_only = finished_only
        self.batcher = None if isinstance(plan, str) else Batcher(tuned, plan.checks, isolates_failures=True)
        self.ids = itertools.count()
        self.batched: dict[int, tuple[Sequence, Request]] = {}
        self.for_stock: OrderedDict[int, Request] = OrderedDict()
        self.finished: list[Sequence] = []  # and not yet reported
        self._measure_room()

    @property
    def num_open(self) -> int:
        """The requests that are neither cancelled nor reported as ended."""
        return len(self.batched) + len(self.for_stock)

    @property
    def pages_in_use(self) -> int:
        return self.batcher.scheduler.blocks.pages_in_use if self.batcher else 0

    def read(self, request: object) -> Request:
        """It takes a request of `hotlap.generate`, and raises `HotlapError` for one that can never be served."""
        read = self.reader.read(request)
        if self.batcher:
            self.batcher.scheduler.check_fits(sequence_of(0, read), "This request")
        return read

    def submit(self, request: Request) -> int:
        """Return its id. They count from 0."""
        index = next(self.ids)
        try:
            batcher = self._checked_batcher(request)
        except Unsupported as reason:
            self.findings.count_fallback(str(reason))
            self.for_stock[index] = request
        else:
            self.findings.count_tuned()
            self.batched[index] = batcher.add(index, request), request
        return index

    def cancel(self, index: int) -> None:
        """Free its pages. Nothing more is reported of it. One that has ended already is passed over."""
        self.for_stock.pop(index, None)
        if self.batcher and index in self.batched:
            sequence, _ = self.batched.pop(index)
            self.batcher.scheduler.cancel(sequence)
            self.batcher.sampler.pop(sequence)

    def step(self, report: Callable[[list[Progress]], None] | None = None) -> list[Progress]:
        """One step of the engine, and then the whole of one request that needs the stock code, if there is any.

        Since that takes long, `report` is given the progress meanwhile, which is then not returned. It may `cancel`.
        """
        progress = self._step_engine(self.batcher) if self.batcher and self.batched else []
        if self.for_stock and report:
            report(progress)
            progress = []
        if self.for_stock:
            progress += self._run_stock(*next(iter(self.for_stock.items())), report)
        return progress

    def _checked_batcher(self, request: Request) -> Batcher:
        if isinstance(self.plan, str):
            raise Unsupported(self.plan)
        assert self.batcher is not None
        cache = self.plan.parts.executor.cache
        epoch = cache.epoch
        try:
            mixes = bool(self.batcher.checks.adapters)
            self.batcher.go_on_with(check_requests(self.model, self.plan, [request], mixes))
        except RefusedImages as error:  # The stock code will report it as this request's error.
            raise Unsupported(error.problem) from None
        finally:
            if cache.epoch != epoch:  # A late check ran its own steps over the running requests' pages.
                self.finished += self.batcher.engine.forget_cache()
        return self.batcher

    def _step_engine(self, batcher: Batcher) -> list[Progress]:
        scheduler, sampler = batcher.scheduler, batcher.sampler
        try:
            self.finished += batcher.engine.step()
        except torch.OutOfMemoryError:
            if not scheduler.running:
                raise
            for sequence in scheduler.running.copy():
                scheduler.fail(sequence, HotlapError(OUT_OF_MEMORY))
            self.finished += batcher.engine.forget_cache()
        except RefusedImages as refusal:  # The others have lost this step.
            scheduler.fail(self.batched[refusal.index][0], HotlapError(refusal.problem))
            self.finished += batcher.engine.forget_cache()

        progress = []
        endings: list[tuple[Sequence, HotlapError | None]] = [(sequence, None) for sequence in self.finished]
        for sequence, error in [*endings, *scheduler.failures]:
            if entry := self.batched.pop(sequence.index, None):
                reason = None if error else finish_reason(entry[1], sequence.tokens[-1])
                problem = describe(error) if error else None
                progress.append(Progress(sequence.index, *sampler.pop(sequence), reason, problem))
        self.finished.clear()
        scheduler.failures.clear()
        if not self.finished_only:
            progress += [Progress(sequence.index, *drawn) for sequence, drawn in sampler.take_drawn()]
        if not self.batched:
            self._measure_room()
        return progress

    def _run_stock(
        self, index: int, request: Request, report: Callable[[list[Progress]], None] | None
    ) -> list[Progress]:
        # The stock code hands over the logits only at the end.
        reports_tokens = report is not None and not (self.finished_only or request.params.logprobs)

        def stops_after(token: int) -> bool:
            if report:
                report([Progress(index, [token], [], [])] if reports_tokens else [])
            return index not in self.for_stock

        try:
            drawn = run_stock(self.model, request, stops_after)
        except Exception as error:  # A model's own code may raise anything.
            last = Progress(index, [], [], [], error=describe(error))
        else:
            unreported = Drawn([], [], []) if reports_tokens else drawn
            last = Progress(index, *unreported, finish_reason(request, drawn.tokens[-1]))
        return [last] if self.for_stock.pop(index, None) else []

    def _measure_room(self) -> None:
        """Others' use of the memory changes over a stream's life. Measuring here also keeps `read` off the device."""
        if self.batcher:
            blocks = self.batcher.scheduler.blocks
            blocks.most_bytes = blocks.cache.most_bytes()
