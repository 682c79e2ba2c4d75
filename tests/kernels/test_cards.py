import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

JOBS = [
    "phi-3-mini:1:bfloat16", "phi-3-mini:8:bfloat16", "llama-3.1-8b:1:float16", "llama-3.1-8b:64:bfloat16",
    "qwen3-0.6b:32:float32", "qwen3-0.6b:1:float32:int8", "phi-3-mini:1:bfloat16:fp8", "others",
]  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "processors", "shared_memory"), [(80, 108, 163 * 1024), (86, 82, 99 * 1024), (90, 132, 227 * 1024)]
)
def test_the_step_compiles_within_the_cards_shared_memory(capability, processors, shared_memory):
    card = map(str, (capability, processors, shared_memory))
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_for_card", *card, *JOBS],
        env=os.environ | {"TRITON_INTERPRET": "0"}, cwd=Path(__file__).parents[2], capture_output=True, text=True,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    alone = {"_embed", "_gate", "_sum_chunks", "_choose", "_gather"}
    overlapping = {
        "_gemv",
        "_gemm",
        "_rms_norm",
        "_decode_attention",
        "_store_varlen",
        "_varlen_attention",
        "_merge_varlen",
    }
    assert {kernel["name"] for kernel in kernels} == alone | overlapping
    assert [kernel for kernel in kernels if kernel["shared"] > shared_memory] == []
    assert {kernel["pdl"] for kernel in kernels if kernel["name"] not in alone} == {capability >= 90}
