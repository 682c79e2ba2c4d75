"""Verifies runners after tuning: for a changed model, and for what only some calls do, at the first such call."""

import contextlib
import functools
from collections.abc import Hashable, Iterator, Sequence

import torch

from hotlap.engine.mode import inference
from hotlap.engine.pace import Costs
from hotlap.engine.runner import Runners
from hotlap.errors import Unsupported, describe
from hotlap.hf import compat
from hotlap.hf.trainers import unmarked
from hotlap.llm.draft_costs import costs_of
from hotlap.llm.lengths import SHORT_PROMPT, Turn, longest_verified, turns_of
from hotlap.llm.mixture_check import ReferenceRuns, has_near_ties, judge_mixture
from hotlap.llm.parts import Parts
from hotlap.llm.reference_run import DECODE, ReferenceRun

STEPS = 6
NUM_TRIES = 2  # in reduced precision, where rounding alone fails one such short check in sixteen
EVERY_STEP = slice(None)


class LateChecks:
    """Each check raises `Unsupported` if it fails."""

    def __init__(self, parts: Parts, runners: Runners, has_foreign_code: bool, adapters: Sequence[str] = ()) -> None:
        """With `adapters`, the runners mix them, and a sequence's `adapter` is a place among them."""
        self.adapters = list(adapters)
        self.parts = parts
        self.runners = runners
        self.problems: dict[Hashable, str | None] = {}  # by the checks that have been made
        self.turns: list[Turn] = []
        if any(runner.wraps_forward for runner in runners):
            own = [length for runner in runners for length in runner.turning_lengths]
            self.turns = turns_of(parts.model, parts.spec, own, has_foreign_code)

    @functools.cached_property
    def costs(self) -> Costs:
        return costs_of(self.parts.model, self.runners.decode, self.parts.for_decode.model)

    def check_changed_model(self) -> None:
        for batch in self.parts.verified_sizes:
            self._check("the changed model", SHORT_PROMPT, [row % SHORT_PROMPT for row in range(batch)])

    def check_adapters(self) -> None:
        self._check("a batch with mixed adapters", SHORT_PROMPT, [row % 5 for row in range(len(self.adapters))])

    def check_drafts(self, width: int, in_batches: bool = False) -> None:
        """A batch shrinks as its rows finish, so a single row is always checked."""
        for pads in ([0], [0, 1])[: 1 + in_batches]:
            self._check("the step that checks drafts", SHORT_PROMPT, pads, steps=width + 1, as_drafts=True)

    def check_without_cache(self) -> None:
        """A model whose tokens see later ones gives other results without a cache."""
        self._check("use_cache=False", SHORT_PROMPT, [0], use_cache=False)

    def check_up_to(self, length: int) -> None:
        """For a call whose longest text may get this long."""
        model = self.parts.model
        if (stretched := compat.dynamic_rope_length(model.config)) and length >= stretched:
            raise Unsupported(f"the call may reach {stretched} tokens, where dynamic rope depends on earlier calls")
        for positions in filter(None, (runner.num_positions for runner in self.runners)):
            if length > positions + 1:  # The last token is not read.
                raise Unsupported(f"the call may pass the model's {positions} positions: lower max_new_tokens")
        turns = [turn for turn in self.turns if turn.after < length]
        if turns and turns[-1].verified_at > 1.5 * longest_verified(model):
            raise Unsupported(
                f"the call may pass {turns[-1].after} tokens, which is too long to verify: lower max_new_tokens"
            )
        for turn in turns:
            self._check_turn(turn)

    def _check_turn(self, turn: Turn) -> None:
        """One row is well past it, and the other crosses it while it is decoded."""
        config, name = self.parts.model.config, f"a text of over {turn.after} tokens"
        past = min(turn.verified_at, compat.positions_of(config) - STEPS)
        crossing = min(past, turn.after - STEPS // 2)
        if self.parts.policy.max_rows > 1:
            self._check(name, past, [0, past - crossing])
        for length in (past, crossing):
            self._check(name, length, [0])

    def _check(
        self,
        name: str,
        length: int,
        pads: Sequence[int],
        steps: int = STEPS,
        as_drafts: bool = False,
        use_cache: bool = True,
    ) -> None:
        parts = self.parts
        switch = compat.long_rope_switch(parts.model.config)
        if switch and length <= switch < length + steps:  # Stock is no reference for a text that crosses it.
            length = switch + 1
        key = name, length, tuple(pads), steps
        if key not in self.problems:
            take = functools.partial(
                ReferenceRun.take, parts.model, length, pads, steps, use_cache=use_cache, adapters=self.adapters
            )
            with unless_out_of_memory(), unmarked(parts.model), inference(parts.model.device):
                try:
                    compared = DECODE if as_drafts else EVERY_STEP
                    self.problems[key] = problem_of(self.runners, ReferenceRuns(parts, take), compared, as_drafts)
                except torch.OutOfMemoryError:
                    self.problems.pop(key, None)
                    raise
                except Exception as error:
                    self.problems[key] = describe(error)
                finally:
                    parts.executor.end_call(free_cache=True)
        if problem := self.problems[key]:
            raise Unsupported(f"{name} failed its verification ({problem})")


def problem_of(runners: Runners, runs: ReferenceRuns, compared: slice, as_drafts: bool = False) -> str | None:
    """What is wrong with their logits in the `compared` steps, if anything."""
    if has_near_ties(runs.parts):
        return judge_mixture(runs, runners, compared, as_drafts).problem
    for seed in range(NUM_TRIES):
        run = runs.expected(seed)
        _, problem = run.expectation(compared).check(run.replay(runs.parts, runners, compared, as_drafts))
        if problem is None or run.reference is None:
            break
    return problem


class ShortOfMemory(Unsupported):
    """It may be temporary, so only this call falls back."""


@contextlib.contextmanager
def unless_out_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise ShortOfMemory("there was too little memory to build or verify a step") from None
