"""Builds the runner of an `assistant_model`. It is not verified: a wrong one could only draft badly."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from hotlap.engine.draft_model import DraftModel
from hotlap.engine.executor import Executor
from hotlap.engine.mode import inference
from hotlap.engine.runner import ModelRunner
from hotlap.engine.scheduler import Policy, Scheduler
from hotlap.engine.sequence import Sequence
from hotlap.errors import Unsupported, describe
from hotlap.hf import compat
from hotlap.hf.caches import cache_spec_of
from hotlap.hf.checkpoints import runnable
from hotlap.hf.trainers import unmarked
from hotlap.llm.backends import Eager, Fused, Source
from hotlap.llm.changes import changes, guard_of
from hotlap.llm.draft_costs import costs_of
from hotlap.llm.late_checks import unless_out_of_memory
from hotlap.llm.obstacles import check_model


class Assistant:
    def __init__(self, model: Any, policy: Policy, wants_fused: bool, notes: list[str]) -> None:
        """`policy` is the target's. Raises `Unsupported`."""
        self.model = model
        self.notes = notes
        self.vocabulary = 0  # of its logits
        with unless_out_of_memory(), _as_obstacle():
            check_model(model, tuned=True)
            with unmarked(model), inference(model.device):
                self.draft_model = self._build(replace(policy, lockstep=True), wants_fused)
            self.step_cost = costs_of(model, self.draft_model.runner).steps[1]
            self.guard = guard_of(model)

    def is_current(self) -> bool:
        """The runner reads the model's own weights, so new values in them change nothing here."""
        if self.guard.holds():
            return True
        with _as_obstacle():
            check_model(self.model, tuned=True)
        now = guard_of(self.model)
        if changes(now, self.guard) or now.addresses != self.guard.addresses:
            return False
        self.guard = now
        return True

    def _build(self, policy: Policy, wants_fused: bool) -> DraftModel:
        model = self.model
        source = Source(runnable(model), cache_spec_of(model), may_pad=True, decode_rows=1)  # One row is never padded.
        runner = self._runner(source, wants_fused and not source.spec.recurrent)  # No kernels for what cannot draft.
        executor = Executor(source.spec)
        executor.report_to(self.notes)
        mode = functools.partial(unmarked, model) if runner.wraps_forward else contextlib.nullcontext
        draft_model = DraftModel(runner, executor, policy, compat.positions_of(model.config), mode)
        if runner.checks_drafts:
            try:
                executor.capture_ahead(runner, {*runner.decode_buckets(1), *runner.prefill_buckets()})
                self._try_out(draft_model)
            finally:
                executor.end_call(free_cache=True)
        return draft_model

    def _runner(self, source: Source, wants_fused: bool) -> ModelRunner:
        if wants_fused:
            try:
                return Fused(asked_for=True).build(source)
            except Unsupported as reason:
                note = f"The assistant_model runs in eager, because fused cannot run it ({reason})."
                if note not in self.notes:
                    self.notes.append(note)
        return Eager().build(source)

    def _try_out(self, draft_model: DraftModel) -> None:
        """What would fail in a call fails here, where the stock code can still take over."""
        scheduler = Scheduler(draft_model.executor.cache, draft_model.policy, cut_after_prompt=False)
        text = Sequence.of(0, [0, 0], 2)
        scheduler.add(text)
        draft_model.runner.begin_call()
        for _ in range(2):
            logits = draft_model.executor.run(draft_model.runner, scheduler.schedule())
            assert logits is not None
            self.vocabulary = logits.shape[1]
            text.tokens.append(0)


@contextlib.contextmanager
def _as_obstacle() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A model's own code may raise anything.
        raise Unsupported(f"the assistant_model cannot take the fast path ({describe(error)})") from error
