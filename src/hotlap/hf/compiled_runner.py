"""The `inductor` runner: the model's own `forward`, compiled once for all lengths, for steps of decoding."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from hotlap.backends import Runner
from hotlap.engine.kv_cache import CacheSpec, KVCache
from hotlap.hf.paged_forward import Rows
from hotlap.hf.replayed_runner import ReplayedRunner


class CompiledRunner(ReplayedRunner):
    def __init__(self, model: Any, spec: CacheSpec, may_pad: bool, compiler: Callable[[nn.Module], Runner]) -> None:
        super().__init__(model, spec, may_pad)
        self.compiled = compiler(self.forward)

    def run_captured(self, rows: Rows, cache: KVCache) -> torch.Tensor:
        return self.run_rectangle(rows, cache)

    def run_rectangle(self, rows: Rows, cache: KVCache, **options: Any) -> torch.Tensor:
        if rows.inputs.shape[1:] != (1,) or len(rows.columns) == 1:
            return super().run_rectangle(rows, cache, **options)
        # Fresh tensors, because the compiled code is specific to a view's base and to its offset.
        inputs, query_lens, seq_lens, table_starts = (
            one.clone(memory_format=torch.contiguous_format) for one in rows[:4]
        )
        torch._dynamo.mark_dynamic(rows.columns, 0)
        for tensor, axis in ((inputs, 0), (query_lens, 0), (seq_lens, 0), (table_starts, 1)):
            torch._dynamo.maybe_mark_dynamic(tensor, axis)
        for optional in (rows.num_masked, rows.rope_offsets):
            if optional is not None:
                torch._dynamo.maybe_mark_dynamic(optional, 0)
        layers = self.layers_of(cache)
        return self.compiled(Rows(inputs, query_lens, seq_lens, table_starts, *rows[4:]), layers)  # type: ignore[no-any-return]
