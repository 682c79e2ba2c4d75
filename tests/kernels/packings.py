"""Random weights in every packing."""

import torch

from hotlap.kernels.packed import NESTED_BLOCK, WEIGHTS_PER_WORD, Nested, Packed
from tests.models import DEVICE

# The format, the group and the rows of a block.
PACKINGS = {
    "int4": ("int4", 32, 1),
    "int4-96": ("int4", 96, 1),
    "uint4": ("uint4", 64, 1),
    "nf4": ("nf4", 64, 1),
    "nf4-nested": ("nf4", 64, 1),
    "mxfp4": ("mxfp4", 32, 1),
    "fp8": ("fp8", 128, 16),
}
CHECKPOINTS = PACKINGS | {"fp8-blocks": ("fp8", 128, 128)}
TYPICAL_CODE = {"int4": 4, "uint4": 6, "nf4": 1, "mxfp4": 3, "fp8": 100}


def random_packed(name, *shape, device=DEVICE):
    """Its results are near unit size."""
    kind, group, block_rows = CHECKPOINTS[name]
    *stack, outputs, inputs = shape
    with torch.device(device):
        raw = torch.randint(256, (*stack, outputs, inputs * 4 // WEIGHTS_PER_WORD[kind]), dtype=torch.uint8)
        if kind == "fp8":
            raw = torch.where(raw % 128 == 127, 0, raw)  # NaN
        size = 1 / TYPICAL_CODE[kind] / inputs**0.5
        scales = (torch.rand(*stack, -(-outputs // block_rows), -(-inputs // group)) + 0.5) * size
        nested = None
        if kind == "int4":
            scales = (scales * torch.randn_like(scales).sign()).bfloat16()
        elif kind == "mxfp4":
            scales = (scales.log2() + 127).to(torch.uint8)
        elif name == "nf4-nested":
            outer = (torch.rand(-(-scales.numel() // NESTED_BLOCK)) + 0.5) * size
            nested = Nested(torch.rand(256) - 0.5, outer, torch.tensor(size))
            scales = torch.randint(256, scales.shape, dtype=torch.uint8)
        table = torch.randn(16) if kind == "nf4" else None
        zeros = None
        if kind == "uint4":
            zeros = torch.randint(-(2**31), 2**31, (-(-outputs // 8), scales.shape[-1]), dtype=torch.int32)
    return Packed(kind, raw.view(torch.int32), scales, group, block_rows, table, nested, zeros)
