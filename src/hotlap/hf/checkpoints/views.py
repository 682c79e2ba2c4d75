"""What the readers share. Their errors continue a sentence that starts with the layer's path."""

from typing import Any

import torch

from hotlap.errors import Unsupported
from hotlap.kernels.packed import WEIGHTS_PER_WORD, WORDS_PER_LOAD, Nested, Packed
from hotlap.torch_compat import KeepsCodes

EVERY_ROW = 2**30  # as the rows of a block
_SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class NotAsStored(Unsupported):
    """The format is known, but the library has changed the weights that it loaded."""


class KeptPacked(KeepsCodes):
    """A layer of the model itself that holds a checkpoint's codes and scales."""

    compute_dtype = torch.float32  # PEFT gives it to adapters. They would otherwise get the dtype of FP8 codes.


def is_class(layer: Any, package: str, *names: str) -> bool:
    return type(layer).__module__.partition(".")[0] == package and type(layer).__name__ in names


def packed_view(
    kind: str,
    codes: torch.Tensor,
    scales: torch.Tensor,
    shape: tuple[int, ...],
    group: int,
    block_rows: int = 1,
    table: torch.Tensor | None = None,
    nested: Nested | None = None,
    zeros: torch.Tensor | None = None,
) -> Packed:
    """`codes` and `scales` may have any shape that holds them row by row."""
    *stack, outputs, inputs = shape
    load = WORDS_PER_LOAD * WEIGHTS_PER_WORD[kind]
    if inputs % load or group % load:
        raise Unsupported(f"has rows of {inputs} weights in groups of {group}, and both must be multiples of {load}")
    if stack and outputs % block_rows:
        raise Unsupported(f"has experts of {outputs} rows, which is no whole number of blocks")
    if scales.dtype not in ((torch.uint8,) if nested or kind == "mxfp4" else _SCALE_DTYPES):
        raise Unsupported(f"has scales in {scales.dtype}")
    words = torch.Size((*stack, outputs, inputs // WEIGHTS_PER_WORD[kind]))
    blocks = torch.Size((*stack, -(-outputs // block_rows), -(-inputs // group)))
    if (codes.nbytes, scales.numel()) != (4 * words.numel(), blocks.numel()):
        raise Unsupported(f"has codes {list(codes.shape)} and scales {list(scales.shape)} for a weight {list(shape)}")
    if not (codes.is_contiguous() and scales.is_contiguous()) or codes.storage_offset() * codes.itemsize % 4:
        raise Unsupported("has weights that are not contiguous and aligned")
    if zeros is not None:
        wanted = torch.int32, (-(-outputs // WEIGHTS_PER_WORD[kind]), blocks[-1])
        if (zeros.dtype, zeros.shape) != wanted or not zeros.is_contiguous():
            raise Unsupported(f"has zero points {list(zeros.shape)} in {zeros.dtype} for a weight {list(shape)}")
    codes = codes.detach().view(-1).view(torch.int32).view(words)
    return Packed(kind, codes, scales.detach().view(blocks), group, block_rows, table, nested, zeros)
