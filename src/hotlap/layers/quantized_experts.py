"""The experts of a mixture with one byte per weight, in the formats of `QuantizedLinear`."""

import torch
from torch import nn

from hotlap.kernels.activation import Activation
from hotlap.kernels.experts import Experts, Stack
from hotlap.layers.quantized import FORMATS, quantize

CHUNK_WEIGHTS = 2**24


class QuantizedStack(nn.Module):
    """One projection of all experts, as [experts, outputs, inputs] whatever the layout of its source."""

    def __init__(self, stack: Stack, name: str) -> None:
        super().__init__()
        self.format = FORMATS[name][0]
        weight = stack.weight.detach()
        num_experts, outputs, inputs = weight.shape
        codes = weight.new_empty(weight.shape, dtype=self.format)
        scale = weight.new_empty(num_experts, outputs, dtype=torch.float32)
        num_rows = max(1, CHUNK_WEIGHTS // inputs)
        at_once = max(1, num_rows // outputs)
        for expert in range(0, num_experts, at_once):
            for row in range(0, outputs, num_rows):
                chunk = slice(expert, expert + at_once), slice(row, row + num_rows)
                codes[chunk], scale[chunk] = quantize(weight[chunk], name)
        # As integers, the codes of all experts are not copied into a higher precision along with the layer.
        self.codes = nn.Parameter(codes.view(torch.int8), requires_grad=False)
        self.scale = nn.Parameter(scale, requires_grad=False)
        self.bias = stack.bias

    @property
    def stack(self) -> Stack:
        return Stack(self.codes.view(self.format), self.bias, self.scale)

    def forward(self, x: torch.Tensor, expert: int | torch.Tensor) -> torch.Tensor:
        """`expert` is that of all rows of `x`, or holds one for each."""
        weight = (self.codes[expert].view(self.format).float() * self.scale[expert][..., None]).to(x.dtype)
        y = x @ weight.T if isinstance(expert, int) else (weight.float() * x[:, None]).sum(2).to(x.dtype)
        return y if self.bias is None else y + self.bias[expert]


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
        if torch.compiler.is_compiling():  # A compiler cannot follow the routes, but it makes no copy for each pair.
            output = self._through(hidden.repeat_interleave(indices.shape[1], 0), indices.flatten())
            return (output.unflatten(0, indices.shape) * weights[..., None]).sum(1).to(hidden.dtype)
        result = torch.zeros_like(hidden)
        for expert in indices.unique().tolist():
            token, slot = torch.where(indices == expert)
            output = self._through(hidden[token], expert)
            result.index_add_(0, token, (output * weights[token, slot, None]).to(result.dtype))
        return result

    def _through(self, x: torch.Tensor, expert: int | torch.Tensor) -> torch.Tensor:
        both = self.gate_up(x, expert)
        gate, up = (both[:, ::2], both[:, 1::2]) if self.interleaved else both.chunk(2, dim=1)
        return self.down(_gate(gate, up, self.activation), expert)  # type: ignore[no-any-return]


def _gate(gate: torch.Tensor, up: torch.Tensor, activation: Activation) -> torch.Tensor:
    name, limit, slope = activation
    if name == "clamped_silu":
        gate = gate.clamp(max=limit)
        return gate * torch.sigmoid(gate * slope) * (up.clamp(-limit, limit) + 1)
    if name == "silu":
        return nn.functional.silu(gate) * up
    return nn.functional.gelu(gate, approximate={"gelu": "none", "gelu_tanh": "tanh"}[name]) * up
