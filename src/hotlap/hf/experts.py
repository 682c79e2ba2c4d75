"""Finds the experts of a mixture, and chooses which of transformers' code computes them."""

from typing import Any

from torch import nn

from hotlap.hf import compat
from hotlap.tuning.reference import detached


def experts_of(model: nn.Module) -> list[nn.Module]:
    """One module for each layer that routes. Shared experts, which every token passes through, have other names."""
    return [module for path, module in model.named_modules() if path.rpartition(".")[2] == "experts"]


def routed_share(model: Any) -> float:
    """The share of a layer's experts that one token passes through; 1 if the config does not tell."""
    chosen, total = compat.expert_counts(model.config)
    return min(1.0, chosen / total) if chosen and total else 1.0


def with_experts_by(model: nn.Module, implementation: str) -> nn.Module:
    """A copy over the same tensors. Switching the model itself would also switch it for other threads."""
    twin = detached(model)
    for experts in experts_of(twin):
        for module in experts.modules():
            if "config" in vars(module):
                vars(module)["config"] = compat.with_experts_implementation(module.config, implementation)
    return twin
