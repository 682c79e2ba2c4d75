"""A decoder takes a prompt and then one token per row at a time, and gives the next logits [batch, vocabulary]."""

import copy
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from transformers import DynamicCache

from hotlap.backends import Runner
from hotlap.llm.cache import cache_view, copy_in
from hotlap.llm.forward import Forward
from hotlap.llm.state import GRANULE, Layout, State

HEADROOM_BYTES = 2**30  # How far the cache may be allocated ahead of what it holds.
KEPT_BYTES = 2**31  # A larger cache is freed after its call.


@dataclass(frozen=True)
class Prompt:
    inputs: torch.Tensor  # ids [batch, n] or embeddings [batch, n, size], after those that `past` holds
    pads: tuple[int, ...]  # per row, on the left
    new_tokens: int  # at most
    past: Any = None  # a caller's cache

    @property
    def start(self) -> int:
        return 0 if self.past is None else int(self.past.get_seq_length())

    @property
    def end(self) -> int:
        return self.start + self.inputs.shape[1]


class Decoder(Protocol):
    @property
    def length(self) -> int: ...

    def start(self, prompt: Prompt) -> torch.Tensor: ...

    def advance(self, tokens: torch.Tensor) -> torch.Tensor:
        """The result may be overwritten by the next call."""

    def release(self, everything: bool) -> None:
        """Free memory after a call."""


class StaticDecoder:
    """Runs `prefill` and then `step` on one `State`, whose buffers it keeps for the next prompt."""

    def __init__(self, forward: Forward, layout: Layout, prefill: Runner, step: Runner) -> None:
        self.forward, self.layout, self.prefill, self.step = forward, layout, prefill, step
        self.state: State | None = None
        self.final_length = 0

    @property
    def length(self) -> int:
        return state.length if (state := self.state) else 0

    def start(self, prompt: Prompt) -> torch.Tensor:
        batch = len(prompt.pads)
        self.final_length = prompt.end + prompt.new_tokens
        slots = self._slots_for(batch, prompt.end)
        if self.state is None or self.state.batch != batch or self.state.slots < slots:
            self.state = None  # Frees the old buffers first.
            self.state = State(self.layout, batch, slots)
        elif not all(getattr(runner, "skips_dead_entries", False) for runner in (self.prefill, self.step)):
            # A masked entry still counts if it is not finite.
            torch._foreach_zero_([*self.state.keys, *self.state.values])
        state = self.state
        state.padded = any(prompt.pads)
        state.pads.copy_(torch.tensor(prompt.pads, device="cpu"))
        if prompt.start:
            copy_in(prompt.past, state)
        state.seek(prompt.start)
        logits: torch.Tensor = self.prefill(state, prompt.inputs)
        state.seek(prompt.end)
        return logits

    def advance(self, tokens: torch.Tensor) -> torch.Tensor:
        state = self._with_room_for(1)
        state.tokens.copy_(tokens[:, None])
        logits: torch.Tensor = self.step(state)
        state.seek(state.length + 1)
        return logits

    def extend(self, tokens: torch.Tensor, width: int) -> torch.Tensor:
        """Advance a single row by `tokens` [1, n], n at most `width`, at once. Give the logits after each of them."""
        state = self._with_room_for(count := tokens.shape[1])
        if check_drafts := getattr(self.step, "check_drafts", None):
            logits: torch.Tensor = check_drafts(state, tokens, width)
        else:
            cache = cache_view(state, state.length, state.length + count)
            logits = self.forward.span(tokens, state.length, state.pads, state.padded, cache, count)[0].float()
        state.seek(state.length + count)
        return logits

    def rewind(self, length: int) -> None:
        self._with_room_for(0).seek(length)

    def release(self, everything: bool) -> None:
        if self.state is not None and self.state.slot.is_cuda:
            torch.cuda.current_stream(self.layout.device).synchronize()  # The next call may come on another stream.
        if self.state is not None and (everything or self.state.nbytes > KEPT_BYTES):
            self.state = None

    def _slots_for(self, batch: int, length: int) -> int:
        headroom = max(GRANULE, HEADROOM_BYTES // self.layout.bytes_held(batch))
        return max(length + 1, min(self.final_length, length + headroom))

    def _with_room_for(self, tokens: int) -> State:
        state = self.state
        assert state is not None
        if state.length + tokens > state.slots:
            state.grow(self._slots_for(state.batch, state.length + tokens - 1))
        return state


class PlainDecoder:
    """Runs the model's own `forward` on transformers' dynamic cache, or on the whole text each time."""

    def __init__(self, forward: Forward, use_cache: bool) -> None:
        self.forward, self.use_cache = forward, use_cache
        self.length = 0

    def start(self, prompt: Prompt) -> torch.Tensor:
        self.pads, self.padded = torch.tensor(prompt.pads, device=prompt.inputs.device), any(prompt.pads)
        self.cache = DynamicCache(config=self.forward.model.config) if self.use_cache else None
        self.ids = prompt.inputs[:, :0]
        return self._extend(prompt.inputs)

    def advance(self, tokens: torch.Tensor) -> torch.Tensor:
        return self._extend(tokens[:, None])

    def release(self, everything: bool) -> None:
        self.cache = None

    def fork(self) -> "PlainDecoder":
        """A copy that can advance without moving this one. A dynamic cache never writes in place."""
        twin = copy.copy(self)
        if self.cache is not None:
            twin.cache = copy.copy(self.cache)
            twin.cache.layers = [copy.copy(layer) for layer in self.cache.layers]
        return twin

    def _extend(self, ids: torch.Tensor) -> torch.Tensor:
        start = self.ids.shape[1] if self.use_cache else 0
        self.ids = torch.cat([self.ids, ids], 1)
        self.length = self.ids.shape[1]
        return self.forward.span(self.ids[:, start:], start, self.pads, self.padded, self.cache)[:, 0].float()
