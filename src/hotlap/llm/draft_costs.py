"""Estimates what steps cost, for deciding whether drafts pay. The unit is the time in which one byte is read."""

from typing import Any, NamedTuple

from hotlap.engine.pace import Costs
from hotlap.engine.runner import ModelRunner
from hotlap.engine.speculation import MOST_TOKENS
from hotlap.hf import compat
from hotlap.llm.roofline import Weights


class Prices(NamedTuple):
    layer: float  # beside reading its weights
    checking: float  # for each layer, if the step has drafts
    doubling_tokens: int  # With this many, the arithmetic takes as long as the reading.


# The first fits the steps that docs/performance.md gives for an H100. The others are rough.
FUSED = Prices(layer=30e6, checking=50e6, doubling_tokens=512)
EAGER_ON_GPU = Prices(layer=1e9, checking=0.0, doubling_tokens=512)
ON_CPU = Prices(layer=3e6, checking=0.0, doubling_tokens=8)


def costs_of(model: Any, runner: ModelRunner, twin: Any = None) -> Costs:
    """`twin` is what the runner reads, if that is not the model itself."""
    prices = ON_CPU if model.device.type == "cpu" else EAGER_ON_GPU if runner.wraps_forward else FUSED
    weights = Weights.of(model, twin)
    layers = len(compat.layer_configs(model.config))

    def step(tokens: int) -> float:
        return weights.bytes_read(tokens) + weights.bytes_read(1) * tokens / prices.doubling_tokens

    steps = tuple(step(tokens) + layers * prices.layer for tokens in range(MOST_TOKENS + 1))
    return Costs(steps, checking=layers * prices.checking)
