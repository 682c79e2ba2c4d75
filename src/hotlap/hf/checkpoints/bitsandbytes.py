"""bitsandbytes' 4-bit layers: NF4, and FP4, which is the same with another table."""

from typing import Any

import torch

from hotlap.errors import Unsupported
from hotlap.hf.checkpoints.views import is_class, packed_view
from hotlap.kernels.packed import NESTED_BLOCK, Nested
from hotlap.layers.packed import PackedLinear

MOST_DIFFERENCE = 0.02  # of the largest weight: more than rounding, and less than the step between two codes


def read(layer: Any, dtype: torch.dtype) -> PackedLinear | None:
    if not is_class(layer, "bitsandbytes", "Linear4bit"):
        return None
    state = getattr(layer.weight, "quant_state", None)
    if state is None or state.quant_type not in ("nf4", "fp4"):
        raise Unsupported("holds neither NF4 nor FP4 weights")
    if getattr(state, "packing_format_for_cpu", False):
        raise Unsupported("was repacked for this CPU by its first call")
    if tuple(state.shape) != (layer.out_features, layer.in_features):
        raise Unsupported("was quantised from a transposed weight")
    nested = None
    if state.nested:
        if state.state2.blocksize != NESTED_BLOCK:
            raise Unsupported(f"has its scales quantised in blocks of {state.state2.blocksize}")
        offset = torch.as_tensor(state.offset, device=layer.weight.device)
        nested = Nested(state.state2.code, state.state2.absmax, offset)
    if layer.in_features % state.blocksize:
        raise Unsupported(f"has blocks of {state.blocksize} weights that cross its rows of {layer.in_features}")
    table = state.code.to(layer.weight.device, torch.float32)
    packed = packed_view("nf4", layer.weight.data, state.absmax, state.shape, state.blocksize, 1, table, nested)
    return PackedLinear(packed, layer.bias, dtype)


def unpacks_alike(layer: Any, stand_in: PackedLinear) -> bool:
    """The library repacks weights for some devices, and a later version may do so for more."""
    from bitsandbytes.functional import dequantize_4bit

    theirs = dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    ours = stand_in.packed.dequantize(theirs.dtype)
    return theirs.shape == ours.shape and bool((theirs - ours).abs().max() <= MOST_DIFFERENCE * theirs.abs().max())
