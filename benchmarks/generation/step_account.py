"""Where a step's time goes. Kernels overlap, so each is charged from the end of the one before it to its own end."""

import itertools
import statistics
from collections import Counter
from typing import Any

from shapes import LLAMA_1B, LLAMA_8B, PHI3, generate, tuned
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from hotlap.layers.base import pieces_of
from hotlap.layers.linear import Linear
from hotlap.layers.moe import ROLES, Routed
from hotlap.tuning.bandwidth import read_bandwidth

NEW_TOKENS = 12
PRODUCTS = ("_gemv", "_gemm", "_expert_gemm", "_expert_gemv")
OTHERS = {"_decode_attention": "attention", "_norm": "norms", "_norm_qk": "norms", "_route_one": "routing"}


def kernels() -> None:
    for shape, batch, context in (
        (PHI3, 1, 640),
        (PHI3, 8, 256),
        (PHI3, 32, 640),
        (LLAMA_8B, 1, 640),
        (LLAMA_1B, 1, 640),
    ):
        account(f"{shape}, batch {batch}, at {context} tokens", tuned(shape, [batch]), batch, context)


def account(name: str, model: Any, batch: int, context: int) -> None:
    """For up to 16 rows if the model has experts, and up to 64 if not."""
    generate(model, context, NEW_TOKENS, batch=batch)
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        generate(model, context, NEW_TOKENS, batch=batch)
    ends = sorted(
        (event.time_range.end, event.name) for event in trace.events() if event.device_type == DeviceType.CUDA
    )
    plan, per_microsecond = model.generate.plan, read_bandwidth(model.device) / 1e6
    products = _products(plan.runners.decode.decoder, batch)
    starts = [index for index in range(1, len(ends)) if ends[index][1] == "_embed" != ends[index - 1][1]]
    roles = [role for role, _ in products]
    steps = [_charged(ends[start : end + 1], roles) for start, end in itertools.pairwise(starts[2:])]
    taken = {role: statistics.median(step[role] for step in steps) for role in steps[0]}

    read = Counter(attention=batch * plan.parts.spec.bytes_read(context + 6))
    for role, size in products:
        read[role] += size
    print(f"{name}: {sum(taken.values()):.0f} us, of which the bytes take {sum(read.values()) / per_microsecond:.0f}")
    print("  " + "; ".join(f"{role} {taken[role]:.0f} ({read.get(role, 0) / per_microsecond:.0f})" for role in taken))


def _products(decoder: Any, batch: int) -> list[tuple[str, int]]:
    """Each launch's role and the bytes that it reads, in order."""
    found = []
    for piece in pieces_of(decoder):
        if isinstance(piece, Linear):
            found.append((piece.role, sum(weight.nbytes for weight in piece.weights)))
        elif isinstance(piece, Routed):
            share = 1 - (1 - piece.routing.top_k / len(piece.weights[0])) ** batch
            found += [(role, int(share * weight.nbytes)) for role, weight in zip(ROLES, piece.weights, strict=True)]
    return found


def _charged(ends: list[tuple[float, str]], roles: list[str]) -> Counter[str]:
    """From the end of one step's embedding to that of the next."""
    assert sum(kernel in PRODUCTS for _, kernel in ends) == len(roles)
    remaining = iter(roles)
    charged: Counter[str] = Counter()
    for (before, _), (end, kernel) in itertools.pairwise(ends):
        charged[next(remaining) if kernel in PRODUCTS else OTHERS.get(kernel, "between steps")] += end - before
    return charged
