"""The images of a request of `hotlap.generate`: a processor's outputs for one prompt, or chat messages for it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import ProcessorMixin

from hotlap.errors import HotlapError, describe
from hotlap.hf.images import IMAGE_INPUTS, PIXELS, TOKEN_TYPES, can_serve_images, has_images

_MEDIA = ("image", "image_url", "video", "audio")


@dataclass(frozen=True)
class Images:
    inputs: dict[str, Any]  # for `generate`, beside the ids

    def on(self, model: Any) -> dict[str, Any]:
        """They wait on the host until their request's turn comes."""
        moved = {name: value.to(model.device) for name, value in self.inputs.items()}
        return moved | {name: moved[name].to(model.dtype) for name in PIXELS if name in moved}


def take_images(model: Any, request: dict[str, Any], kept: np.ndarray) -> Images | None:
    """Remove them from the request. `kept` tells for each of its tokens whether it is more than padding."""
    if not is_multimodal(model):
        if name := next((name for name in PIXELS if name in request), None):
            raise HotlapError(f"it has {name}, but a {type(model).__name__} takes no images: leave them out")
        return None
    given = {name: value for name in IMAGE_INPUTS if (value := request.pop(name, None)) is not None}
    inputs = {name: _tensor(name, value) for name, value in given.items()}
    for name in inputs.keys() & TOKEN_TYPES:
        if inputs[name].numel() != len(kept):
            raise HotlapError(f"its {name} has another shape than its input_ids")
        inputs[name] = inputs[name].cpu().reshape(1, -1)[:, torch.from_numpy(kept)]
    return Images(inputs) if has_images(inputs) else None


def is_multimodal(model: Any) -> bool:
    """Some releases list no images among Qwen3.5's inputs."""
    return can_serve_images(model) or "image" in model.input_modalities


def without_batch_axis(values: Any) -> Any:
    """A processor gives a batch, even for one prompt."""
    is_batch_of_one = isinstance(values, torch.Tensor | np.ndarray) and values.ndim == 2 and len(values) == 1
    return values[0] if is_batch_of_one else values


def text_tokenizer(tokenizer: Any) -> Any:
    return tokenizer.tokenizer if isinstance(tokenizer, ProcessorMixin) else tokenizer  # type: ignore[attr-defined]


def processed_chat(tokenizer: Any, messages: list[Any]) -> dict[str, Any] | None:
    """A processor's outputs for them, or None if they are for a plain tokenizer."""
    if not isinstance(tokenizer, ProcessorMixin):
        if any(map(_has_media, messages)):
            raise HotlapError("its messages hold an image: pass the model's processor as tokenizer=")
        return None
    return processed(tokenizer, messages)


def processed(processor: Any, messages: list[Any]) -> dict[str, Any]:
    try:
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return dict(processor.apply_chat_template(list(map(_in_parts, messages)), **options))
    except Exception as error:
        raise HotlapError(f"the processor refused it ({describe(error)})") from None


def _has_media(message: Any) -> bool:
    content = message.get("content") if isinstance(message, Mapping) else None
    parts = [part for part in content if isinstance(part, Mapping)] if isinstance(content, list | tuple) else []
    return any(part.get("type") in _MEDIA or any(part.get(key) is not None for key in _MEDIA) for part in parts)


def _in_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Some processors' templates drop a content that is a plain text."""
    content = message.get("content")
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _tensor(name: str, value: Any) -> torch.Tensor:
    try:
        return torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        raise HotlapError(f'its {name} is not a tensor: call the processor with return_tensors="pt"') from None
