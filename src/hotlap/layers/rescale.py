"""Multiplies the residual stream."""

from dataclasses import dataclass

import torch

from hotlap.layers.base import Residual, Step


@dataclass(frozen=True)
class Rescale:
    """It follows a layer with a post-norm, whose update takes the factor along."""

    factor: torch.Tensor  # one element

    def __call__(self, x: Residual, step: Step) -> Residual:
        assert x.update is not None and x.update.times is None
        return Residual(x.hidden, x.update._replace(times=self.factor))
