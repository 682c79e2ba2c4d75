"""Loads the checkpoints that transformers would unpack or rearrange, and keeps their tensors as they are stored.

FP8, GPTQ and MXFP4 go through transformers' registry of quantisers. Afterwards the config names their own method again.
"""

import contextlib
import copy
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear
from transformers.quantizers import (
    AutoQuantizationConfig,
    HfQuantizer,
    register_quantization_config,
    register_quantizer,
)
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils.quantization_config import QuantizationConfigMixin

from hotlap.errors import Unsupported
from hotlap.hf.checkpoints import compressed_tensors, fp8, gptq, method_of, runnable
from hotlap.hf.checkpoints.mxfp4 import Mxfp4Experts
from hotlap.hf.checkpoints.views import is_class
from hotlap.hf.experts import experts_of

log = logging.getLogger("hotlap")

_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)
_FP8_UNITS = (8, 9)  # From this compute capability on, transformers keeps FP8 itself.


def from_pretrained(auto_class: Any, name: Any, **options: Any) -> Any:
    """A variant that is not known is loaded as transformers loads it, and `tune` names it."""
    config = options.get("config")
    if config is None:
        config = AutoConfig.from_pretrained(name, **{key: options[key] for key in _HUB_OPTIONS if key in options})
    stored = getattr(config, "quantization_config", None)
    if "quantization_config" not in options and isinstance(stored, dict) and _needs_keeping(config, stored):
        try:
            return auto_class.from_pretrained(name, **_keeping(config, options))
        except Unsupported as reason:
            log.warning("hotlap leaves this checkpoint to transformers, because %s.", reason)
    model = auto_class.from_pretrained(name, **options)
    if method_of(model) == "compressed-tensors":
        with contextlib.suppress(Unsupported):
            runnable(model)
            compressed_tensors.keep_packed(model)
    return model


def _keeping(config: Any, options: dict[str, Any]) -> dict[str, Any]:
    """The options for one of the quantisers here. Beside a config, transformers takes no options that change it."""
    config = copy.deepcopy(config)
    stored = config.quantization_config
    config.quantization_config = {"quant_method": f"hotlap-{stored['quant_method']}", "stored": stored}
    fields = config.to_dict().keys() - {"dtype"}
    config.update({key: value for key, value in options.items() if key in fields})
    return {key: value for key, value in options.items() if key not in fields} | {"config": config}


def _needs_keeping(config: Any, stored: dict[str, Any]) -> bool:
    if stored.get("quant_method") == "fp8":
        return not (torch.cuda.is_available() and torch.cuda.get_device_capability() >= _FP8_UNITS)
    if stored.get("quant_method") == "mxfp4":
        return config.model_type == "gpt_oss"  # type: ignore[no-any-return]
    return stored.get("quant_method") == "gptq"


@register_quantization_config("hotlap-fp8")
@register_quantization_config("hotlap-gptq")
@register_quantization_config("hotlap-mxfp4")
class Keep(QuantizationConfigMixin):
    def __init__(self, quant_method: str, stored: dict[str, Any]) -> None:
        self.quant_method = quant_method
        self.stored = stored


class Keeping(HfQuantizer):
    is_trainable = True

    def __init__(self, keep: Keep, **options: Any) -> None:
        super().__init__(AutoQuantizationConfig.from_dict(keep.stored), **options)

    def is_serializable(self) -> bool:
        return True


@register_quantizer("hotlap-gptq")
class KeepingGptq(Keeping):
    def __init__(self, keep: Keep, **options: Any) -> None:
        if variant := gptq.variant_of(keep.stored):
            raise Unsupported(f"it is GPTQ with {variant}")
        super().__init__(keep, **options)

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        """GPTQ packs every matrix in the text model's blocks."""
        blocks = getattr(model.get_decoder(), "layers", None)
        if blocks is None or experts_of(model):
            raise Unsupported(f"it is GPTQ of a {model.config.model_type} model")
        for path, layer in list(blocks.named_modules()):
            if type(layer) is nn.Linear:
                blocks.set_submodule(path, gptq.GptqLinear(layer, self.quantization_config.group_size))

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        for path, layer in model.named_modules():
            if isinstance(layer, gptq.GptqLinear):
                with _named(path):
                    layer.arrange(gptq.MIDDLE_ZEROS[self.quantization_config.format])
        return model


@register_quantizer("hotlap-mxfp4")
class KeepingMxfp4(Keeping):
    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        left_dense = self.quantization_config.modules_to_not_convert
        for path, layer in list(model.named_modules()):
            if is_class(layer, "transformers", "GptOssExperts") and should_convert_module(path, left_dense):
                model.set_submodule(path, Mxfp4Experts(layer))


class UnpackingFP8Linear(FP8Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return fp8.linear(self, x.dtype)(x)  # type: ignore[no-any-return]


class UnpackingFP8Experts(FP8Experts):
    def forward(self, hidden: torch.Tensor, indices: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return fp8.experts(self)(hidden, indices, weights)  # type: ignore[no-any-return]


@register_quantizer("hotlap-fp8")
class KeepingFP8(FineGrainedFP8HfQuantizer):
    def __init__(self, keep: Keep, **options: Any) -> None:
        super().__init__(AutoQuantizationConfig.from_dict(keep.stored), **options)

    def validate_environment(self, *_: Any, **__: Any) -> None:
        """The layers need no FP8 unit."""

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        super()._process_model_before_weight_loading(model, **options)
        for path, layer in model.named_modules():
            with _named(path):
                _make_unpacking(layer, model.dtype)


def _make_unpacking(layer: nn.Module, dtype: torch.dtype) -> None:
    if fp8.read(layer, dtype) is not None:
        layer.__class__ = UnpackingFP8Linear if isinstance(layer, FP8Linear) else UnpackingFP8Experts
    elif isinstance(layer, FP8Linear):
        raise Unsupported(f"is an {type(layer).__name__}")


@contextlib.contextmanager
def _named(path: str) -> Iterator[None]:
    try:
        yield
    except Unsupported as reason:
        raise Unsupported(f"{path} {reason}") from None
