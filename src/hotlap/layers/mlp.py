"""The feed-forward half of a decoder layer."""

from dataclasses import dataclass

from hotlap.kernels.norm import Norm
from hotlap.layers.base import Residual, Step
from hotlap.layers.linear import Linear


@dataclass(frozen=True)
class MLP:
    norm: Norm | None
    up: Linear  # with its activation or its gate
    down: Linear
    post_norm: Norm | None = None

    def __call__(self, x: Residual, step: Step) -> Residual:
        inner = self.up(x, self.norm, step.settings, step.pdl)
        return self.down.add_to(x.hidden, inner, self.post_norm, step.settings, step.pdl)
