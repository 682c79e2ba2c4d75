"""Small models that take images, and what their processors would give them."""

import copy
import inspect

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.models import BASE, DEVICE, EXPERTS, SHAPES, sharpen

IMAGE, VIDEO, START, AUDIO = 100, 99, 98, 97
TOKENS = {"image_token_id": IMAGE}
VIT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VIT |= {"image_size": 8, "patch_size": 2}
QWEN_TOKENS = TOKENS | {"video_token_id": VIDEO, "vision_start_token_id": START, "vision_end_token_id": AUDIO}
QWEN_VIT = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
QWEN_VIT |= {"out_hidden_size": 48}
QWEN2_VIT = {"depth": 1, "embed_dim": 16, "hidden_size": 48, "num_heads": 2, "patch_size": 2}
QWEN25_VIT = QWEN_VIT | {"window_size": 8, "fullatt_block_indexes": [1]}
QWEN3_VIT = QWEN_VIT | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
QWEN = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 2, 2]}}
QWEN3 = QWEN | {"head_dim": 12}
QWEN35 = {"rope_parameters": QWEN["rope_parameters"] | {"partial_rotary_factor": 0.375}}
QWEN35_VIT = QWEN_VIT | {"num_position_embeddings": 16}
GEMMA4_VIT = {name: size for name, size in VIT.items() if name != "image_size"}
GEMMA4_VIT |= {"num_key_value_heads": 2, "head_dim": 8, "pooling_kernel_size": 2, "position_embedding_size": 16}


def _text(name, **changes):
    kind, shape = SHAPES[name]
    return {"model_type": kind} | shape | changes


# The text model, the encoder, and the rest of the config.
VISION_SHAPES = {
    "gemma3": (_text("gemma3"), VIT, TOKENS | {"mm_tokens_per_image": 4}),
    "gemma4": (
        _text("gemma4-shared", use_bidirectional_attention="vision"),
        GEMMA4_VIT,
        TOKENS | {"video_token_id": VIDEO, "audio_token_id": AUDIO},
    ),
    "gemma4_unified": (
        _text("gemma4-unified"),
        {"patch_size": 2, "pooling_kernel_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16},
        TOKENS | {"video_token_id": VIDEO, "audio_token_id": AUDIO},
    ),
    "idefics3": (_text("llama"), VIT, TOKENS | {"scale_factor": 2, "pad_token_id": 0}),
    "llava": (_text("mistral"), VIT | {"model_type": "clip_vision_model", "patch_size": 4}, TOKENS),
    "mistral3": (_text("ministral3"), VIT | {"model_type": "pixtral", "head_dim": 8}, TOKENS),
    "qwen2_vl": (QWEN, QWEN2_VIT, QWEN_TOKENS),
    "qwen2_5_vl": (QWEN, QWEN25_VIT, QWEN_TOKENS),
    "qwen3_5": (_text("qwen3_5", **QWEN35), QWEN35_VIT, QWEN_TOKENS),
    "qwen3_5_moe": (_text("qwen3_5_moe", **QWEN35), QWEN35_VIT, QWEN_TOKENS),
    "qwen3_vl": (QWEN3, QWEN3_VIT, QWEN_TOKENS),
    "qwen3_vl_moe": (QWEN3 | EXPERTS | {"num_experts_per_tok": 2, "mlp_only_layers": [0]}, QWEN3_VIT, QWEN_TOKENS),
    "smolvlm": (_text("llama"), VIT, TOKENS | {"scale_factor": 2, "pad_token_id": 0}),
}


def tiny_vlm(kind, dtype=torch.float32, **text_changes):
    text, vision, others = copy.deepcopy(VISION_SHAPES[kind])
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, text_config=BASE | text | text_changes, vision_config=vision, **others)
    return sharpen(AutoModelForImageTextToText.from_config(config, dtype=dtype)).eval().to(DEVICE)


def processed(model, *rows, seed=0, pixel_seed=0):
    """A batch that is padded on the left. A row lists its parts: "image", "video", or a number of text tokens."""
    kind = model.config.model_type
    text, pixels = torch.Generator().manual_seed(seed), torch.Generator().manual_seed(pixel_seed)
    ids = [torch.cat([_tokens(kind, part, text) for part in row]) for row in rows]
    longest = max(map(len, ids))
    ids = torch.stack([torch.nn.functional.pad(row, (longest - len(row), 0)) for row in ids])
    inputs = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    if kind.startswith(("gemma", "qwen")):
        inputs["token_type_ids" if kind == "gemma3" else "mm_token_type_ids"] = (ids == IMAGE) + 2 * (ids == VIDEO)
    if any(counts := [row.count("image") for row in rows]):
        inputs |= _images(kind, counts, pixels)
    if count := sum(row.count("video") for row in rows):
        inputs |= _videos(model, count, pixels)
    return {
        name: value.to(DEVICE, model.dtype if name.startswith("pixel_values") else None)
        for name, value in inputs.items()
    }


def _tokens(kind, part, generator):
    if isinstance(part, int):
        return torch.randint(2, AUDIO, (part,), generator=generator)
    if part == "image":
        return torch.tensor([START] + [IMAGE] * (6 if kind.startswith("qwen") else 4))
    if kind.startswith("qwen2"):
        return torch.tensor([START] + [VIDEO] * 8)
    return torch.tensor(([START] + [VIDEO] * 4) * 2)  # Text stands between the frames.


def _images(kind, counts, generator):
    total = sum(counts)
    if kind.startswith("qwen"):
        patches = torch.randn(total * 24, 24, generator=generator)
        return {"pixel_values": patches, "image_grid_thw": torch.tensor([[1, 4, 6]] * total)}
    if kind.startswith("gemma4"):
        return dict(zip(("pixel_values", "image_position_ids"), _patches(kind, total, generator), strict=True))
    images = torch.randn(total, 3, 8, 8, generator=generator)
    if kind in ("idefics3", "smolvlm"):  # Rows with fewer images are filled with blank ones.
        return {"pixel_values": torch.nn.utils.rnn.pad_sequence(images.split(counts), batch_first=True)}
    return {"pixel_values": images} | ({"image_sizes": torch.tensor([[8, 8]] * total)} if kind == "mistral3" else {})


def _videos(model, count, generator):
    if not (kind := model.config.model_type).startswith("gemma4"):
        patches = torch.randn(count * 32, 24, generator=generator)
        return {"pixel_values_videos": patches, "video_grid_thw": torch.tensor([[2, 4, 4]] * count)}
    inputs = dict(zip(("pixel_values_videos", "video_position_ids"), _patches(kind, 2 * count, generator), strict=True))
    if "num_frames_per_video" in inspect.signature(model.forward).parameters:
        return inputs | {"num_frames_per_video": torch.tensor([2] * count)}
    return {name: value.unflatten(0, (count, 2)) for name, value in inputs.items()}


def _patches(kind, count, generator):
    """With their places. The unified model's processor has pooled them already."""
    side = 2 if kind == "gemma4_unified" else 4
    places = torch.cartesian_prod(torch.arange(side), torch.arange(side)).repeat(count, 1, 1)
    return torch.rand(count, side**2, 192 // side**2, generator=generator), places
