"""The other tests run in an interpreter that `tests/interpreter.py` has quickened."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import HAS_GPU


@pytest.mark.slow
@pytest.mark.skipif(HAS_GPU, reason="with a GPU, no test runs in the interpreter")
def test_some_kernels_pass_in_the_interpreter_as_triton_ships_it():
    chosen = "float16 and (test_linear or test_paged_attention or test_embed or last_norm)"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/kernels/test_kernels.py", "-k", chosen],
        env=os.environ | {"HOTLAP_TEST_UNPATCHED": "1", "CUDA_VISIBLE_DEVICES": ""},
        cwd=Path(__file__).parents[2], capture_output=True, text=True,
    )  # fmt: skip
    assert done.returncode == 0, done.stdout
