"""A whole model as the engine's `fused` runner: a few kernels a layer, over the user's own weights."""

import bisect
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from hotlap.engine.batch import MAX_ROWS, MAX_TOKENS, Batch, Shape
from hotlap.engine.kv_cache import KVCache
from hotlap.engine.runner import ModelRunner
from hotlap.engine.sequence import Span
from hotlap.kernels.embed import Embedding, Rope, embed
from hotlap.kernels.norm import Norm, normalize
from hotlap.kernels.settings import Card, Settings
from hotlap.layers.base import Layer, Residual, Step, pieces_of
from hotlap.layers.delta_net import DeltaNet
from hotlap.layers.dora import Dora
from hotlap.layers.launch import Launch
from hotlap.layers.layer_inputs import LayerInputs
from hotlap.layers.linear import Linear

# The sizes that have a CUDA graph. A larger step takes longer to run than to launch.
DECODE_ROWS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512, 640, 768, 896, MAX_ROWS)
PROMPT_TOKENS = (32, 64, 128, 192, 256, 320, 384, 448, 512)
PROMPT_ROWS = 16
DRAFTS = Shape(num_tokens=16, num_seqs=1, num_decodes=0, num_logits=16, max_query_len=16, max_seq_len=0)


@dataclass(frozen=True)
class Decoder:
    embedding: Embedding
    ropes: dict[str, Rope]
    blocks: list[list[Layer]]  # one for each of the model's decoder layers
    norm: Norm
    head: Linear
    layer_inputs: LayerInputs | None = None
    adapter_choice: torch.Tensor | None = None  # where the layers read each token's adapter, if they are mixed


class FusedRunner(ModelRunner):
    holds_weights = True
    beats_compilers = True

    def __init__(self, decoder: Decoder, card: Card) -> None:
        self.decoder = decoder
        table = decoder.embedding.table
        pieces = list(pieces_of(decoder))
        self.launch = Launch(card, pieces, table.dtype)
        self.doras = [piece for piece in pieces if isinstance(piece, Dora)]
        self.checks_drafts = not any(isinstance(piece, DeltaNet) for piece in pieces)  # A state cannot go back.
        kv_heads = max(heads.kv_heads for heads in self.launch.heads.values())
        self.counters = table.new_zeros(MAX_ROWS * kv_heads, dtype=torch.int32)
        self.output = table.new_empty(MAX_ROWS, table.shape[1])
        self.no_rotation = table.new_empty(1, 2, 0, dtype=torch.float32)
        self.takes_embeds = decoder.layer_inputs is None
        if decoder.embedding.positions is not None:
            self.num_positions = len(decoder.embedding.positions)

    def begin_call(self) -> None:
        for dora in self.doras:
            dora.refresh()

    def __call__(self, batch: Batch, cache: KVCache, settings: Settings | None = None) -> torch.Tensor:
        decoder, pdl = self.decoder, self.launch.card.pdl
        settings = settings or self.launch.settings(batch.shape)
        if decoder.adapter_choice is not None:
            decoder.adapter_choice[: batch.shape.num_tokens] = batch.per_token(batch.adapters)
        inputs, places = (batch.buffer, batch.token_places) if batch.embeds is None else (batch.embeds, None)
        ropes = list(decoder.ropes.values())
        hidden, found = embed(inputs, decoder.embedding, batch.positions, batch.rope_lens, ropes, places)
        rotations: dict[str | None, torch.Tensor] = {None: self.no_rotation}
        rotations.update(zip(decoder.ropes, found, strict=True))
        layer_inputs = decoder.layer_inputs(hidden, batch, settings, pdl) if decoder.layer_inputs else None
        step = Step(batch, cache, rotations, self.counters, settings, pdl, layer_inputs)
        x = Residual(hidden)
        for block in decoder.blocks:
            for layer in block:
                x = layer(x, step)
        out = self.output[: batch.shape.num_logits]
        return normalize(x.hidden, x.update, decoder.norm, out, pdl=pdl, rows=batch.logit_indices)

    def logits(self, output: torch.Tensor, settings: Settings | None = None) -> torch.Tensor:
        return self.decoder.head(
            Residual(output), None, settings or self.launch.tiles(len(output)), self.launch.card.pdl
        )

    def bucket(self, shape: Shape, spans: list[Span]) -> Shape | None:
        if shape.max_query_len == 1:
            return decode_shape(_round_up(shape.num_seqs, DECODE_ROWS), self.launch.length_for(shape))
        if shape.num_seqs == 1 and shape.num_tokens <= DRAFTS.num_tokens:
            return DRAFTS
        if shape.num_seqs <= PROMPT_ROWS and shape.num_tokens <= PROMPT_TOKENS[-1]:
            return _prompt_shape(_round_up(shape.num_tokens, PROMPT_TOKENS))
        return None

    def longer_ways(self) -> dict[int, AbstractContextManager[None]]:
        starts = {self.launch.kernels_of(decode_shape(1, 1)): 1}
        for length in self.launch.by_length:
            starts.setdefault(self.launch.kernels_of(decode_shape(1, length + 1)), length + 1)
        return {start: self.launch.as_if_at(start) for start in starts.values() if start > 1}

    def prefill_buckets(self) -> list[Shape]:
        return [DRAFTS, *map(_prompt_shape, PROMPT_TOKENS)]

    def decode_buckets(self, max_rows: int) -> list[Shape]:
        lone = [decode_shape(1, length) for length in self.launch.by_length if max_rows]
        return [DRAFTS, *lone, *(decode_shape(rows) for rows in DECODE_ROWS if rows <= max_rows)]


def decode_shape(rows: int, length: int = 0) -> Shape:
    return Shape(rows, num_seqs=rows, num_decodes=rows, num_logits=rows, max_query_len=1, max_seq_len=length)


def long_shapes() -> list[Shape]:
    """For the steps that have no CUDA graph: a prompt beside a decoding row, just past each power of two."""
    lengths = [2**power for power in range(PROMPT_TOKENS[-1].bit_length() - 1, MAX_TOKENS.bit_length())]
    return [Shape(1 + one, 2, num_decodes=1, num_logits=2, max_query_len=one, max_seq_len=0) for one in lengths]


def _prompt_shape(tokens: int) -> Shape:
    """It also serves a batch with drafts, which wants every token's logits."""
    return Shape(tokens, PROMPT_ROWS, num_decodes=0, num_logits=tokens, max_query_len=tokens, max_seq_len=0)


def _round_up(size: int, sizes: tuple[int, ...]) -> int:
    return sizes[bisect.bisect_left(sizes, size)]
