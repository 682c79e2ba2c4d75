"""`prefill(state, inputs)` and `step(state)`, built from the model's own `forward`. Both give the next logits."""

import functools

import torch
from torch import nn

from hotlap.backends import Runner
from hotlap.backends.capture import Captured, capture
from hotlap.llm.cache import cache_view
from hotlap.llm.forward import Forward
from hotlap.llm.state import Layout, State, round_up


class Prefill(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.call = Forward(model)

    def forward(self, state: State, inputs: torch.Tensor) -> torch.Tensor:
        """Store the keys and values of `inputs` from `state.slot` on, which stays where it is."""
        cache = cache_view(state, state.length, state.length + inputs.shape[1])
        logits = self.call.span(inputs, state.length, state.pads, state.padded, cache)
        state.note_frequencies(getattr(getattr(self.call.model, "model", None), "rotary_emb", None))
        return logits[:, 0].float()


class Step(nn.Module):
    def __init__(self, model: nn.Module, layout: Layout) -> None:
        super().__init__()
        self.call, self.layout = Forward(model), layout

    def forward(self, state: State, slots: torch.Tensor | None = None) -> torch.Tensor:
        """With `slots` (0, 1, ... up to at least the current one) no length is read on the host."""
        if slots is None:
            cache = cache_view(state, state.length, state.length + 1)
            return self.call.span(state.tokens, state.length, state.pads, state.padded, cache)[:, 0].float()
        pads = state.pads[:, None]
        mask = (slots >= pads) & (slots <= state.slot)
        return self.call(state.tokens, state.slot - pads, mask, cache_view(state, state.slot, len(slots)))[:, 0].float()


class Replaying:
    """Base of the steps that run as CUDA graphs."""

    # All of a step's graphs share this one's memory pool. PyTorch would keep a dead graph's own pool reserved.
    first: Captured | None = None

    @property
    def cuda_graph(self) -> bool:
        return self.first is not None

    def replay(self, state: State, function: Runner, key: object = None) -> torch.Tensor:
        """Replay `function`, which is captured the first time that `key` comes up for `state`."""
        if not state.slot.is_cuda:
            return function()  # type: ignore[no-any-return]
        if (self, key) not in state.replays:
            state.replays[self, key] = capture(function, share_with=self.first)
            self.first = self.first or state.replays[self, key]
        return state.replays[self, key]()  # type: ignore[no-any-return]


class CompiledStep(Replaying):
    """A step compiled once for all lengths. On a GPU it is captured once per granule of the cache that is in use."""

    def __init__(self, compiled: Runner) -> None:
        self.compiled = compiled

    def __call__(self, state: State) -> torch.Tensor:
        if not state.slot.is_cuda:
            return self.compiled(state, _slots(state.length + 1, state.slot.device))  # type: ignore[no-any-return]
        span = round_up(state.length + 1)
        if span not in state.scratch:
            state.scratch[span] = _slots(span, state.slot.device)
        return self.replay(state, functools.partial(self.compiled, state, state.scratch[span]), span)


def _slots(count: int, device: torch.device) -> torch.Tensor:
    slots = torch.arange(count, device=device)
    torch._dynamo.mark_dynamic(slots, 0)
    return slots
