"""A whole model as the engine's `fused` runner: five kernels a layer, over the user's own weights."""

import bisect
from dataclasses import dataclass

import torch

from hotlap.engine.batch import MAX_ROWS, Batch, Shape
from hotlap.engine.kv_cache import KVCache
from hotlap.engine.runner import ModelRunner
from hotlap.engine.sequence import Span
from hotlap.kernels.embed import Rope, embed
from hotlap.kernels.norm import Norm, rms_norm
from hotlap.kernels.settings import Card, Settings
from hotlap.layers.attention import Attention
from hotlap.layers.base import Layer, Residual, Step
from hotlap.layers.launch import Launch
from hotlap.layers.linear import Linear

# The sizes that have a CUDA graph. A larger step takes longer to run than to launch.
DECODE_ROWS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512, 640, 768, 896, MAX_ROWS)
PROMPT_TOKENS = (32, 64, 128, 192, 256, 320, 384, 448, 512)
PROMPT_ROWS = 16
DRAFTS = Shape(num_tokens=16, num_seqs=1, num_decodes=0, num_logits=16, max_query_len=16, max_seq_len=0)


@dataclass(frozen=True)
class Decoder:
    embedding: torch.Tensor
    rope: Rope
    layers: list[Layer]
    norm: Norm
    head: Linear


class FusedRunner(ModelRunner):
    holds_weights = True
    beats_compilers = True

    def __init__(self, decoder: Decoder, card: Card) -> None:
        self.decoder = decoder
        heads = next(layer.heads for layer in decoder.layers if isinstance(layer, Attention))
        linears = [one for layer in decoder.layers for one in vars(layer).values() if isinstance(one, Linear)]
        self.launch = Launch(card, heads, [*linears, decoder.head], decoder.embedding.dtype)
        self.counters = decoder.embedding.new_zeros(MAX_ROWS * heads.kv_heads, dtype=torch.int32)
        self.output = decoder.embedding.new_empty(MAX_ROWS, decoder.embedding.shape[1])

    def __call__(self, batch: Batch, cache: KVCache, settings: Settings | None = None) -> torch.Tensor:
        decoder, pdl = self.decoder, self.launch.card.pdl
        hidden, rotation = embed(batch.input_ids, decoder.embedding, batch.positions, batch.rope_lens, decoder.rope)
        if batch.embeds is not None:
            hidden.copy_(batch.embeds)
        step = Step(batch, cache, rotation, self.counters, settings or self.launch.settings(batch.shape), pdl)
        x = Residual(hidden)
        for layer in decoder.layers:
            x = layer(x, step)
        out = self.output[: batch.shape.num_logits]
        return rms_norm(x.hidden, decoder.norm, pdl=pdl, plus=x.parts, rows=batch.logit_indices, out=out)

    def logits(self, output: torch.Tensor, settings: Settings | None = None) -> torch.Tensor:
        return self.decoder.head(
            Residual(output), None, settings or self.launch.tiles(len(output)), self.launch.card.pdl
        )

    def bucket(self, shape: Shape, spans: list[Span]) -> Shape | None:
        if shape.max_query_len == 1:
            return decode_shape(_round_up(shape.num_seqs, DECODE_ROWS))
        if shape.num_seqs == 1 and shape.num_tokens <= DRAFTS.num_tokens:
            return DRAFTS
        if shape.num_seqs <= PROMPT_ROWS and shape.num_tokens <= PROMPT_TOKENS[-1]:
            return _prompt_shape(_round_up(shape.num_tokens, PROMPT_TOKENS))
        return None

    def prefill_buckets(self) -> list[Shape]:
        return [DRAFTS, *map(_prompt_shape, PROMPT_TOKENS)]

    def decode_buckets(self, max_rows: int) -> list[Shape]:
        return [DRAFTS, *(decode_shape(rows) for rows in DECODE_ROWS if rows <= max_rows)]


def decode_shape(rows: int) -> Shape:
    return Shape(num_tokens=rows, num_seqs=rows, num_decodes=rows, num_logits=rows, max_query_len=1, max_seq_len=0)


def _prompt_shape(tokens: int) -> Shape:
    return Shape(tokens, PROMPT_ROWS, num_decodes=0, num_logits=PROMPT_ROWS, max_query_len=tokens, max_seq_len=0)


def _round_up(size: int, sizes: tuple[int, ...]) -> int:
    return sizes[bisect.bisect_left(sizes, size)]
