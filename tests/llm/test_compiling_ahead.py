"""Tuning compiles every kernel that an H100 would be given later. The launches are only noted here."""

import pytest
import torch
from triton.runtime.jit import KernelInterface

from hotlap.engine.batch import MAX_ROWS, Shape
from hotlap.hf.caches import cache_spec_of
from hotlap.kernels.settings import Card
from hotlap.layers.decoder import FusedRunner
from hotlap.llm.kernel_search import Sample, prepare_kernels
from hotlap.models.registry import read_model
from tests.models import tiny

H100 = Card(90, 132, 227 * 1024)


@pytest.fixture
def variants(monkeypatch):
    """Each kernel, with what Triton compiles it for: its constants and its tensors' dtypes."""
    found = set()

    def noting(kernel, _):
        def launch(*args, **options):
            arguments = dict(zip(kernel.arg_names, args, strict=False)) | options
            fixed = {name: one for name, one in arguments.items() if name.isupper() or name.startswith("num_")}
            found.add((kernel.__name__, str({name: getattr(one, "dtype", one) for name, one in fixed.items()})))

        return launch

    monkeypatch.setattr(KernelInterface, "__getitem__", noting)
    monkeypatch.setattr("hotlap.kernels.settings.INTERPRETED", False)
    monkeypatch.setattr("hotlap.kernels.expert_settings.INTERPRETED", False)
    monkeypatch.setattr("hotlap.layers.linear.SMALL_PRODUCT", 2**20)  # So small layers change to cuBLAS too.
    return found


@pytest.mark.parametrize("decode_rows", [1, MAX_ROWS])
def test_no_long_step_compiles_a_kernel(variants, decode_rows):
    model = tiny("qwen3_5_moe", torch.float16, num_experts=128)
    spec = cache_spec_of(model)
    runner = FusedRunner(read_model(model), H100)
    prepare_kernels(runner, spec, decode_rows, batch_sizes=())
    ahead = variants.copy()

    sample = Sample(runner, spec)
    decodes = min(decode_rows - 1, 3)
    for tokens in (600, 2000, 3000, 8192):
        shape = Shape(decodes + tokens, decodes + 1, decodes, decodes + 1, max_query_len=tokens, max_seq_len=tokens)
        sample.idle(shape, runner.launch.settings(shape))()
    assert {name for name, _ in variants - ahead} == set()
