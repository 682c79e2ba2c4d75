"""Models of real shapes with random weights."""

import functools
import gc
from pathlib import Path
from typing import Any

import torch

import hotlap
from hotlap.bench.loading import load_config, load_model
from hotlap.bench.spec import ModelSpec
from hotlap.llm.reference_run import random_prompt
from hotlap.tuning.timing import clock

PHI3 = "phi-3-mini"
LLAMA_8B = "llama-3.1-8b"
LLAMA_1B = "llama-3.2-1b"
QWEN = "qwen3-0.6b"


def spec_of(shape: str) -> ModelSpec:
    return ModelSpec(str(Path(__file__).parents[1] / shape), random_weights=True)


def load(shape: str) -> Any:
    return load_model(spec_of(shape), load_config(spec_of(shape)))


def tuned(shape: str, batch_sizes: list[int] | None = None) -> Any:
    free_memory()
    return hotlap.tune(load(shape), batch_sizes=batch_sizes)


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def generate(model: Any, isl: int, osl: int, seed: int = 0, batch: int = 1, **options: Any) -> Any:
    return _call(model, isl, osl, seed, batch, **options)()


def seconds(model: Any, isl: int, osl: int, seed: int = 0, **options: Any) -> float:
    """Of one call, which must take the fast path."""
    found = clock(_call(model, isl, osl, seed, 1, **options), model.device)
    assert not model.generate.findings.fallbacks
    return found


def _call(model: Any, isl: int, osl: int, seed: int, batch: int, **options: Any) -> Any:
    options |= {"max_new_tokens": osl, "eos_token_id": model.config.get_text_config().vocab_size, "pad_token_id": 0}
    return functools.partial(model.generate, **random_prompt(model, isl, [0] * batch, seed), **options)
