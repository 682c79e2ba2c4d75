"""Where a step's time goes. Kernels overlap, so each is charged from the end of the one before it to its own end."""

import itertools
import statistics
from collections import Counter
from typing import Any

from shapes import LLAMA_1B, LLAMA_8B, PHI3, generate, tuned
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from hotlap.layers.linear import Linear
from hotlap.tuning.bandwidth import read_bandwidth

LINEAR_ROLES = ("qkv", "out", "gate_up", "down")
NEW_TOKENS = 12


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
    generate(model, context, NEW_TOKENS, batch=batch)
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        generate(model, context, NEW_TOKENS, batch=batch)
    ends = sorted(
        (event.time_range.end, event.name) for event in trace.events() if event.device_type == DeviceType.CUDA
    )
    starts = [index for index, (_, kernel) in enumerate(ends) if kernel == "_embed"]
    steps = [_charged(ends[start : end + 1]) for start, end in itertools.pairwise(starts[2:])]
    taken = {role: statistics.median(step[role] for step in steps) for role in steps[0]}

    plan, per_microsecond = model.generate.plan, read_bandwidth(model.device) / 1e6
    decoder = plan.runners.decode.decoder
    read = Counter(attention=batch * plan.parts.spec.bytes_read(context + 6))
    for linear in [decoder.head, *(one for layer in decoder.layers for one in vars(layer).values())]:
        if isinstance(linear, Linear):
            read[linear.role] += sum(one.weight.nbytes for one in linear.projections)
    print(f"{name}: {sum(taken.values()):.0f} us, of which the bytes take {sum(read.values()) / per_microsecond:.0f}")
    print("  " + "; ".join(f"{role} {taken[role]:.0f} ({read.get(role, 0) / per_microsecond:.0f})" for role in taken))


def _charged(ends: list[tuple[float, str]]) -> Counter[str]:
    """From the end of one step's embedding to that of the next."""
    linear = sum(kernel in ("_gemv", "_gemm") for _, kernel in ends)
    roles = iter([*LINEAR_ROLES * (linear // len(LINEAR_ROLES)), "head"])
    charged: Counter[str] = Counter()
    for (before, _), (end, kernel) in itertools.pairwise(ends):
        others = {"_decode_attention": "attention", "_rms_norm": "norms"}
        charged[next(roles) if kernel in ("_gemv", "_gemm") else others.get(kernel, "between steps")] += end - before
    return charged
