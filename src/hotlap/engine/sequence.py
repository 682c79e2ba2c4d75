"""One text that is being generated, and the part of it that a step computes."""

from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch


@dataclass(eq=False, slots=True)
class Sequence:
    """It lives on the host. A negative token is still on the device, in row `~token` of the last draw."""

    index: int  # Sequences are served in this order.
    tokens: "array[int]"
    prompt_len: int
    max_len: int
    lead: int = 0  # how much longer the longest row of its rectangle is
    num_masked: int = 0  # of its first tokens, which are padding. Only the model's own forward is given such a one.
    adapter: int = 0  # Only a runner that mixes adapters reads it.
    embeds: torch.Tensor | None = None  # [prompt_len, size], in place of the prompt's tokens
    # In place of a runner, it fills the prompt's pages in the `KVCache` and returns the logits [1, vocabulary].
    own_prefill: "Callable[[Sequence, Any], torch.Tensor] | None" = None
    rope_offset: int = 0  # from a generated token's place to its position
    shares_prefix: bool = True  # whether its tokens alone decide its keys and values
    keeps_cache: bool = False  # Its pages are all kept until the call ends, because the caller wants their content.
    num_computed: int = 0
    admitted_len: int = 0  # its length when it last started from an empty cache
    block_tables: "list[array[int]]" = field(default_factory=list)  # one for each group of layers
    block_hashes: tuple[bytes, ...] | None = None  # of its prompt's pages
    finished: bool = False

    @classmethod
    def of(cls, index: int, prompt: Iterable[int] | bytes, max_new_tokens: int) -> "Sequence":
        tokens = array("i", prompt)
        return cls(index, tokens, len(tokens), len(tokens) + max_new_tokens)

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[self.prompt_len :].tolist()

    @property
    def rope_len(self) -> int:
        """The length by which a long or a dynamic rope chooses its frequencies, whichever part is being computed."""
        return len(self.tokens) + self.lead


class Span(NamedTuple):
    """The tokens of a sequence from `start` to `end`. The last of them may be drafts, which it does not hold yet."""

    sequence: Sequence
    start: int
    end: int
    num_logits: int  # of its last tokens; none in the middle of a prompt
    rope_len: int
    drafts: tuple[int, ...] = ()
