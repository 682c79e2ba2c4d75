"""The decode step, `step(state)` to logits [batch, vocabulary], built from the model's own `forward`."""

import functools

import torch
from torch import nn

from hotlap.backends import Backend, Runner
from hotlap.backends.capture import capture
from hotlap.graphs.graph import Graph
from hotlap.llm.cache import cache_view
from hotlap.llm.forward import Forward
from hotlap.llm.state import State, round_up


class Step(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.call = Forward(model)

    def forward(self, state: State, slots: torch.Tensor | None = None) -> torch.Tensor:
        """With `slots` (0, 1, ... up to at least the current one) no length is read on the host."""
        if slots is None:
            cache = cache_view(state, state.length, state.length + 1)
            return self.call.span(state.tokens, state.length, state.pads, state.padded, cache)[:, 0].float()
        pads = state.pads[:, None]
        mask = (slots >= pads) & (slots <= state.slot)
        return self.call(state.tokens, state.slot - pads, mask, cache_view(state, state.slot, len(slots)))[:, 0].float()


def replay(state: State, key: object, function: Runner) -> torch.Tensor:
    """Replay `function` over `state` as a CUDA graph, which is captured the first time that `key` comes up."""
    if key not in state.replays:
        state.replays[key] = capture(function, share_with=next(iter(state.replays.values()), None))
    return state.replays[key]()  # type: ignore[no-any-return]


class CompiledStep:
    """A step compiled once for all lengths. On a GPU it is captured once per granule of the cache that is in use."""

    def __init__(self, compiled: Runner) -> None:
        self.compiled = compiled
        self.cuda_graph = False

    def __call__(self, state: State) -> torch.Tensor:
        if state.slot.device.type != "cuda":
            return self.compiled(state, _slots(state.length + 1, state.slot.device))  # type: ignore[no-any-return]
        span = round_up(state.length + 1)
        if span not in state.scratch:
            state.scratch[span] = _slots(span, state.slot.device)
        logits = replay(state, (self, span), functools.partial(self.compiled, state, state.scratch[span]))
        self.cuda_graph = True
        return logits


def _slots(count: int, device: torch.device) -> torch.Tensor:
    slots = torch.arange(count, device=device)
    torch._dynamo.mark_dynamic(slots, 0)
    return slots


class OnStaticCache:
    """Makes a compiling backend build decode steps."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.name, self.slow_to_build = backend, backend.name, backend.slow_to_build

    def build(self, module: nn.Module, graph: Graph) -> Runner:
        return CompiledStep(self.backend.build(module, graph))
