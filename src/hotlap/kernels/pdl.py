"""Programmatic dependent launch (PDL): on Hopper and later, a kernel starts while the one before it still runs.

Until it has called `wait_for_inputs`, a kernel may read only what no kernel of the step writes: weights, the batch's
description and earlier steps' cache entries. That keeps the memory bus busy across the gaps between kernels. Every
program must call it, because a kernel waits only for its direct predecessor and relies on that one having waited too.
A kernel that must not let the next one start so soon calls `gdc_wait` itself, before `gdc_launch_dependents`.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

# The most that a program has. In a smaller tensor several threads would hold each element, and each would fetch it.
THREADS = tl.constexpr(256)


@triton.jit
def wait_for_inputs(PDL: tl.constexpr):
    if PDL:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def fetch_into_l2(pointers, wanted, BYTES: tl.constexpr):
    """Start to fetch BYTES from each pointer, with both rounded down to 16, and go on at once. It needs Hopper too."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }",
        "=r,l,r", [pointers.to(tl.int64) & -16, tl.where(wanted, BYTES // 16 * 16, 0)], tl.int32, False, 1,
    )  # fmt: skip
