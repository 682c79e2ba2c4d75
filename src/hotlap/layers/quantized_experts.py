"""The experts of a mixture with one byte per weight, in the formats of `QuantizedLinear`."""

import torch
from torch import nn

from hotlap.kernels.activation import Activation
from hotlap.kernels.experts import Experts, Stack
from hotlap.layers.quantized import FORMATS

CHUNK_WEIGHTS = 2**24


class QuantizedStack(nn.Module):
    """One projection of all experts, as [experts, outputs, inputs] whatever the layout of its source."""

    def __init__(self, stack: Stack, name: str) -> None:
        super().__init__()
        self.format, largest = FORMATS[name]
        weight = stack.weight.detach()
        num_experts, outputs, inputs = weight.shape
        codes = weight.new_empty(weight.shape, dtype=self.format)
        scale = weight.new_empty(num_experts, outputs, dtype=torch.float32)
        num_rows = max(1, CHUNK_WEIGHTS // inputs)
        at_once = max(1, num_rows // outputs)
        for expert in range(0, num_experts, at_once):
            for row in range(0, outputs, num_rows):
                chunk = slice(expert, expert + at_once), slice(row, row + num_rows)
                codes[chunk], scale[chunk] = _quantize(weight[chunk].float(), self.format, largest)
        # As integers, the codes of all experts are not copied into a higher precision along with the layer.
        self.codes = nn.Parameter(codes.view(torch.int8), requires_grad=False)
        self.scale = nn.Parameter(scale, requires_grad=False)
        self.bias = stack.bias

    @property
    def stack(self) -> Stack:
        return Stack(self.codes.view(self.format), self.bias, self.scale)

    def forward(self, x: torch.Tensor, expert: int) -> torch.Tensor:
        weight = self.codes[expert].view(self.format).float() * self.scale[expert, :, None]
        bias = None if self.bias is None else self.bias[expert]
        return nn.functional.linear(x, weight.to(x.dtype), bias)


class QuantizedExperts(nn.Module):
    """Stands in for one of transformers' Experts modules. It computes in the precision of its input."""

    def __init__(self, experts: Experts, name: str) -> None:
        super().__init__()
        self.gate_up = QuantizedStack(experts.gate_up, name)
        self.down = QuantizedStack(experts.down, name)
        self.activation = experts.activation
        self.interleaved = experts.interleaved
        self.eval()

    @property
    def experts(self) -> Experts:
        return Experts(self.gate_up.stack, self.down.stack, self.activation, self.interleaved)

    def forward(self, hidden: torch.Tensor, indices: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        result = torch.zeros_like(hidden)
        for expert in indices.unique().tolist():
            token, slot = torch.where(indices == expert)
            both = self.gate_up(hidden[token], expert)
            gate, up = (both[:, ::2], both[:, 1::2]) if self.interleaved else both.chunk(2, dim=1)
            output = self.down(_gate(gate, up, self.activation), expert)
            result.index_add_(0, token, (output * weights[token, slot, None]).to(result.dtype))
        return result


def _quantize(wide: torch.Tensor, dtype: torch.dtype, largest: float) -> tuple[torch.Tensor, torch.Tensor]:
    scale = (wide.abs().amax(-1) / largest).clamp(min=torch.finfo(torch.float32).tiny)
    scaled = wide / scale[..., None]
    codes = scaled.clamp(-largest, largest) if dtype.is_floating_point else scaled.round().clamp(-128, 127)
    return codes.to(dtype), scale


def _gate(gate: torch.Tensor, up: torch.Tensor, activation: Activation) -> torch.Tensor:
    name, limit, slope = activation
    if name == "clamped_silu":
        gate = gate.clamp(max=limit)
        return gate * torch.sigmoid(gate * slope) * (up.clamp(-limit, limit) + 1)
    if name == "silu":
        return nn.functional.silu(gate) * up
    return nn.functional.gelu(gate, approximate={"gelu": "none", "gelu_tanh": "tanh"}[name]) * up
