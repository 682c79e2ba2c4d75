"""Turns a decoder with the active adapter into one where each token has its own."""

from dataclasses import replace
from typing import Any

import torch

from hotlap.engine.batch import MAX_ROWS, MAX_TOKENS
from hotlap.errors import Unsupported
from hotlap.kernels.low_rank import LowRank
from hotlap.kernels.mixed_low_rank import MixedLowRank
from hotlap.layers.base import changed_pieces, pieces_of
from hotlap.layers.decoder import Decoder
from hotlap.layers.linear import Linear
from hotlap.models import lora


def with_mixed_adapters(decoder: Decoder, model: Any, names: list[str]) -> Decoder:
    """A token's choice is a place in `names`."""
    served = {source for one in pieces_of(decoder.blocks) if isinstance(one, Linear) for source in one.sources}
    for path, module in model.named_modules():
        if lora.is_pefts(module) and not (module in served and lora.is_lora(module)):
            raise Unsupported(f"it mixes only LoRA on the layers' projections, and not what PEFT has put at {path}")
    choice = torch.zeros(MAX_TOKENS + MAX_ROWS, dtype=torch.int32, device=model.device)

    def mixed(piece: Any) -> Any:
        if not isinstance(piece, Linear) or not any(map(lora.is_lora, piece.sources)):
            return piece
        adapters = [[_adapter(source, name) for source in piece.sources] for name in names]
        if len({weight.dtype for each in adapters for one in each if one for weight in one[:2]}) > 1:
            raise Unsupported("the adapters differ in their dtype")
        projections = [one._replace(adapter=None) for one in piece.projections]
        sizes = list(map(len, piece.weights))
        found = MixedLowRank.of(choice, adapters, sizes) if any(map(any, adapters)) else None
        return replace(piece, projections=projections, mixed=found)

    return replace(decoder, blocks=changed_pieces(decoder.blocks, mixed), adapter_choice=choice)


def _adapter(layer: Any, name: str) -> LowRank | None:
    if not lora.is_lora(layer) or name not in layer.lora_A:
        return None
    if name in layer.lora_variant:
        raise Unsupported(f"it mixes only plain LoRA, which {name!r} is not")
    return lora.low_rank(layer, name)
