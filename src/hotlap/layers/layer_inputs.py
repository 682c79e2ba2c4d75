"""Per-layer embeddings: besides the residual stream, each layer gets a small vector of its own for each token."""

from dataclasses import dataclass

import torch

from hotlap.engine.batch import Batch
from hotlap.kernels.embed import Embedding, embed
from hotlap.kernels.norm import Norm, Update, settle
from hotlap.kernels.settings import Settings
from hotlap.layers.base import Residual, Step
from hotlap.layers.linear import Linear


@dataclass(frozen=True)
class LayerInputs:
    """(embedding(token) + norm(projection(hidden))) * times, cut into one vector for each layer."""

    embedding: Embedding
    projection: Linear
    norm: Norm
    times: torch.Tensor

    def __call__(self, hidden: torch.Tensor, batch: Batch, settings: Settings, pdl: bool) -> torch.Tensor:
        size = len(self.norm.gain)
        found, _ = embed(batch.buffer, self.embedding, batch.positions, batch.rope_lens, [], batch.token_places)
        projected = self.projection(Residual(hidden), None, settings, pdl)
        settle(found.view(-1, size), Update(projected.view(-1, 1, size), self.norm, self.times), pdl=pdl)
        return found.view(len(hidden), -1, size)


@dataclass(frozen=True)
class AddLayerInput:
    layer: int
    gate: Linear
    down: Linear
    post_norm: Norm

    def __call__(self, x: Residual, step: Step) -> Residual:
        assert step.layer_inputs is not None
        inner = self.gate(x, None, step.settings, step.pdl).mul_(step.layer_inputs[:, self.layer])
        return self.down.add_to(x.hidden, inner, self.post_norm, step.settings, step.pdl)
