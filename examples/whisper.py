"""Tunes a speech recognition pipeline. hotlap finds the modules in it that can be tuned and are worth it.

Usage: python examples/whisper.py [BACKEND ...]
"""

import sys

import numpy as np
from transformers import pipeline

import hotlap

recognise = pipeline("automatic-speech-recognition", "openai/whisper-tiny", max_new_tokens=16)
audio = np.sin(np.arange(48_000, dtype=np.float32) * 0.17)  # three seconds of a tone; use your own recordings
before = recognise(audio)

hotlap.tune(recognise, [audio], backends=sys.argv[1:] or None)

after = recognise(audio)
print(hotlap.report(recognise))
print("The same text:", before == after)
