"""Notices edits of weights in place, for a runner that holds a copy of them."""

from collections.abc import Sequence

import torch

from hotlap.torch_compat import num_edits

SAMPLED_BYTES = 16


class WeightValues:
    """It keeps the weights' memory allocated, even after they have been replaced."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self.kept = [weight.detach() for weight in weights]
        self.editable = [weight for weight in weights if not weight.is_inference()]
        self.samples = [part.numpy().data for weight in self.kept for part in _first_and_last_bytes(weight)]

    def read(self) -> object:
        """PyTorch does not count edits through `.data`, hence the bytes."""
        return list(map(num_edits, self.editable)), b"".join(self.samples)


def _first_and_last_bytes(weight: torch.Tensor) -> list[torch.Tensor]:
    if not weight.is_cpu or not weight.numel():
        return []
    # A view of the storage, whatever the weight's layout. Making a NumPy array of the weight would pin its size.
    storage = torch.from_dlpack(torch.empty(0, dtype=torch.uint8).set_(weight.untyped_storage()))
    start = weight.storage_offset() * weight.element_size()
    raw = storage[start : start + weight.nbytes]
    return [raw[:SAMPLED_BYTES], raw[-SAMPLED_BYTES:]]
