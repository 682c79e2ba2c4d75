"""The families that `fused` knows, by their `model_type`."""

from collections.abc import Callable
from typing import Any

from hotlap.errors import Unsupported
from hotlap.layers.decoder import Decoder
from hotlap.models import llama, mistral, phi3, qwen2, qwen3

FAMILIES: dict[str, Callable[[Any], Decoder]] = {
    "llama": llama.read,
    "mistral": mistral.read,
    "phi3": phi3.read,
    "qwen2": qwen2.read,
    "qwen3": qwen3.read,
}


def read_model(model: Any) -> Decoder:
    if (read := FAMILIES.get(model.config.model_type)) is None:
        raise Unsupported(f"it knows {', '.join(FAMILIES)}, not {model.config.model_type}")
    return read(model)
