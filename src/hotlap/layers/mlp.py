"""The gated feed-forward half of a decoder layer."""

from dataclasses import dataclass

from hotlap.kernels.norm import Norm
from hotlap.layers.base import Residual, Step
from hotlap.layers.linear import Linear


@dataclass(frozen=True)
class MLP:
    norm: Norm
    gate_up: Linear
    down: Linear

    def __call__(self, x: Residual, step: Step) -> Residual:
        inner = self.gate_up(x, self.norm, step.settings, step.pdl)
        return self.down.add_to(x.hidden, inner, step.settings, step.pdl)
