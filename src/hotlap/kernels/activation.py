"""The functions that a linear layer's kernel can apply to its results."""

from typing import NamedTuple

import triton
import triton.language as tl


class Activation(NamedTuple):
    """`name` is "identity", "silu", "gelu", "gelu_tanh", "soft_cap" or, only as a gate, "clamped_silu"."""

    name: str = "identity"
    limit: float = 0.0  # of a soft cap or a clamp
    slope: float = 1.0  # inside the sigmoid of "clamped_silu"

    @property
    def constants(self) -> dict[str, str | float]:
        return {"ACTIVATION": self.name, "LIMIT": self.limit, "SLOPE": self.slope}


IDENTITY = Activation()


@triton.jit
def soft_cap(x, LIMIT: tl.constexpr):
    """LIMIT * tanh(x / LIMIT). The GPU's own tanh has only 11 bits."""
    return (2.0 * tl.sigmoid(x * (2.0 / LIMIT)) - 1.0) * LIMIT


@triton.jit
def activate(x, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr):
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.70710678)
    elif ACTIVATION == "gelu_tanh":
        x *= tl.sigmoid(1.59576912 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "soft_cap":
        x = soft_cap(x, LIMIT)
    else:
        tl.static_assert(ACTIVATION == "identity")
    return x


@triton.jit
def gate(x, up, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, SLOPE: tl.constexpr):
    if ACTIVATION == "clamped_silu":
        x = tl.where(x > LIMIT, LIMIT, x)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        x *= tl.sigmoid(x * SLOPE) * (up + 1.0)
    else:
        x = activate(x, ACTIVATION, LIMIT) * up
    return x
