"""Tunes ResNet-50 for batches of 1 to 4, and keeps the result. Run it again, and it loads instead of tuning.

Usage: python examples/resnet.py [BACKEND ...]
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForImageClassification

import hotlap

device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").to(device)
images = torch.rand(4, 3, 224, 224, device=device)  # Real images make a better check.
with torch.no_grad():
    before = model(images).logits

saved = Path("resnet-50.hotlap")
if saved.exists():
    hotlap.load(model, saved)
else:
    hotlap.tune(model, [images], batch_sizes=[1, 4], backends=sys.argv[1:] or None)
    hotlap.save(model, saved)

with torch.no_grad():
    after = model(images).logits
print(hotlap.report(model))
print("The same classes:", torch.equal(before.argmax(-1), after.argmax(-1)))
