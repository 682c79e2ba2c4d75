"""Programmatic dependent launch (PDL): on Hopper and later, a kernel starts while the one before it still runs.

Until it has called `wait_for_inputs`, a kernel may read only what no kernel of the step writes: weights, the batch's
description and earlier steps' cache entries. That keeps the memory bus busy across the gaps between kernels. Every
program must call it, because a kernel waits only for its direct predecessor and relies on that one having waited too.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def wait_for_inputs(PDL: tl.constexpr):
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
