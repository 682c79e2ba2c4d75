"""Prompts with images. The model's own code reads them into an ordinary cache, which then moves into the pages.

That code alone knows the encoder, the positions within an image and who attends to whom. All that it leaves for the
later tokens is the cache and, in Qwen, an offset between a token's place and its position.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache

from hotlap.engine.kv_cache import KVCache
from hotlap.engine.sequence import Sequence
from hotlap.errors import Unsupported
from hotlap.hf import compat
from hotlap.hf.caches import copy_in, is_plain

# The model types for which that has been checked. The positions of the first have three axes.
THREE_AXES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
IMAGE_MODELS = (*THREE_AXES, "gemma3", "gemma4", "gemma4_unified", "idefics3", "llava", "mistral3", "smolvlm")

PIXELS = ("pixel_values", "pixel_values_videos")
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # 0 for text
_LAYOUTS = (
    "pixel_attention_mask", "image_sizes", "image_grid_thw", "video_grid_thw", "second_per_grid_ts",
    "image_position_ids", "video_position_ids", "num_frames_per_video",
)  # fmt: skip
IMAGE_INPUTS = (*PIXELS, *TOKEN_TYPES, *_LAYOUTS)  # what processors give beside the ids and their mask

_ONE_TOKEN = {
    "max_new_tokens": 1, "max_length": None, "min_new_tokens": None, "min_length": 0, "pad_token_id": 0,
    "use_cache": True, "cache_implementation": None, "prefill_chunk_size": None, "prompt_lookup_num_tokens": None,
}  # fmt: skip


def can_serve_images(model: Any) -> bool:
    return model.config.model_type in IMAGE_MODELS


def may_pass_table(model: Any, num_embeddings: int) -> bool:
    """Whether an id past its embeddings may mean something, such as an image's place."""
    if not can_serve_images(model):
        return hasattr(model.config, "text_config")
    placeholders = (getattr(model.config, f"{kind}_token_id", None) or 0 for kind in ("image", "video", "audio"))
    return max(placeholders) >= num_embeddings


def has_images(inputs: Mapping[str, Any]) -> bool:
    """Token types alone count too, unless all are those of text: they change the mask or the positions."""
    if any(inputs.get(name) is not None for name in (*PIXELS, *_LAYOUTS)):
        return True
    return any(torch.as_tensor(types).any() for name in TOKEN_TYPES if (types := inputs.get(name)) is not None)


def check_ending(model: Any, inputs: Mapping[str, Any]) -> None:
    """The tokens after such a prompt would go on with three different positions."""
    types = inputs.get("mm_token_type_ids")
    if model.config.model_type in THREE_AXES and types is not None and types[:, -1].any():
        raise Unsupported("the prompt ends within an image: add text after it, as the chat template does")


def next_positions(prepared: Mapping[str, Any]) -> list[int] | None:
    """Of each row's first new token, if the model's positions have several axes."""
    positions = prepared.get("position_ids")
    return None if positions is None or positions.dim() != 3 else (positions[-1, :, -1] + 1).tolist()


@contextlib.contextmanager
def keeping_rope_deltas(model: Any) -> Iterator[None]:
    """Qwen's `generate` leaves its offsets on the model, where the caller's next turn will look for them."""
    own = vars(model.base_model)
    before = {name: own[name] for name in own.keys() & {"rope_deltas"}}
    try:
        yield
    finally:
        own.update(before)


class Prefilled(NamedTuple):
    cache: Any
    logits: torch.Tensor  # [rows, vocabulary], of the last token
    next_positions: list[int] | None


@dataclass(frozen=True)
class ImagePrompt:
    """What `generate` hands to its loop."""

    model: Any
    ids: torch.Tensor
    config: Any
    prepared: dict[str, Any]
    cache: Any = None  # the caller's, if it has one

    @classmethod
    def of(cls, model: Any, ids: torch.Tensor, inputs: dict[str, Any]) -> "ImagePrompt":
        """From a processor's outputs for prompts without padding."""

        def loop(model: Any, input_ids: torch.Tensor, generation_config: Any, **prepared: Any) -> "ImagePrompt":
            del prepared["logits_processor"], prepared["stopping_criteria"]
            return cls(model, input_ids, generation_config, prepared)

        inputs = inputs | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        with keeping_rope_deltas(model):
            return type(model).generate(model, **inputs, **_ONE_TOKEN, custom_generate=loop)  # type: ignore[no-any-return]

    def prefill(self) -> Prefilled:
        """It leaves the caller's cache as it is, so it can be repeated."""
        cache = copy.deepcopy(self.cache) if is_plain(self.cache) else DynamicCache(config=self.model.config)
        logits = compat.prefill(self.model, self.ids, self.config, self.with_cache(cache))
        return Prefilled(cache, logits.float(), next_positions(self.prepared))

    def with_cache(self, cache: Any) -> dict[str, Any]:
        return self.prepared | {str(compat.cache_argument(self.model)): cache}


class Handover:
    """The `own_prefill` of the rows of one rectangle, or of one request. They may get there in different steps."""

    def __init__(self, prefill: Callable[[], Prefilled], pads: tuple[int, ...]) -> None:
        self.prefill = prefill
        self.pads = pads
        self.prefilled: Prefilled | None = None
        self.arrived: dict[int, Sequence] = {}

    def __call__(self, row: int, sequence: Sequence, cache: KVCache) -> torch.Tensor:
        prefilled = self.prefilled = self.prefilled or self.prefill()
        if prefilled.next_positions is not None:
            sequence.rope_offset = prefilled.next_positions[row] - (sequence.prompt_len - sequence.num_masked)
        self.arrived[row] = sequence
        if len(self.arrived) == len(self.pads):
            copy_in(prefilled.cache, cache, [self.arrived[index] for index in range(len(self.pads))], self.pads)
            self.prefilled = None  # A request that is preempted starts from its images again.
            self.arrived = {}
        return prefilled.logits[row : row + 1]


def hand_over(rows: list[Sequence], pads: tuple[int, ...], prefill: Callable[[], Prefilled]) -> None:
    """Let `prefill` compute the prompts of these rows, in place of a runner."""
    handover = Handover(prefill, pads)
    for index, row in enumerate(rows):
        row.own_prefill = functools.partial(handover, index)
        row.shares_prefix = False  # The ids do not tell one image from another.
