"""A call with one image, on Qwen3-VL-2B's shape with random weights: python benchmarks/images.py

Tuning starts from empty caches. The times include the encoder and the prefill, but not the processor.
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

import hotlap
from hotlap.hf.caches import cache_spec_of
from hotlap.llm.roofline import fastest_step
from hotlap.tuning.timing import clock

TEXT_TOKENS = 20
STOCK_TOKENS = 32  # Stock takes too long for more.


def processed(model: Any, side: int) -> dict[str, torch.Tensor]:
    """What Qwen's processor gives for a square image, and the text after it."""
    config, vision = model.config, model.config.vision_config
    patches = side // vision.patch_size
    image = [config.image_token_id] * (patches // vision.spatial_merge_size) ** 2
    ids = torch.tensor([[config.vision_start_token_id, *image, config.vision_end_token_id, *range(TEXT_TOKENS)]])
    patch_size = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
    inputs = {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "mm_token_type_ids": (ids == config.image_token_id).int(),
        "pixel_values": torch.randn(patches**2, patch_size, dtype=model.dtype),
        "image_grid_thw": torch.tensor([[1, patches, patches]]),
    }
    return {name: value.to(model.device) for name, value in inputs.items()}


def measure(args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(args.shape)
    with torch.device(args.device):
        model = AutoModelForImageTextToText.from_config(config, dtype=config.dtype).eval()
    inputs = processed(model, args.side)
    length = inputs["input_ids"].shape[1]

    def seconds(new_tokens: int) -> float:
        options = {"max_new_tokens": new_tokens, "eos_token_id": None, "pad_token_id": 0}
        return clock(lambda: model.generate(**inputs, **options), model.device)

    def median(new_tokens: int) -> float:
        return statistics.median(seconds(new_tokens) for _ in range(3))

    tuning = clock(lambda: hotlap.tune(model, backends=args.backends), model.device)
    print(f"tuned in {tuning:.1f} s; the first call with an image, which is verified, takes {seconds(1):.2f} s")
    first, whole = median(1), median(args.new_tokens)
    limit = 1 / fastest_step(model, cache_spec_of(model), 1, length + args.new_tokens // 2)
    speed = args.new_tokens / whole
    print(f"{length} in, {args.new_tokens} out: {speed:.0f} tokens/s, {speed / limit:.0%} of the limit of {limit:.0f}")
    print(f"the first token after {first * 1e3:.0f} ms, then {(args.new_tokens - 1) / (whole - first):.0f} a second")
    report = hotlap.report(model).to_dict()
    print("winners:", *(graph["winner"] for graph in report["graphs"]), *report["notes"], flush=True)
    if report["fallback_reasons"]:
        raise SystemExit(f"those calls ran the stock code: {report['fallback_reasons']}")

    hotlap.untune(model)
    seconds(STOCK_TOKENS)
    print(f"stock, {STOCK_TOKENS} out: {STOCK_TOKENS / seconds(STOCK_TOKENS):.0f} tokens/s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default=str(Path(__file__).parent / "qwen3-vl-2b"), help="a Qwen config's folder")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--backends", nargs="+")
    parser.add_argument("--side", type=int, default=512, help="of the image, in pixels")
    parser.add_argument("--new_tokens", type=int, default=1024)
    with tempfile.TemporaryDirectory() as caches:
        os.environ |= dict.fromkeys(["TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "HOTLAP_CACHE_DIR"], caches)
        measure(parser.parse_args())
