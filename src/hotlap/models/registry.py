"""The families that `fused` knows, by their `model_type`."""

from collections.abc import Callable
from typing import Any

from hotlap.errors import Unsupported
from hotlap.layers.decoder import Decoder
from hotlap.models import (
    gemma,
    gemma2,
    gemma3,
    gemma4,
    glm,
    gpt2,
    gpt_neox,
    gpt_oss,
    granite,
    llama,
    ministral3,
    mistral,
    mixtral,
    olmo2,
    olmo3,
    olmoe,
    phi3,
    qwen2,
    qwen2_moe,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_vl,
    smollm3,
)
from hotlap.models.known import check_modules

FAMILIES: dict[str, Callable[[Any], Decoder]] = {
    "gemma": gemma.read,
    "gemma2": gemma2.read,
    "gemma3_text": gemma3.read,
    "gemma4_text": gemma4.read,
    "gemma4_unified_text": gemma4.read,
    "glm": glm.read,
    "glm4": glm.read,
    "gpt2": gpt2.read,
    "gpt_neox": gpt_neox.read,
    "gpt_oss": gpt_oss.read,
    "granite": granite.read,
    "llama": llama.read,
    "ministral": qwen2.read,
    "ministral3": ministral3.read,
    "mistral": mistral.read,
    "mixtral": mixtral.read,
    "olmo2": olmo2.read,
    "olmo3": olmo3.read,
    "olmoe": olmoe.read,
    "phi3": phi3.read,
    "qwen2": qwen2.read,
    "qwen2_moe": qwen2_moe.read,
    "qwen3": qwen3.read,
    "qwen3_5_moe_text": qwen3_5.read,
    "qwen3_5_text": qwen3_5.read,
    "qwen3_moe": qwen3_moe.read,
    "qwen3_next": qwen3_5.read,
    "smollm3": smollm3.read,
}
# Text models that exist only inside one that also takes images.
INNER_FAMILIES: dict[str, Callable[[Any], Decoder]] = {
    "qwen2_vl_text": qwen2.read,
    "qwen2_5_vl_text": qwen2.read,
    "qwen3_vl_text": qwen3_vl.read,
    "qwen3_vl_moe_text": qwen3_vl.read,
}
# Models that also take images, and the text models that they may hold.
WITH_IMAGES = {
    "gemma3": ("gemma3_text",),
    "gemma4": ("gemma4_text",),
    "gemma4_unified": ("gemma4_unified_text",),
    "idefics3": ("llama",),
    "llava": ("llama", "mistral", "qwen2", "qwen3"),
    "mistral3": ("mistral", "ministral3"),
    "qwen2_vl": ("qwen2_vl_text",),
    "qwen2_5_vl": ("qwen2_5_vl_text",),
    "qwen3_5": ("qwen3_5_text",),
    "qwen3_5_moe": ("qwen3_5_moe_text",),
    "qwen3_vl": ("qwen3_vl_text",),
    "qwen3_vl_moe": ("qwen3_vl_moe_text",),
    "smolvlm": ("llama",),
}


def is_known(config: Any) -> bool:
    kind = config.model_type
    return kind in FAMILIES or config.get_text_config().model_type in WITH_IMAGES.get(kind, ())


def read_model(model: Any) -> Decoder:
    if not is_known(model.config):
        raise Unsupported(f"it does not know the model type {model.config.model_type}")
    check_modules(model)
    return (FAMILIES | INNER_FAMILIES)[model.config.get_text_config().model_type](model)
