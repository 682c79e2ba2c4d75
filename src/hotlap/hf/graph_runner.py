"""The `cuda_graph` runner: the model's own kernels for a step of decoding, replayed without Python in between."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from hotlap.backends.capture import stopping_before_waits
from hotlap.engine.kv_cache import CacheSpec, KVCache
from hotlap.hf import compat
from hotlap.hf.experts import experts_of, routed_share, with_experts_by
from hotlap.hf.paged_forward import PagedForward, Rows
from hotlap.hf.replayed_runner import ReplayedRunner

GROUPED_KERNELS_ON = (9, 10)  # the major compute capabilities of Hopper and of Blackwell for data centres


class GraphRunner(ReplayedRunner):
    needs_graphs = True

    def __init__(self, model: Any, spec: CacheSpec, may_pad: bool) -> None:
        super().__init__(model, spec, may_pad)
        self.spec = spec
        self.read_from(model)

    def read_from(self, model: Any) -> None:
        super().read_from(model)
        self.gathers_experts = _grouped_experts_wait(model)
        if self.gathers_experts:
            # Each row copies its experts' weights. With this many, the copies are as large as one layer's experts.
            self.most_rows = min(ReplayedRunner.most_rows, round(1 / routed_share(model)))

    def run_captured(self, rows: Rows, cache: KVCache) -> torch.Tensor:
        forward = self.forward
        if self.gathers_experts:  # as the stock `generate` does
            forward = PagedForward(with_experts_by(forward.call.model, "batched_mm"), self.spec)
        with stopping_before_waits(), _ScalarsOnDevice():
            return forward(rows, self.layers_of(cache))  # type: ignore[no-any-return]


def _grouped_experts_wait(model: Any) -> bool:
    """Without a kernel for a grouped product, PyTorch loops over the groups, whose sizes it reads from the device."""
    if not experts_of(model) or compat.experts_implementation(model.config) not in ("grouped_mm", "auto"):
        return False
    if model.dtype != torch.bfloat16 or model.device.type != "cuda":
        return True
    return torch.cuda.get_device_capability(model.device)[0] not in GROUPED_KERNELS_ON


class _ScalarsOnDevice(TorchFunctionMode):
    """`torch.tensor(0.0, device=...)`, as in transformers' masks, waits for a copy from the host. A fill does not."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.tensor and len(args) == 1 and type(args[0]) in (bool, int, float):
            return torch.full((), args[0], **kwargs or {})
        return func(*args, **kwargs or {})
