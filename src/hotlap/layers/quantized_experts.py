"""The experts of a mixture in the formats of `QuantizedLinear`, or in a checkpoint's own."""

import torch
from torch import nn

from hotlap.kernels.activation import Activation
from hotlap.kernels.experts import Experts, Stack
from hotlap.kernels.packed import Packed
from hotlap.layers.packed import PackedWeight
from hotlap.layers.quantized import GROUP, fitting_format, quantize
from hotlap.torch_compat import KeepsCodes


class QuantizedStack(KeepsCodes):
    """One projection of all experts, as [experts, outputs, inputs] whatever the layout of its source."""

    like: torch.Tensor

    def __init__(self, stack: Stack, name: str) -> None:
        super().__init__()
        assert isinstance(stack.weight, torch.Tensor)
        self.format = fitting_format(name, stack.weight.shape[2])
        codes, scales = zip(*(quantize(weight, self.format) for weight in stack.weight), strict=True)
        if self.format == "fp8":  # As integers, they are not copied into a higher precision along with the layer.
            codes = tuple(one.view(torch.int8) for one in codes)
        self.codes = nn.Parameter(torch.stack(codes), requires_grad=False)
        self.scale = nn.Parameter(torch.stack(scales), requires_grad=False)
        self.bias = stack.bias
        self.register_buffer("like", stack.weight.new_empty(0))  # It follows the layer into another dtype.

    @property
    def stack(self) -> Stack:
        if self.format == "int4":
            return Stack(Packed("int4", self.codes, self.scale, GROUP), self.bias)
        return Stack(
            self.codes.view(torch.float8_e4m3fn) if self.format == "fp8" else self.codes, self.bias, self.scale
        )


class PackedStack(PackedWeight):
    def __init__(self, stack: Stack) -> None:
        assert isinstance(stack.weight, Packed)
        super().__init__(stack.weight)
        self.bias = stack.bias

    @property
    def stack(self) -> Stack:
        return Stack(self.packed, self.bias)


def expert_weight(stack: Stack, expert: int | torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Dequantised: [outputs, inputs], or one such matrix for each of several experts."""
    if isinstance(stack.weight, Packed):
        return stack.weight[expert].dequantize(dtype)
    assert stack.scale is not None
    codes = stack.weight.view(torch.int8)[expert].view(stack.weight.dtype)
    return (codes.float() * stack.scale[expert][..., None]).to(dtype)


def _project(x: torch.Tensor, stack: Stack, expert: int | torch.Tensor) -> torch.Tensor:
    """`expert` is that of all rows of `x`, or holds one for each."""
    weight = expert_weight(stack, expert, x.dtype)
    y = x @ weight.T if isinstance(expert, int) else (weight.float() * x[:, None]).sum(2).to(x.dtype)
    return y if stack.bias is None else y + stack.bias[expert].to(y.dtype)


class StandInExperts(nn.Module):
    """Stands in for one of transformers' Experts modules. It computes in the precision of its input."""

    def __init__(
        self, gate_up: QuantizedStack | PackedStack, down: QuantizedStack | PackedStack, experts: Experts
    ) -> None:
        super().__init__()
        self.gate_up = gate_up
        self.down = down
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
        both = _project(x, self.gate_up.stack, expert)
        gate, up = (both[:, ::2], both[:, 1::2]) if self.interleaved else both.chunk(2, dim=1)
        return _project(_gate(gate, up, self.activation), self.down.stack, expert)


class QuantizedExperts(StandInExperts):
    def __init__(self, experts: Experts, name: str) -> None:
        super().__init__(QuantizedStack(experts.gate_up, name), QuantizedStack(experts.down, name), experts)


class PackedExperts(StandInExperts):
    """Over the same tensors as `experts`."""

    def __init__(self, experts: Experts) -> None:
        super().__init__(PackedStack(experts.gate_up), PackedStack(experts.down), experts)


def _gate(gate: torch.Tensor, up: torch.Tensor, activation: Activation) -> torch.Tensor:
    name, limit, slope = activation
    if name == "clamped_silu":
        gate = gate.clamp(max=limit)
        return gate * torch.sigmoid(gate * slope) * (up.clamp(-limit, limit) + 1)
    if name == "silu":
        return nn.functional.silu(gate) * up
    return nn.functional.gelu(gate, approximate={"gelu": "none", "gelu_tanh": "tanh"}[name]) * up
