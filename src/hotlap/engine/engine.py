"""The one generation loop. Tokens stay on the device, and the host reads them a step behind."""

from collections import deque
from typing import NamedTuple

import torch

from hotlap.engine.batch import MAX_ROWS
from hotlap.engine.executor import Executor
from hotlap.engine.mode import without_autocast
from hotlap.engine.runner import Runners
from hotlap.engine.sampler import Draw, Sampler
from hotlap.engine.scheduler import Policy, Scheduler
from hotlap.engine.sequence import Sequence, Span
from hotlap.engine.speculation import Drafter
from hotlap.errors import HotlapError

RUNS_AHEAD_ON = ("cuda",)


class NoDistribution(HotlapError, RuntimeError):
    """Also a `RuntimeError`, which is what `torch.multinomial` raises."""


class _InFlight(NamedTuple):
    """A draw on its way to the host."""

    sequences: list[Sequence]
    lengths: list[int]
    tensors: list[torch.Tensor]
    arrived: torch.cuda.Event | None


class Engine:
    """It serves one call, or one stream. Sequences may be added between any two steps."""

    def __init__(
        self, executor: Executor, runners: Runners, sampler: Sampler, policy: Policy, drafter: Drafter | None = None
    ) -> None:
        self.executor = executor
        self.runners = runners
        self.sampler = sampler
        self.drafter = drafter
        self.scheduler = Scheduler(executor.cache, policy, runners.prefill is not runners.decode, drafter)
        self.may_run_ahead = executor.cache.spec.device.type in RUNS_AHEAD_ON and drafter is None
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
        while self.has_work:
            self.step()

    def step(self) -> list[Sequence]:
        """Return the sequences that the host has now seen finish."""
        self.executor.num_steps += 1
        spans, logits = self._compute(self.scheduler.schedule())
        if logits is None:
            return self._receive()
        if spans[0].drafts:
            return self._check_drafts(spans[0], logits)
        return self._advance([span.sequence for span in spans if span.num_logits], logits)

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
        second = self.executor.run(prefill, prompts) if prompts else None
        if first is None or second is None:
            return generated + prompts, second if first is None else first
        return generated + prompts, torch.cat([first, second])

    def _advance(self, sequences: list[Sequence], logits: torch.Tensor) -> list[Sequence]:
        draw = self.sampler.sample(sequences, logits)
        if draw is None:
            return self._receive()
        run_ahead = draw.run_ahead and self.may_run_ahead and len(draw.tokens) <= MAX_ROWS
        self._send(draw)
        if run_ahead:
            self.executor.inputs.note_draw(draw.tokens)
        return self._receive(leave=int(run_ahead))

    def _check_drafts(self, span: Span, logits: torch.Tensor) -> list[Sequence]:
        assert self.drafter is not None
        sequence = span.sequence
        finished = self._advance([sequence], logits[:1])
        for index, draft in enumerate(span.drafts, 1):
            if finished or sequence.tokens[-1] != draft:
                break
            sequence.num_computed += 1
            self.drafter.tally["accepted"] += 1
            finished = self._advance([sequence], logits[index : index + 1])
        return finished

    def _send(self, draw: Draw) -> None:
        for row, sequence in enumerate(draw.sequences):
            if not sequence.finished:
                sequence.tokens.append(~row)
        on_gpu = draw.tokens.is_cuda
        tensors = [tensor.to("cpu", non_blocking=on_gpu) for tensor in (draw.tokens, *draw.extras)]
        arrived = torch.cuda.current_stream().record_event() if on_gpu else None
        lengths = [len(sequence.tokens) for sequence in draw.sequences]
        self.in_flight.append(_InFlight(draw.sequences, lengths, tensors, arrived))

    def _receive(self, leave: int = 0) -> list[Sequence]:
        """Wait for all draws but the last `leave`."""
        finished = []
        while len(self.in_flight) > leave:
            sequences, lengths, tensors, arrived = self.in_flight.popleft()
            if all(sequence.finished for sequence in sequences):
                continue
            if arrived is not None:
                arrived.synchronize()
            tokens, *extras = (tensor.tolist() for tensor in tensors)
            self._check_drawn(sequences, tokens)
            ended = self.sampler.accept(sequences, tokens, *extras)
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
