"""Feed-forward halves with a mixture of experts. The routing stays on the device."""

from dataclasses import dataclass

import torch

from hotlap.kernels.expert_settings import expert_tiles
from hotlap.kernels.experts import Experts, routed_experts, token_block
from hotlap.kernels.norm import Norm, Update, normalize, settle
from hotlap.kernels.packed import Weight
from hotlap.kernels.routing import Routing
from hotlap.kernels.settings import Card, Options
from hotlap.layers.base import Residual, Step
from hotlap.layers.linear import Linear
from hotlap.layers.mlp import MLP

ROLES = ("experts_up", "experts_down")


@dataclass(frozen=True)
class Routed:
    """Each token goes through the experts with its highest logits."""

    routing: Routing
    experts: Experts
    role = "experts"

    @property
    def weights(self) -> list[Weight]:
        return [self.experts.gate_up.weight, self.experts.down.weight]

    def options(self, card: Card, rows: int, dtype: torch.dtype) -> Options:
        return {role: expert_tiles(card, rows, role, self.experts, dtype, self.routing.top_k) for role in ROLES}

    def token_block(self, rows: int, dtype: torch.dtype) -> int:
        return token_block(rows, self.routing.top_k, len(self.experts.down.weight), dtype)

    def parts(self, x: torch.Tensor, logits: torch.Tensor, step: Step) -> torch.Tensor:
        up_tile, down_tile = (step.settings[role] for role in ROLES)
        return routed_experts(x, logits, self.routing, self.experts, up_tile, down_tile, pdl=step.pdl)


@dataclass(frozen=True)
class SharedExpert:
    """Every token goes through it, with a weight of sigmoid(gate)."""

    up: Linear
    down: Linear
    gate: Linear

    def update(self, x: torch.Tensor, step: Step) -> Update:
        inner = self.up(Residual(x), None, step.settings, step.pdl)
        parts = self.down.parts(inner, step.settings, step.pdl)
        return Update(parts, gate=self.gate(Residual(x), None, step.settings, step.pdl))


@dataclass(frozen=True)
class MoE:
    norm: Norm
    router: Linear
    routed: Routed
    shared: SharedExpert | None = None

    def __call__(self, x: Residual, step: Step) -> Residual:
        normed = x.normed(self.norm, step.pdl)
        if self.shared:
            settle(x.hidden, self.shared.update(normed, step), pdl=step.pdl)
        logits = self.router(Residual(normed), None, step.settings, step.pdl)
        return Residual(x.hidden, Update(self.routed.parts(normed, logits, step)))


@dataclass(frozen=True)
class MoEBesideMLP:
    """The MLP, the router and the experts each read the same input through a norm of their own."""

    mlp: MLP
    router_norm: Norm
    router: Linear
    experts_norm: Norm
    routed: Routed
    experts_post_norm: Norm
    post_norm: Norm  # of the two results' sum

    def __call__(self, x: Residual, step: Step) -> Residual:
        settings, pdl = step.settings, step.pdl
        assert self.mlp.post_norm is not None
        dense = self.mlp.down.parts(self.mlp.up(x, self.mlp.norm, settings, pdl), settings, pdl)
        total = normalize(None, Update(dense), self.mlp.post_norm, torch.empty_like(x.hidden), pdl=pdl)
        x = Residual(x.hidden)
        normed = x.normed(self.experts_norm, pdl)
        logits = self.router(x, self.router_norm, settings, pdl)
        settle(total, Update(self.routed.parts(normed, logits, step), self.experts_post_norm), pdl=pdl)
        return Residual(x.hidden, Update(total[:, None], self.post_norm))
