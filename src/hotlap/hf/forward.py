"""Calls a model's own `forward` the way `generate` does."""

import inspect
from typing import Any

import torch
from torch import nn

from hotlap.hf import compat


class Forward:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.cache_name = compat.cache_argument(model)
        parameters = inspect.signature(model.forward).parameters
        self.takes_positions = "position_ids" in parameters
        self.trims_logits = "logits_to_keep" in parameters

    def __call__(
        self, inputs: torch.Tensor, positions: torch.Tensor, mask: torch.Tensor | None, cache: Any, keep: int = 1
    ) -> torch.Tensor:
        """The last `keep` logits [batch, keep, vocabulary] for ids [batch, n] or embeddings [batch, n, size]."""
        arguments: dict[str, Any] = {"input_ids" if inputs.dim() == 2 else "inputs_embeds": inputs}
        if cache is not None and self.cache_name:
            arguments[self.cache_name] = cache
        if self.takes_positions:
            arguments["position_ids"] = positions
        if self.trims_logits:
            arguments["logits_to_keep"] = keep
        output = self.model(**arguments, attention_mask=mask, use_cache=cache is not None, return_dict=True)
        return output.logits[:, -keep:]  # type: ignore[no-any-return]

    def span(
        self, inputs: torch.Tensor, start: int, pads: torch.Tensor, padded: bool, cache: Any, keep: int = 1
    ) -> torch.Tensor:
        """Run `inputs` at slots from `start` on, in rows whose first `pads` slots are padding."""
        positions = torch.arange(start + inputs.shape[1], device=pads.device) - pads[:, None]
        # Without a mask, attention takes its fastest kernel. A model without position ids may count in the mask.
        mask = (positions >= 0).long() if padded or not self.takes_positions else None
        return self(inputs, positions[:, start:].clamp(min=0), mask, cache, keep)
