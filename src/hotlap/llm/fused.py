"""The `fused` step: five Triton kernels per layer over the model's own weights, replayed as one CUDA graph."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from hotlap.errors import Unsupported
from hotlap.kernels.attention import Split, attend
from hotlap.kernels.embed import embed, embed_span
from hotlap.kernels.linear import Projection, linear
from hotlap.kernels.search import first_of
from hotlap.kernels.settings import INTERPRETED, Card, Options, Settings, split_for_drafts, splits_for, tiles_for
from hotlap.kernels.span_attention import attend_span
from hotlap.llm.architectures import Weights, read_weights
from hotlap.llm.state import State
from hotlap.llm.steps import Replaying


class FusedBase(Replaying):
    skips_dead_entries = True  # It never reads the cache outside the tokens that it attends to.

    def __init__(self, weights: Weights, card: Card) -> None:
        self.weights, self.card = weights, card

    def run_blocks(
        self, state: State, hidden: torch.Tensor, project: Callable[..., None], attention: Callable[..., None]
    ) -> None:
        """Take `hidden` [tokens, size] through all layers, in place."""
        first = self.weights.blocks[0]
        qkv = hidden.new_empty(len(hidden), sum(len(part.weight) for part in first.qkv))
        attended = hidden.new_empty(len(hidden), first.out[0].weight.shape[1])
        inner = hidden.new_empty(len(hidden), first.down[0].weight.shape[1])
        for block, keys, values in zip(self.weights.blocks, state.keys, state.values, strict=True):
            project("qkv", hidden, block.qkv, qkv, norm=block.attention_norm)
            attention(
                qkv, keys=keys, values=values, slot=state.slot, pads=state.pads, out=attended,
                scale=block.scale, window=block.window, norms=block.head_norms, overlap=self.card.overlap,
            )  # fmt: skip
            project("out", attended, block.out, hidden, residual=True)
            project("gate_up", hidden, block.gate_up, inner, norm=block.mlp_norm, gated=True)
            project("down", inner, block.down, hidden, residual=True)

    def begin_span(self, state: State, inputs: torch.Tensor, split: Split) -> tuple[torch.Tensor, Callable[..., None]]:
        """The `hidden` and `attention` for `inputs` at `state.slot`, of which each row's first `state.count` count."""
        assert state.frequencies is not None
        hidden, rotation = embed_span(
            inputs, self.weights.embedding, state.slot, state.pads, state.frequencies, self.weights.rope_scaling
        )
        return hidden, functools.partial(attend_span, rotation=rotation, count=state.count, split=split)


def weights_and_card(model: Any) -> tuple[Weights, Card]:
    if model.device.type != ("cpu" if INTERPRETED else "cuda") or torch.version.hip:
        raise Unsupported("it needs an NVIDIA GPU")
    weights, card = read_weights(model), Card.of(model.device)
    if not INTERPRETED and card.capability < 80:
        raise Unsupported("it needs an Ampere or newer GPU")
    if model.dtype not in (torch.float16, torch.float32, *(() if INTERPRETED else (torch.bfloat16,))):
        raise Unsupported(f"it does not compute in {model.dtype}")
    return weights, card


class FusedStep(FusedBase):
    def __init__(self, weights: Weights, card: Card) -> None:
        super().__init__(weights, card)
        self.searched: dict[int, Settings] = {}  # by batch size

    def __call__(self, state: State) -> torch.Tensor:
        return self.replay(state, functools.partial(self.launch, state))

    def check_drafts(self, state: State, tokens: torch.Tensor, width: int) -> torch.Tensor:
        """The logits [n, vocabulary] after each of one row's `tokens` [1, n]. One graph serves every n to `width`."""
        padded = state.stage(tokens, width)
        return self.replay(state, functools.partial(self.launch_span, state, padded), width)[: tokens.shape[1]]

    def options(self, batch: int, keys: torch.Tensor) -> Options:
        block = self.weights.blocks[0]
        layers = {"out": block.out, "qkv": block.qkv, "gate_up": block.gate_up, "down": block.down}
        layers["head"] = self.weights.head
        tiles = {role: tiles_for(self.card, batch, role, layers[role][0].weight, keys.dtype) for role in layers}
        return {"attention": splits_for(self.card, batch, keys), **tiles}

    def settings(self, batch: int, keys: torch.Tensor) -> Settings:
        """Batches of 2 to 16 rows run the same matrix kernels, so a search at one of them serves the others."""
        settings = first_of(self.options(batch, keys))
        if alike := [size for size in self.searched if min(size, batch) > 1 and max(size, batch) <= 16]:
            settings |= self.searched[max(alike)] | {"attention": settings["attention"]}
        return self.searched.get(batch, settings)

    def launch(self, state: State, settings: Settings | None = None) -> torch.Tensor:
        weights, settings = self.weights, settings or self.settings(state.batch, state.keys[0])
        assert state.frequencies is not None
        hidden, rotation = embed(
            state.tokens, weights.embedding, state.slot, state.pads, state.frequencies, weights.rope_scaling
        )
        attention = functools.partial(attend, rotation=rotation, arrived=state.counters, split=settings["attention"])
        return self._logits(state, hidden, attention, settings)

    def launch_span(self, state: State, tokens: torch.Tensor) -> torch.Tensor:
        hidden, attention = self.begin_span(state, tokens, split_for_drafts(self.card, state.keys[0]))
        return self._logits(state, hidden, attention, self.settings(len(hidden), state.keys[0]))

    def _logits(
        self, state: State, hidden: torch.Tensor, attention: Callable[..., None], settings: Settings
    ) -> torch.Tensor:
        unsummed = None

        def project(
            role: str, x: torch.Tensor, projections: list[Projection], out: torch.Tensor, **options: Any
        ) -> None:
            nonlocal unsummed
            unsummed = linear(x, projections, out, settings[role], overlap=self.card.overlap, plus=unsummed, **options)

        self.run_blocks(state, hidden, project, attention)
        logits = hidden.new_empty(len(hidden), len(self.weights.head[0].weight), dtype=torch.float32)
        project("head", hidden, self.weights.head, logits, norm=self.weights.norm)
        return logits
