"""AWQ's 4 bits with zero points. `loading.py` brings the layer.

A word of the file holds eight outputs, and the kernels need eight inputs. So the layer repacks them, and its state
dict packs them back.
"""

from typing import Any

import torch
from torch import nn

from hotlap.hf.checkpoints.grouped import PER_WORD, GroupedLinear
from hotlap.hf.checkpoints.views import packed_view
from hotlap.kernels.packed import Packed, nibbles_of, words_of


class AwqLinear(GroupedLinear):
    def __init__(self, dense: nn.Linear, config: Any) -> None:
        super().__init__(dense, config, (dense.in_features, dense.out_features // PER_WORD))

    def arrange(self) -> None:
        for name, convert in _FROM_FILE.items():
            tensor = self.get_parameter(name)
            tensor.data = convert(tensor.data)
        self.register_state_dict_post_hook(_write)
        self.register_load_state_dict_pre_hook(_read)

    def packed(self) -> Packed:
        shape = self.out_features, self.in_features
        return packed_view("uint4", self.qweight, self.scales.T, shape, self.group, zeros=self.qzeros)


def variant_of(stored: dict[str, Any]) -> str | None:
    """What in a checkpoint's `quantization_config` is not known, if anything."""
    known = {"bits": 4, "zero_point": True, "desc_act": False, "lm_head": False, "pack_dtype": "int32"}
    unknown = [key for key, value in known.items() if stored.get(key, value) != value]
    unknown += [key for key in ("version", "format") if (stored.get(key) or "gemm").lower() != "gemm"]
    if stored.get("backend") == "llm-awq":
        unknown.append("backend")
    if stored.get("dynamic"):
        unknown.append("dynamic")
    return f"{unknown[0]}={stored[unknown[0]]}" if unknown else None


def _codes_in(stored: torch.Tensor) -> torch.Tensor:
    """A word of the file has its four even outputs first, and then the odd ones."""
    return nibbles_of(stored).unflatten(1, (-1, 2, 4)).mT.flatten(1)


def _stored(codes: torch.Tensor) -> torch.Tensor:
    return words_of(codes.unflatten(1, (-1, 4, 2)).mT.flatten(1))


_FROM_FILE = {
    "qweight": lambda stored: words_of(_codes_in(stored).T),
    "qzeros": lambda stored: words_of(_codes_in(stored)).T.contiguous(),
    "scales": lambda stored: stored.T.contiguous().T,
}
_TO_FILE = {
    "qweight": lambda words: _stored(nibbles_of(words).T),
    "qzeros": lambda zeros: _stored(nibbles_of(zeros.T)),
}


def _write(_: nn.Module, state: dict[str, Any], prefix: str, __: Any) -> None:
    """The copies go to the CPU, because the device may have no room for them."""
    for name, convert in _TO_FILE.items():
        state[prefix + name] = convert(state[prefix + name]).cpu()


def _read(_: nn.Module, state: dict[str, Any], prefix: str, *__: Any) -> None:
    for name, convert in _FROM_FILE.items():
        if prefix + name in state:
            state[prefix + name] = convert(state[prefix + name])
