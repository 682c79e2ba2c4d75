"""Drafts with a smaller model, on pages and CUDA graphs of its own. The host never waits for it."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from hotlap.engine.executor import Executor
from hotlap.engine.foresight import Foresight, next_column
from hotlap.engine.mode import without_autocast
from hotlap.engine.pace import Costs, HitRate
from hotlap.engine.runner import ModelRunner
from hotlap.engine.scheduler import Policy, Scheduler
from hotlap.engine.sequence import Sequence
from hotlap.engine.speculation import Bounds, Drafter, Drafts, Outcome, Tally, counts_of

# While drafts do not pay, a single one is tried after this many tokens. Each wrong one doubles the rest.
SHORTEST_REST, LONGEST_REST = 4, 64
NO_MEMORY = (
    "Some calls stopped drafting, because the assistant_model's KV cache did not fit: free memory on the device."
)


@dataclass(frozen=True)
class DraftModel:
    """What lasts from call to call."""

    runner: ModelRunner
    executor: Executor
    policy: Policy
    positions: int
    mode: Callable[[], contextlib.AbstractContextManager[object]]  # in which its steps must run


class ModelDrafter(Drafter):
    """It serves a lone sequence, for one call."""

    def __init__(
        self,
        model: DraftModel,
        prompt: list[int],
        num_drafts: int,
        foresee: Foresight,
        bounds: Bounds,
        costs: Costs,
        tally: Tally,
    ) -> None:
        self.model = model
        self.num_drafts = num_drafts
        self.foresee = foresee
        self.bounds = bounds
        self.costs = costs
        self.tally = tally
        self.text = Sequence.of(0, prompt, 0)  # as the draft model has read it
        self.text.shares_prefix = False
        self.scheduler = Scheduler(model.executor.cache, model.policy, cut_after_prompt=False)
        self.rate = HitRate()
        self.rest = SHORTEST_REST
        self.next_trial = 0  # the column from which a draft is tried, even if it does not seem to pay
        self.num_drafted = 0  # in the last round
        self.has_memory = True

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        failed = True
        try:
            with self.model.mode():
                with without_autocast(self.model.executor.cache.spec.device):
                    self.model.runner.begin_call()
                yield
            failed = False
        finally:
            self.model.executor.end_call(free_cache=failed)

    def may_propose(self, sequences: list[Sequence], together: bool) -> bool:
        return self._depth(sequences[0], self.num_drafts) > 0

    def propose(self, sequences: list[Sequence], rooms: list[int], together: bool) -> Drafts | None:
        (sequence,) = sequences
        if not (depth := self._depth(sequence, rooms[0])):
            return None
        try:
            drafts = self._draft(sequence, depth)
        except torch.OutOfMemoryError:
            drafts = None
        if drafts is None:
            self._give_up()
            return None
        return Drafts([tuple(~place for place in range(depth))], drafts)

    def record(self, outcomes: list[Outcome]) -> None:
        self.tally(counts_of(outcomes))
        ((sequence, drafted, accepted),) = outcomes
        text = self.text
        if self.num_drafted:  # The pages keep the drafts that were right.
            del text.tokens[len(text.tokens) - self.num_drafted :]
            text.num_computed = min(text.num_computed, len(text.tokens) + accepted)
            self.num_drafted = 0
        for _ in range(accepted):
            self.rate.note(True)
        if accepted < drafted:
            self.rate.note(False)
            if self.costs.best_depth([self.rate.value], [self.num_drafts]):
                self.rest = SHORTEST_REST
            else:
                self.next_trial = next_column(sequence) + self.rest
                self.rest = min(2 * self.rest, LONGEST_REST)

    def _depth(self, sequence: Sequence, room: int) -> int:
        column = next_column(sequence)
        own_room = self.model.positions - self.text.prompt_len - column
        room = min(room, self.num_drafts, self.bounds.room(sequence), own_room)
        if room < 1 or not self.has_memory:
            return 0
        return self.costs.best_depth([self.rate.value], [room]) or int(column >= self.next_trial)

    def _draft(self, sequence: Sequence, depth: int) -> torch.Tensor | None:
        text, column = self.text, next_column(sequence)
        text.tokens += sequence.tokens[sequence.prompt_len + next_column(text) :]
        text.max_len = text.prompt_len + sequence.max_len - sequence.prompt_len
        if not text.block_tables:
            self.scheduler.add(text)
        drafts = [self._next_token(column)]
        # A page that is taken later would let go of those behind a window, which a wrong draft needs again.
        if not self.scheduler.blocks.reserve(text, len(text.tokens) + depth - 1):
            return None
        for ahead in range(1, depth):
            self.model.executor.inputs.note_draw(drafts[-1])
            text.tokens.append(~0)
            drafts.append(self._next_token(column + ahead))
        text.tokens.append(~0)
        self.num_drafted = depth
        return torch.cat(drafts).clamp(min=0)

    def _next_token(self, column: int) -> torch.Tensor:
        logits = None
        while logits is None:  # A long text is read in chunks.
            logits = self.model.executor.run(self.model.runner, self.scheduler.schedule())
        return self.foresee([(0, column)], logits)

    def _give_up(self) -> None:
        executor = self.model.executor
        self.has_memory = False
        executor.cache.release()
        executor.note_once(NO_MEMORY)
