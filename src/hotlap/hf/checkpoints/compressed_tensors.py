"""compressed-tensors' layers: 4-bit integers, and FP8 with a scale for each tensor, row, group or block."""

from typing import Any

import torch
from torch import nn

from hotlap.errors import Unsupported
from hotlap.guard.origin import module_of
from hotlap.hf.checkpoints.views import EVERY_ROW, KeptPacked, NotAsStored, packed_view
from hotlap.layers.packed import PackedLinear

_FORMATS = {"int4": "int4", "asymmetric int4": "uint4", "float8": "fp8"}


class UnpackingLinear(nn.Linear, KeptPacked):
    @property
    def weight(self) -> Any:  # type: ignore[override]
        """The codes, because PEFT looks for one. It would merge an adapter into a dequantised copy, and lose it."""
        return self._parameters["weight_packed" if "weight_packed" in self._parameters else "weight"]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        stand_in = read(self, x.dtype)
        assert stand_in is not None
        return stand_in.forward(x)


def keep_packed(model: Any) -> None:
    """Let its layers dequantise their weights at each call, and not once and for all."""
    model.hf_quantizer.compressor.remove_decompression_hook(model)
    for layer in model.modules():
        if read(layer, model.dtype) is not None:
            vars(layer).pop("forward", None)
            layer.__class__ = UnpackingLinear


def is_decompressing_hook(hook: Any) -> bool:
    """At the model's first call, it would replace every packed weight by a dense one."""
    return _is_librarys(hook) and getattr(hook, "__name__", "") == "ct_decompress_hook"


def has_own_forward(layer: nn.Module) -> bool:
    return _is_librarys(getattr(vars(layer).get("forward"), "__func__", None))


def read(layer: Any, dtype: torch.dtype) -> PackedLinear | None:
    scheme = vars(layer).get("quantization_scheme")
    if scheme is None:
        return None
    if (
        type(layer) not in (nn.Linear, UnpackingLinear)
        or scheme.weights is None
        or scheme.output_activations is not None
    ):
        raise Unsupported("has other tensors quantised than a linear layer's weights and inputs")
    kind = _format(scheme)
    status = _plain(layer.quantization_status)
    if status == "decompressed":
        raise NotAsStored("was unpacked by compressed-tensors at a call of the stock code")
    if status != "compressed":
        raise Unsupported(f"is {status}, and not yet compressed")
    if getattr(layer, "weight_g_idx", None) is not None:
        raise Unsupported("has its groups in activation order")
    codes = getattr(layer, "weight" if kind == "fp8" else "weight_packed", None)
    if codes is None or codes.dtype != (torch.float8_e4m3fn if kind == "fp8" else torch.int32):
        raise Unsupported(f"is stored as {_plain(scheme.format)}")
    block_rows, group = _block(scheme.weights, layer.in_features)
    shape = layer.out_features, layer.in_features
    zeros = layer.weight_zero_point if kind == "uint4" else None
    packed = packed_view(kind, codes, layer.weight_scale, shape, group, block_rows, zeros=zeros)
    return PackedLinear(packed, layer.bias, dtype)


def _format(scheme: Any) -> str:
    """The rounding of inputs to FP8 is left out, which only brings the results closer to the original model's."""
    kind = ("" if scheme.weights.symmetric else "asymmetric ") + _number_type(scheme.weights)
    if kind not in _FORMATS:
        raise Unsupported(f"has {kind} weights")
    if scheme.input_activations is not None and (inputs := _number_type(scheme.input_activations)) != "float8":
        raise Unsupported(f"rounds its inputs to {inputs}")
    return _FORMATS[kind]


def _block(weights: Any, inputs: int) -> tuple[int, int]:
    """The rows and the columns that share a scale."""
    strategy = _plain(weights.strategy)
    if strategy == "block":
        return weights.block_structure[0], weights.block_structure[1]
    if strategy == "group":
        return 1, weights.group_size
    if strategy not in ("tensor", "channel"):
        raise Unsupported(f"has a scale for each {strategy}")
    return EVERY_ROW if strategy == "tensor" else 1, inputs


def _number_type(arguments: Any) -> str:
    return f"{_plain(arguments.type)}{arguments.num_bits}"


def _plain(choice: Any) -> str:
    return str(getattr(choice, "value", choice))


def _is_librarys(function: Any) -> bool:
    return module_of(function).partition(".")[0] == "compressed_tensors"
