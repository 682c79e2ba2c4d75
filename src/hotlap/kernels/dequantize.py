"""Turns weights of one byte into float32. A GPU's general conversion is slower than its memory."""

import torch
import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

FORMATS = {torch.int8: "int8", torch.float8_e4m3fn: "fp8"}

# Each byte, offset by 128, becomes the low bits of the float 2**23.
_BYTES_INTO_FLOATS = tl.constexpr(
    "{ .reg .b32 b; xor.b32 b, $4, 0x80808080;"
    + "".join(f" prmt.b32 ${i}, b, 0x4B000000, 0x765{i};" for i in range(4))
    + " }"
)
_BYTES_INTO_SUBNORMALS = tl.constexpr(_BYTES_INTO_FLOATS.value.replace("0x4B000000", "0"))


@triton.jit
def dequantize(tile, FORMAT: tl.constexpr, SUBNORMAL: tl.constexpr = False):
    """With a format, `tile` holds its bytes as int8.

    SUBNORMAL, which is only for int8, gives (weight + 128) * 2 ** -149, which saves a subtraction for each weight.
    """
    if SUBNORMAL and cuda_capability_geq(8):
        wide = tl.inline_asm_elementwise(_BYTES_INTO_SUBNORMALS, "=r,=r,=r,=r,r", [tile], tl.float32, True, 4)
    elif SUBNORMAL:
        wide = (tile.to(tl.int32) + 128).to(tl.float32, bitcast=True)
    elif FORMAT == "int8" and cuda_capability_geq(8):
        wide = tl.inline_asm_elementwise(_BYTES_INTO_FLOATS, "=r,=r,=r,=r,r", [tile], tl.float32, True, 4) - 8388736.0
    elif FORMAT == "fp8" and cuda_capability_geq(8, 9):
        wide = tile.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
    elif FORMAT == "fp8":  # Older cards lack the type. Its bits fit a float16's, whose exponent is biased by 8 more.
        wide = ((tile.to(tl.int16) << 7) & -0x4080).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    else:
        wide = tile.to(tl.float32)
    return wide
