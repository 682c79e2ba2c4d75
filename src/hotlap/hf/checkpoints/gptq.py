"""GPTQ's symmetric 4 bits, which are the transpose of hotlap's int4. `loading.py` brings the layer."""

from typing import Any

import torch
from torch import nn

from hotlap.errors import Unsupported
from hotlap.hf.checkpoints.grouped import PER_WORD, GroupedLinear, blank
from hotlap.hf.checkpoints.views import packed_view
from hotlap.kernels.packed import Packed

# By `checkpoint_format`: a byte with two zero points of 8. The first version stores them less one.
MIDDLE_ZEROS = {"gptq": 0x77, "gptq_v2": 0x88}


class GptqLinear(GroupedLinear):
    def __init__(self, dense: nn.Linear, config: Any) -> None:
        super().__init__(dense, config, (dense.in_features // PER_WORD, dense.out_features))
        self.g_idx = blank(dense, torch.int32, dense.in_features)
        self.middle_zeros = MIDDLE_ZEROS[config.format]

    def arrange(self) -> None:
        """The shapes stay, and each output's weights become neighbours in memory."""
        in_order = torch.arange(self.in_features, device=self.g_idx.device) // self.group
        if not (self.qzeros.view(torch.uint8) == self.middle_zeros).all() or not (self.g_idx == in_order).all():
            raise Unsupported("has zero points, or groups in activation order")
        for tensor in (self.qweight, self.scales):
            tensor.data = tensor.data.T.contiguous().T
        self.register_load_state_dict_pre_hook(_read)

    def packed(self) -> Packed:
        return packed_view("int4", self.qweight.T, self.scales.T, (self.out_features, self.in_features), self.group)


def variant_of(stored: dict[str, Any]) -> str | None:
    """What in a checkpoint's `quantization_config` is not known, if anything."""
    known = {"bits": 4, "sym": True, "desc_act": False, "lm_head": False, "pack_dtype": "int32"}
    unknown = [key for key, value in known.items() if stored.get(key, value) != value]
    unknown += [key for key in ("dynamic", "modules_in_block_to_quantize") if stored.get(key)]
    unknown += [key for key in ("checkpoint_format", "format") if stored.get(key, "gptq") not in MIDDLE_ZEROS]
    return f"{unknown[0]}={stored[unknown[0]]}" if unknown else None


def _read(_: nn.Module, state: dict[str, Any], prefix: str, *__: Any) -> None:
    """With `assign=True`, the layer takes the tensors as they are."""
    for key in state.keys() & {prefix + "qweight", prefix + "scales"}:
        state[key] = state[key].T.contiguous().T
