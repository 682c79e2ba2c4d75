import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

# Between them they have the largest tiles and heads.
LARGEST = [
    "llama-3.1-8b:64:bfloat16", "gemma-4-26b-a4b:1:bfloat16", "gpt-oss-20b:1:bfloat16:fp8",
    "qwen3.5-35b-a3b:1:bfloat16", "others",
]  # fmt: skip
# Their tiles have to shrink to fit the least shared memory.
WIDE = ["qwen3-0.6b:32:float32", "qwen3-0.6b:1:float32:int8", "gpt-oss-20b:256:bfloat16", "gpt2:1:bfloat16"]
OTHERS = ["phi-3-mini:1:bfloat16", "phi-3-mini:8:bfloat16"]
LAST_OPTIONS = ["qwen3-0.6b:last:bfloat16:int8"]  # with double blocks, subnormals and fetching ahead
PACKED = [
    "llama-3.1-8b:1:bfloat16:packed-int4", "llama-3.1-8b:1:bfloat16:packed-nf4-nested",
    "llama-3.1-8b:64:bfloat16:packed-fp8-blocks", "qwen3-0.6b:8:float16:packed-uint4",
    "gpt-oss-20b:1:bfloat16:packed-mxfp4", "gpt-oss-20b:2:bfloat16:packed-mxfp4",
    "gpt-oss-20b:1024:bfloat16:packed-mxfp4",
]  # fmt: skip
# Between them they have every option of the kernels that the real shapes lack.
FEATURES = [f"tiny-{name}:1:float16" for name in ("gemma2", "gemma4-shared", "glm", "gpt_neox", "ministral3", "olmo2")]


def compiled(capability, processors, shared_memory, jobs):
    card = map(str, (capability, processors, shared_memory))
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_for_card", *card, *jobs],
        env=os.environ | {"TRITON_INTERPRET": "0"}, cwd=Path(__file__).parents[2], capture_output=True, text=True,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "processors", "shared_memory", "jobs"),
    [
        (80, 108, 163 * 1024, LARGEST),
        (86, 82, 99 * 1024, [*LARGEST, *WIDE, *LAST_OPTIONS, "gemma-4-26b-a4b:1:float32"]),
        (90, 132, 227 * 1024, LARGEST + WIDE + OTHERS + FEATURES + LAST_OPTIONS),
        (120, 170, 99 * 1024, LARGEST),
    ],
)
def test_the_step_compiles_within_the_cards_shared_memory(capability, processors, shared_memory, jobs):
    kernels = compiled(capability, processors, shared_memory, jobs)
    alone = {"_embed", "_activate", "_sum_chunks", "_choose", "_gather"}
    overlapping = {
        "_gemv", "_gemm", "_norm", "_norm_qk", "_decode_attention", "_store_varlen", "_varlen_attention",
        "_merge_varlen", "_expert_gemm", "_route", "_sort_pairs", "_shrink_mixed", "_expand_mixed", "_delta_step",
        "_route_one", "_expand", "_delta_convolve", "_delta_solve", "_delta_scan", "_delta_norm",
    }  # fmt: skip
    assert {kernel["name"] for kernel in kernels} == alone | overlapping
    assert [kernel for kernel in kernels if kernel["shared"] > shared_memory] == []
    assert {kernel["pdl"] for kernel in kernels if kernel["name"] not in alone} == {capability >= 90}
    with_subnormals = [kernel for kernel in kernels if kernel["job"] in LAST_OPTIONS and kernel["name"] == "_gemv"]
    assert not any(kernel["flushes"] for kernel in with_subnormals)


@pytest.mark.slow
def test_fp8_compiles_for_ada():
    """In all else, sm_89 is like sm_86."""
    kernels = compiled(89, 128, 99 * 1024, ["gpt-oss-20b:1:bfloat16:fp8"])
    assert {"_gemv", "_expert_gemm"} <= {kernel["name"] for kernel in kernels}
    assert [kernel for kernel in kernels if kernel["shared"] > 99 * 1024 or kernel["pdl"]] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "card", [(80, 108, 163 * 1024), (86, 82, 99 * 1024), (90, 132, 227 * 1024)], ids=["sm_80", "sm_86", "sm_90"]
)
def test_packed_weights_compile_within_the_cards_shared_memory(card):
    kernels = compiled(*card, PACKED)
    names = {"_gemv", "_gemm", "_deal", "_expert_gemm", "_expert_gemv", "_unpack_rows"}
    assert names <= {kernel["name"] for kernel in kernels}
    assert [kernel for kernel in kernels if kernel["shared"] > card[2]] == []
    assert not any(kernel["flushes"] for kernel in kernels if "gemv" in kernel["name"])  # They multiply subnormals.
