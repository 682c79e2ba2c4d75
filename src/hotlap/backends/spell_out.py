"""Rewrites a traced graph's products with one vector, on a CPU, as sums that Inductor generates itself.

BLAS may run such a product on a single thread, and a library's attention needs its keys copied together
first. Inductor's own sums use all threads, and are fused with whatever gathers their inputs.
"""

import functools
import math
from typing import Any

import torch
from torch import fx

# A core reads memory faster in several places at once, so a large weight is cut into parts that share a loop.
STREAMS = 4
LEAST_OUTPUTS = 512


def spell_out_vector_products(traced: fx.GraphModule) -> None:
    graph = traced.graph
    proxy: Any = functools.partial(fx.Proxy, tracer=fx.proxy.GraphAppendingTracer(graph))
    for node in list(graph.nodes):
        rewrite = _REWRITES.get(node.target) if node.op == "call_function" else None
        if rewrite and node.args and _is_plain_float(_example(node.args[0])):
            args, kwargs = fx.map_arg((node.args, node.kwargs), proxy)
            with graph.inserting_before(node):
                result = rewrite(*args, **kwargs)
            if result is not None:
                result.node.meta["example_value"] = _example(node)
                node.replace_all_uses_with(result.node)
                graph.erase_node(node)
    traced.recompile()


def _linear(x: Any, weight: Any, bias: Any = None) -> Any:
    if not all(map(_is_one, _example(x).shape[:-1])) or _example(weight).dim() != 2:
        return None
    size = _example(weight).shape[0]
    count = STREAMS if isinstance(size, int) and size >= LEAST_OUTPUTS and size % STREAMS == 0 else 1
    parts = weight.chunk(count)
    result = torch.cat([(x.unsqueeze(-2) * parts[index]).sum(-1) for index in range(count)], -1)
    return result if bias is None else result + bias


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    *_, queries, size = _example(query).shape
    if not (_is_one(queries) and isinstance(size, int)) or (dropout_p, is_causal, enable_gqa) != (0.0, False, False):
        return None
    scores = (query * key).sum(-1).unsqueeze(-2) * (size**-0.5 if scale is None else scale)
    if attn_mask is not None:
        is_boolean = _example(attn_mask).dtype == torch.bool
        scores = scores.masked_fill(~attn_mask, -math.inf) if is_boolean else scores + attn_mask
    weights = scores.softmax(-1).masked_fill(scores.amax(-1, keepdim=True) == -math.inf, 0.0)  # if it sees no key
    return (_keys_outermost(weights) * value).sum(-2, keepdim=True)


def _keys_outermost(weights: Any) -> Any:
    """Turn [..., 1, keys] into [..., keys, 1], with the keys apart in memory.

    Inductor vectorises a sum along its last axis that is contiguous wherever it is read. If that were the keys, it
    would fetch the values one number at a time. It does so for a `matmul` too.
    """
    stored = weights.movedim(-1, 0).contiguous()
    stored = stored.as_strided(stored.size(), stored.stride())  # Otherwise Inductor picks the layout.
    return stored.movedim(0, -2)


_REWRITES: dict[Any, Any] = {
    torch.nn.functional.linear: _linear,
    torch.nn.functional.scaled_dot_product_attention: _attention,
}


def _example(value: Any) -> Any:
    return (value.node if isinstance(value, fx.Proxy) else value).meta["example_value"]


def _is_plain_float(example: torch.Tensor) -> bool:
    return example.is_cpu and example.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def _is_one(size: int | torch.SymInt) -> bool:
    return isinstance(size, int) and size == 1
