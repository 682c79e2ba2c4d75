"""Drafts: guesses at a sequence's next tokens, which one step checks all at once."""

import contextlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from hotlap.engine.sequence import Sequence

MOST_DRAFTS = 15  # With the token before them, they fill one tile of the matrix kernels.
MOST_ROWS = 16  # in a step with drafts. A larger one has no CUDA graph.
MOST_TOKENS = 64  # in such a step. Past that many, each one has its price.


class Drafts(NamedTuple):
    tokens: list[tuple[int, ...]]  # for each sequence. A negative one stands for `on_device[~token]`.
    on_device: torch.Tensor | None = None


class Outcome(NamedTuple):
    """Of one sequence's step."""

    sequence: Sequence
    drafted: int
    accepted: int


class Drafter(ABC):
    """The sampler still picks every token: a right draft only has its logits ready."""

    @abstractmethod
    def propose(self, sequences: list[Sequence], rooms: list[int], together: bool) -> Drafts | None:
        """At most `rooms` drafts each. If they advance `together`, a draft counts only where all are right."""

    def may_propose(self, sequences: list[Sequence], together: bool) -> bool:
        """Once their last tokens have reached the host. If not, the next step does not wait for those."""
        return True

    def record(self, outcomes: list[Outcome]) -> None:  # noqa: B027
        """It is told of every step after a prompt, with or without drafts."""

    def running(self) -> contextlib.AbstractContextManager[object]:
        """The engine runs a whole call inside it."""
        return contextlib.nullcontext()


@dataclass(frozen=True)
class Bounds:
    """What no span of the target may reach across."""

    positions: int
    rope_switch: int | None  # the length at which the rope changes

    def room(self, sequence: Sequence) -> int:
        room = self.positions - len(sequence.tokens)
        if self.rope_switch is not None and sequence.rope_len <= self.rope_switch:
            room = min(room, self.rope_switch - sequence.rope_len)
        return max(room, 0)


Tally = Callable[[Counter[str]], None]  # It adds counts to the report.


def counts_of(outcomes: list[Outcome]) -> Counter[str]:
    drafted = sum(outcome.drafted for outcome in outcomes)
    accepted = sum(outcome.accepted for outcome in outcomes)
    return Counter(steps=len(outcomes), drafted=drafted, accepted=accepted)
