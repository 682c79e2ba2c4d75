"""The one generation loop. Tokens stay on the device, and the host reads them a step behind."""

import contextlib
from collections import deque
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

import torch

from hotlap.engine.batch import MAX_ROWS, Download, to_device
from hotlap.engine.executor import Executor
from hotlap.engine.lockstep import Lockstep
from hotlap.engine.mode import without_autocast
from hotlap.engine.runner import Runners
from hotlap.engine.sampler import Draw, Sampler
from hotlap.engine.scheduler import Policy, Scheduler
from hotlap.engine.sequence import Sequence, Span
from hotlap.engine.speculation import MOST_ROWS, MOST_TOKENS, Drafter, Outcome
from hotlap.engine.staggered import Staggered
from hotlap.errors import HotlapError

RUNS_AHEAD_ON = ("cuda",)


class NoDistribution(HotlapError, RuntimeError):
    """Also a `RuntimeError`, which is what `torch.multinomial` raises."""


class _InFlight(NamedTuple):
    """A draw on its way to the host."""

    sequences: list[Sequence]
    lengths: list[int]
    download: Download


class Engine:
    """It serves one call, or one stream. Sequences may be added between any two steps."""

    def __init__(
        self, executor: Executor, runners: Runners, sampler: Sampler, policy: Policy, drafter: Drafter | None = None
    ) -> None:
        self.executor = executor
        self.runners = runners
        self.sampler = sampler.for_drafts() if drafter and isinstance(sampler, Lockstep) else sampler
        self.in_lockstep = isinstance(self.sampler, Lockstep)
        self.drafter = drafter
        self.scheduler = Scheduler(executor.cache, policy, runners.prefill is not runners.decode)
        self.may_run_ahead = executor.cache.spec.device.type in RUNS_AHEAD_ON
        self.in_flight: deque[_InFlight] = deque()
        with without_autocast(executor.cache.spec.device):
            for runner in set(runners):
                runner.begin_call()

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, sequence: Sequence) -> None:
        self.scheduler.add(sequence)

    def run(self) -> None:
        with self.drafter.running() if self.drafter else contextlib.nullcontext():
            while self.has_work:
                self.step()

    def step(self) -> list[Sequence]:
        """Return the sequences that the host has now seen finish."""
        self.executor.num_steps += 1
        spans = self.scheduler.schedule()
        if self.drafter:
            spans, on_host = self._with_drafts(self.drafter, spans)
            if any(span.drafts for span in spans):
                return self._check_drafts(self.drafter, spans, on_host)
            if decoding := [Outcome(span.sequence, 0, 0) for span in spans if _decodes(span)]:
                self.drafter.record(decoding)
        spans, logits = self._compute(spans)
        if logits is None:
            return self._receive()
        return self._advance([span.sequence for span in spans if span.num_logits], logits, self.may_run_ahead)

    def forget_cache(self) -> list[Sequence]:
        """For when other work has used the executor. Return the sequences that the draws in flight finish."""
        finished = self._receive()
        self.scheduler.forget_cache()
        return finished

    def _compute(self, spans: list[Span]) -> tuple[list[Span], torch.Tensor | None]:
        """Return the spans in the order of their logits."""
        prefill, decode = self.runners
        if prefill is decode:
            return spans, self.executor.run(decode, spans) if spans else None
        prompts = [span for span in spans if span.start < span.sequence.prompt_len]
        generated = [span for span in spans if span.start >= span.sequence.prompt_len]
        first = self.executor.run(decode, generated) if generated else None
        if first is not None and prompts:
            first = first.clone()
        second = self.executor.run(prefill, prompts) if prompts else None
        if first is None or second is None:
            return generated + prompts, second if first is None else first
        return generated + prompts, torch.cat([first, second])

    def _advance(self, sequences: list[Sequence], logits: torch.Tensor, may_run_ahead: bool) -> list[Sequence]:
        draw = self.sampler.sample(sequences, logits)
        if draw is None:
            return self._receive()
        self._send(draw)
        run_ahead = draw.run_ahead and may_run_ahead and len(draw.sequences) <= MAX_ROWS
        if run_ahead and self.drafter:
            run_ahead = not self._may_draft(self.drafter)
        if run_ahead:
            self.executor.inputs.note_draw(draw.tokens)
        return self._receive(leave=int(run_ahead))

    def _may_draft(self, drafter: Drafter) -> bool:
        running = self.scheduler.running
        return 0 < len(running) <= MOST_ROWS and drafter.may_propose(running, self.in_lockstep)

    def _with_drafts(self, drafter: Drafter, spans: list[Span]) -> tuple[list[Span], torch.Tensor | None]:
        """Only a step in which all decode gets any. Those that are on the device reach the host before its tokens."""
        sequences = self.scheduler.running
        if self.in_flight or not 0 < len(spans) == len(sequences) <= MOST_ROWS or not all(map(_decodes, spans)):
            return spans, None
        rooms = [min(span.sequence.max_len - 1 - span.end, MOST_TOKENS // len(spans) - 1) for span in spans]
        if isinstance(self.sampler, Staggered):
            rooms = [min(room, self.sampler.room(span.sequence)) for room, span in zip(rooms, spans, strict=True)]
        drafts = drafter.propose([span.sequence for span in spans], rooms, self.in_lockstep)
        if drafts is None:
            return spans, None
        spans = list(map(self.scheduler.with_drafts, spans, drafts.tokens))
        if drafts.on_device is None:
            return spans, None
        self.executor.inputs.note_draw(drafts.on_device)
        return spans, drafts.on_device.to("cpu", non_blocking=drafts.on_device.is_cuda)

    def _check_drafts(self, drafter: Drafter, spans: list[Span], on_host: torch.Tensor | None) -> list[Sequence]:
        """Each sequence gets a token, and one more after each that equals its draft."""
        logits = self.executor.run(self.runners.decode, spans)
        assert logits is not None
        # The host waits once for a sampler that can choose all tokens at once, and otherwise for each.
        chosen = self.sampler.sample_drafted(spans, logits).tolist() if isinstance(self.sampler, Staggered) else None
        starts = accumulate((span.num_logits for span in spans), initial=0)
        going = list(zip(spans, starts, strict=False))
        accepted = {span.sequence: 0 for span in spans}
        finished = []
        depth = 0
        while going:
            sequences = [span.sequence for span, _ in going]
            rows = [start + depth for _, start in going]
            if chosen is None:
                finished += self._advance(sequences, _rows_of(logits, rows), may_run_ahead=False)
            else:
                finished += self._append(sequences, [chosen[row] for row in rows])
            going = [(span, start) for span, start in going if _is_right(span, depth, on_host)]
            if self.in_lockstep and len(going) < len(self.scheduler.running):
                break
            for span, _ in going:
                span.sequence.num_computed += 1
                accepted[span.sequence] += 1
            depth += 1
        drafter.record([Outcome(span.sequence, len(span.drafts), accepted[span.sequence]) for span in spans])
        return finished

    def _append(self, sequences: list[Sequence], tokens: list[int]) -> list[Sequence]:
        """For tokens that are on the host already."""
        for sequence, token in zip(sequences, tokens, strict=True):
            sequence.tokens.append(token)
        return self._accept(sequences, [len(sequence.tokens) for sequence in sequences], tokens, [])

    def _send(self, draw: Draw) -> None:
        for row, sequence in enumerate(draw.sequences):
            if not sequence.finished:
                sequence.tokens.append(~row)
        lengths = [len(sequence.tokens) for sequence in draw.sequences]
        self.in_flight.append(_InFlight(draw.sequences, lengths, Download([draw.tokens, *draw.extras])))

    def _receive(self, leave: int = 0) -> list[Sequence]:
        """Wait for all draws but the last `leave`."""
        finished = []
        while len(self.in_flight) > leave:
            sequences, lengths, download = self.in_flight.popleft()
            if all(sequence.finished for sequence in sequences):
                continue
            tokens, *extras = download.result()
            finished += self._accept(sequences, lengths, tokens, extras)
        return finished

    def _accept(
        self, sequences: list[Sequence], lengths: list[int], tokens: list[int], extras: Iterable[list]
    ) -> list[Sequence]:
        """Each token is the last of its sequence at that length."""
        self._check_drawn(sequences, tokens)
        ended = self.sampler.accept(sequences, tokens, *extras)
        finished = []
        for sequence, length, token, has_ended in zip(sequences, lengths, tokens, ended, strict=True):
            if not sequence.finished:
                sequence.tokens[length - 1] = token
                if has_ended or length == sequence.max_len:
                    del sequence.tokens[length:]  # The step that ran ahead was one too many.
                    sequence.finished = True
                    finished.append(sequence)
        if finished:
            self.scheduler.finish(finished)
        return finished

    def _check_drawn(self, sequences: list[Sequence], tokens: list[int]) -> None:
        if min(tokens) < 0:
            for sequence, token in zip(sequences, tokens, strict=True):
                if token < 0 and not sequence.finished:
                    error = NoDistribution(
                        f"the probability tensor of row {sequence.index} contains inf or nan, or rules out every "
                        "token: check the weights, the dtype and the logits processors"
                    )
                    self.scheduler.fail(sequence, error)


def _decodes(span: Span) -> bool:
    return span.num_logits == span.end - span.start == 1 and span.start >= span.sequence.prompt_len


def _is_right(span: Span, depth: int, on_host: torch.Tensor | None) -> bool:
    """Whether the sequence goes on, and its latest token is the span's draft at this depth."""
    if span.sequence.finished or depth == len(span.drafts):
        return False
    draft = span.drafts[depth]
    return span.sequence.tokens[-1] == (draft if on_host is None else int(on_host[~draft]))


def _rows_of(logits: torch.Tensor, rows: list[int]) -> torch.Tensor:
    if len(rows) == 1:
        return logits[rows[0] : rows[0] + 1]
    return logits.index_select(0, to_device(rows, torch.long, logits.device))
