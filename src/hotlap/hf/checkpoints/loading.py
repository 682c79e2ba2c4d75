"""Loads the checkpoints that transformers would unpack or rearrange, and keeps their tensors as they are stored.

AWQ, FP8, GPTQ and MXFP4 go through transformers' registry of quantisers. Afterwards the config has their method again.
"""

import contextlib
import copy
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.integrations.awq import AWQ_SCALES_MAPPINGS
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
from hotlap.hf.checkpoints import awq, compressed_tensors, fp8, gptq, method_of, runnable
from hotlap.hf.checkpoints.grouped import GroupedLinear
from hotlap.hf.checkpoints.mxfp4 import Mxfp4Experts
from hotlap.hf.checkpoints.views import KeptPacked, is_class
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
    auto_class = auto_class or _auto_class_for(config)
    stored = getattr(config, "quantization_config", None)
    if "quantization_config" not in options and isinstance(stored, dict) and _needs_keeping(config, stored):
        try:
            return _load_kept(auto_class, name, _keeping(config, options))
        except Unsupported as reason:
            log.warning("hotlap leaves this checkpoint to transformers, because %s.", reason)
    loaded = auto_class.from_pretrained(name, **options)
    model = loaded[0] if options.get("output_loading_info") else loaded
    if method_of(model) == "compressed-tensors":
        with contextlib.suppress(Unsupported):
            runnable(model)
            compressed_tensors.keep_packed(model)
    return loaded


def _auto_class_for(config: Any) -> Any:
    """The text model alone has other paths than those that a quantised checkpoint's config names."""
    return AutoModelForImageTextToText if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING else AutoModelForCausalLM


def _load_kept(auto_class: Any, name: Any, options: dict[str, Any]) -> Any:
    """transformers only warns of a weight that it has not found, and leaves it random."""
    model, info = auto_class.from_pretrained(name, **options | {"output_loading_info": True})
    grouped = {path for path, layer in model.named_modules() if isinstance(layer, GroupedLinear)}
    astray = [key for key in info["missing_keys"] if key.rpartition(".")[0] in grouped]
    astray += [key for key in info["unexpected_keys"] if key.endswith(".qweight")]
    if astray:
        raise Unsupported(f"its config and its weights disagree on whether there is {min(astray)}")
    return (model, info) if options.get("output_loading_info") else model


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
    return stored.get("quant_method") in ("awq", "gptq")


@register_quantization_config("hotlap-awq")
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


class KeepingGroups(Keeping):
    """GPTQ and AWQ pack the matrices in the text model's blocks."""

    title: str
    layer_class: Callable[[nn.Linear, Any], GroupedLinear]
    variant_of: Callable[[dict[str, Any]], str | None]

    def __init__(self, keep: Keep, **options: Any) -> None:
        if variant := self.variant_of(keep.stored):
            raise Unsupported(f"it is {self.title} with {variant}")
        super().__init__(keep, **options)

    def knows(self, model: Any) -> bool:
        return hasattr(model.get_decoder(), "layers") and not experts_of(model)

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        if not self.knows(model):
            raise Unsupported(f"it is {self.title} of a {model.config.model_type} model")
        in_blocks = set(model.get_decoder().layers.modules())
        left_dense = getattr(self.quantization_config, "modules_to_not_convert", None)
        for path, layer in list(model.named_modules()):
            if type(layer) is nn.Linear and layer in in_blocks and should_convert_module(path, left_dense):
                model.set_submodule(path, self.layer_class(layer, self.quantization_config))

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        for path, layer in model.named_modules():
            if isinstance(layer, GroupedLinear):
                with _named(path):
                    if layer.qweight.is_meta:
                        raise Unsupported("is offloaded")
                    layer.arrange()
                    layer.packed()  # It refuses sizes that the kernels cannot read.
        return model


@register_quantizer("hotlap-gptq")
class KeepingGptq(KeepingGroups):
    title = "GPTQ"
    layer_class = gptq.GptqLinear
    variant_of = staticmethod(gptq.variant_of)


@register_quantizer("hotlap-awq")
class KeepingAwq(KeepingGroups):
    title = "AWQ"
    layer_class = awq.AwqLinear
    variant_of = staticmethod(awq.variant_of)

    def knows(self, model: Any) -> bool:
        """In some families, AWQ also scales the activation function."""
        return super().knows(model) and model.config.model_type not in AWQ_SCALES_MAPPINGS


@register_quantizer("hotlap-mxfp4")
class KeepingMxfp4(Keeping):
    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        left_dense = self.quantization_config.modules_to_not_convert
        for path, layer in list(model.named_modules()):
            if is_class(layer, "transformers", "GptOssExperts") and should_convert_module(path, left_dense):
                model.set_submodule(path, Mxfp4Experts(layer))


class UnpackingFP8Linear(FP8Linear, KeptPacked):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return fp8.linear(self, x.dtype)(x)  # type: ignore[no-any-return]


class UnpackingFP8Experts(FP8Experts, KeptPacked):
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
