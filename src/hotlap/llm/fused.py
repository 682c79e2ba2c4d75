"""The `fused` step: five Triton kernels per layer over the model's own weights, replayed as one CUDA graph."""

import functools
from typing import Any

import torch

from hotlap.errors import Unsupported
from hotlap.kernels.attention import attend
from hotlap.kernels.embed import embed
from hotlap.kernels.linear import linear
from hotlap.kernels.settings import INTERPRETED, Card, Settings, split_for, tile_for
from hotlap.llm.architectures import Weights, read_weights
from hotlap.llm.state import State
from hotlap.llm.steps import Replaying


class FusedStep(Replaying):
    def __init__(self, weights: Weights, card: Card) -> None:
        self.weights, self.card = weights, card

    @classmethod
    def of(cls, model: Any) -> "FusedStep":
        if model.device.type != ("cpu" if INTERPRETED else "cuda") or torch.version.hip:
            raise Unsupported("it needs an NVIDIA GPU")
        weights, card = read_weights(model), Card.of(model.device)
        if not INTERPRETED and card.capability < 80:
            raise Unsupported("it needs an Ampere or newer GPU")
        if model.dtype not in (torch.float16, torch.float32, *(() if INTERPRETED else (torch.bfloat16,))):
            raise Unsupported(f"it does not compute in {model.dtype}")
        return cls(weights, card)

    def __call__(self, state: State) -> torch.Tensor:
        return self.replay(state, functools.partial(self.launch, state)) if state.slot.is_cuda else self.launch(state)

    def settings(self, state: State) -> Settings:
        block, batch = self.weights.blocks[0], state.batch
        return Settings(
            qkv=tile_for(self.card, batch, block.qkv),
            attention=split_for(self.card, state.keys[0]),
            out=tile_for(self.card, batch, block.out),
            gate_up=tile_for(self.card, batch, block.gate_up, gated=True),
            down=tile_for(self.card, batch, block.down),
            head=tile_for(self.card, batch, self.weights.head),
        )

    def launch(self, state: State, settings: Settings | None = None) -> torch.Tensor:
        weights, first, settings = self.weights, self.weights.blocks[0], settings or self.settings(state)
        project = functools.partial(linear, overlap=self.card.overlap)
        assert state.frequencies is not None
        hidden, rotation = embed(
            state.tokens, weights.embedding, state.slot, state.pads, state.frequencies, weights.rope_scaling
        )
        qkv = hidden.new_empty(state.batch, sum(len(part.weight) for part in first.qkv))
        attended = hidden.new_empty(state.batch, first.out[0].weight.shape[1])
        inner = hidden.new_empty(state.batch, first.down[0].weight.shape[1])
        logits = hidden.new_empty(state.batch, len(weights.head[0].weight), dtype=torch.float32)

        for block, keys, values in zip(weights.blocks, state.keys, state.values, strict=True):
            project(hidden, block.qkv, qkv, settings.qkv, norm=block.attention_norm)
            attend(
                qkv, rotation, keys, values, state.slot, state.pads, state.counters, attended, settings.attention,
                scale=block.scale, window=block.window, norms=block.head_norms, overlap=self.card.overlap,
            )  # fmt: skip
            project(attended, block.out, hidden, settings.out, residual=True)
            project(hidden, block.gate_up, inner, settings.gate_up, norm=block.mlp_norm, gated=True)
            project(inner, block.down, hidden, settings.down, residual=True)
        project(hidden, weights.head, logits, settings.head, norm=weights.norm)
        return logits
