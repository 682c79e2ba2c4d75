"""The packing of `quantize="int4"`, and the choice of its scales."""

import pytest
import torch

from hotlap.layers import quantized
from hotlap.layers.quantized import GROUP, QuantizedLinear
from hotlap.tuning.verify import relative_error


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def rounded(weight):
    return QuantizedLinear(weight, None, "int4").weight


def test_compressed_tensors_unpacks_the_same_weights():
    helpers = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers")
    layer = QuantizedLinear(torch.randn(10, 96), None, "int4")
    codes = helpers.unpack_from_int32(layer.codes, 4, torch.Size((10, 96)))
    assert torch.equal(codes * layer.scale.float().repeat_interleave(GROUP, 1), layer.weight)


def test_columns_with_small_weights_for_large_inputs_are_rounded_with_more_care(monkeypatch):
    sizes = torch.where(torch.arange(256) % GROUP == 5, 3.0, 1.0)
    weight = torch.randn(128, 256) / sizes
    x = torch.randn(64, 256) * sizes**2
    careful = relative_error([x @ rounded(weight).T], [x @ weight.T])
    monkeypatch.setattr(quantized, "_importance", lambda _: torch.ones(256))
    assert careful < 0.9 * relative_error([x @ rounded(weight).T], [x @ weight.T])


def test_it_is_closer_than_nf4_at_the_same_size():
    functional = pytest.importorskip("bitsandbytes.functional")
    weight = torch.randn(128, 256)
    codes, state = functional.quantize_4bit(weight, blocksize=64, quant_type="nf4")
    assert QuantizedLinear(weight, None, "int4").packed.nbytes == codes.nbytes + state.absmax.nbytes
    assert relative_error([rounded(weight)], [weight]) < relative_error(
        [functional.dequantize_4bit(codes, state)], [weight]
    )


@pytest.mark.parametrize("zeros", [(slice(3), ...), (..., slice(70)), (...,)], ids=["rows", "most columns", "all"])
def test_zeros_stay_zeros(zeros):
    weight = torch.randn(16, 128)
    weight[zeros] = 0
    assert not rounded(weight)[zeros].any() and (rounded(weight) - weight).norm() <= 0.12 * weight.norm()


def test_chunks_change_nothing(monkeypatch):
    weight = torch.randn(50, 64) * torch.rand(64)
    whole = rounded(weight)
    monkeypatch.setattr(quantized, "CHUNK_WEIGHTS", 7 * 64)
    assert relative_error([rounded(weight)], [whole]) < 1e-3
