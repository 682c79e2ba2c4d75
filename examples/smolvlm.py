"""Describes a picture with a vision-language model, before and after tuning.

Usage: python examples/smolvlm.py [PICTURE]
"""

import sys

from PIL import Image, ImageDraw
from transformers import pipeline

import hotlap

if len(sys.argv) > 1:
    picture = Image.open(sys.argv[1])
else:
    picture = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(picture).ellipse((96, 96, 416, 416), "red")

describe = pipeline("image-text-to-text", "HuggingFaceTB/SmolVLM-256M-Instruct", dtype="float32")
describe.processor.image_processor.do_image_splitting = False  # One tile in place of 17 is quick on a CPU.
parts = [{"type": "image", "image": picture}, {"type": "text", "text": "Describe this picture in one sentence."}]


def answer() -> list[int]:
    (result,) = describe([{"role": "user", "content": parts}], max_new_tokens=24, return_tensors=True)
    return result["generated_token_ids"].tolist()


before = answer()

hotlap.tune(describe, batch_sizes=[1], backends=["fused"])  # On a CPU, add "inductor" if you can wait for it.

after = answer()
print(hotlap.report(describe))
print(describe.processor.decode(after, skip_special_tokens=True))
print("The same tokens:", before == after)
