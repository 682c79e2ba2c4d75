"""Saves a third of a process's imports: no collector, and none of the extras that transformers imports if it can."""

import atexit
import gc
import sys

gc.disable()
atexit.register(gc.freeze)
sys.modules.update(dict.fromkeys(["accelerate", "peft", "scipy", "sklearn", "torchao", "torchvision"]))
