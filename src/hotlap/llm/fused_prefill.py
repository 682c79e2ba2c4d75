"""The `fused` prefill: the GPU's own matrix products, with Triton kernels for what lies between them."""

import functools
from typing import Any

import torch

from hotlap.kernels.settings import Card, split_for_prompts
from hotlap.kernels.wide_linear import wide_linear
from hotlap.llm.architectures import Weights
from hotlap.llm.fused import FusedBase
from hotlap.llm.state import State

# Of all rows together. A shorter prompt takes longer to launch than to run, so it is padded and replayed.
MOST_REPLAYED_TOKENS = 512
CHUNK_TOKENS = 8192  # A longer one runs in pieces, which bounds the memory for activations.


def bucket(tokens: int) -> int:
    return next((size for size in (16, 32) if tokens <= size), -(-tokens // 64) * 64)


class FusedPrefill(FusedBase):
    def __init__(self, weights: Weights, card: Card, rotary: Any) -> None:
        super().__init__(weights, card)
        self.rotary = rotary

    def __call__(self, state: State, inputs: torch.Tensor) -> torch.Tensor:
        start, (batch, length) = state.length, inputs.shape[:2]
        if self.rotary.rope_type == "longrope":  # It chooses its frequencies by the last position.
            self.rotary(self.weights.embedding, (start + length - 1 - state.pads)[:, None])
        state.note_frequencies(self.rotary)

        if inputs.dim() == 2 and batch * (width := bucket(length)) <= MOST_REPLAYED_TOKENS:
            return self.replay(state, functools.partial(self.launch, state, state.stage(inputs, width)), width)
        for chunk in inputs.split(max(1, CHUNK_TOKENS // batch), 1):
            state.count.fill_(chunk.shape[1])
            logits = self.launch(state, chunk)
            state.seek(state.length + chunk.shape[1])
        state.seek(start)
        return logits

    def launch(self, state: State, inputs: torch.Tensor) -> torch.Tensor:
        hidden, attention = self.begin_span(state, inputs, split_for_prompts(self.card, state.keys[0]))
        self.run_blocks(state, hidden, lambda _, *args, **options: wide_linear(*args, **options), attention)
        last = hidden.view(*inputs.shape[:2], -1).index_select(1, state.count - 1)[:, 0]
        logits = last.new_empty(state.batch, len(self.weights.head[0].weight))
        wide_linear(last, self.weights.head, logits, norm=self.weights.norm)
        return logits.float()
