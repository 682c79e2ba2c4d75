"""The kernels on packed weights, against the same weights dequantised in plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F

from hotlap.kernels import blas_linear
from hotlap.kernels.activation import Activation
from hotlap.kernels.expert_settings import expert_tiles
from hotlap.kernels.experts import Experts, Stack, routed_experts
from hotlap.kernels.linear import Epilogue, Projection, Tile, fused_linear
from hotlap.kernels.low_rank import LowRank
from hotlap.kernels.norm import Norm
from hotlap.kernels.routing import Routing
from hotlap.kernels.settings import Card, tiles_for
from hotlap.layers.base import Residual
from hotlap.layers.linear import Linear
from hotlap.layers.quantized import QuantizedLinear
from hotlap.tuning.verify import relative_error
from tests.kernels.packings import PACKINGS, random_packed
from tests.kernels.test_kernels import PDL, TOLERANCE, rand, rms
from tests.models import DEVICE

CARD = Card.of(torch.device(DEVICE))
SILU = Activation("silu")
# The sizes of the projections, and what surrounds them.
LAYERS = {
    "qkv": ([100, 9, 21], "norm bias adapters"),
    "gate_up": ([35, 35], "norm gated"),
    "joined_gate_up": ([140], "gated bias adapters"),
    "down": ([133], "residual"),
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def check_linear(packing, dtype, batch, inputs, sizes, features, tiles_of):
    x = rand(dtype, batch, inputs)
    norm = Norm(rand(dtype, inputs), 0.1) if "norm" in features else None
    wide = rms(x.double(), norm) if norm else x.double()
    projections, parts = [], []
    for size in sizes:
        weight = random_packed(packing, size, inputs)
        bias = rand(dtype, size) if "bias" in features else None
        adapter = None
        full = weight.dequantize(torch.float64)
        if "adapters" in features:
            adapter = LowRank(rand(torch.float32, 4, inputs, scale=inputs**-0.5), rand(torch.float32, size, 4), 0.3)
            full += adapter.scale * adapter.up @ adapter.down
        projections.append(Projection(weight, bias, adapter))
        parts.append(F.linear(wide, full, None if bias is None else bias.double()))
    want = torch.cat(parts, 1)
    epilogue = Epilogue()
    if "gated" in features:
        epilogue = Epilogue(activation=SILU, gated=True)
        want = F.silu(want.chunk(2, 1)[0]) * want.chunk(2, 1)[1]
    linear = Linear("any", projections, epilogue)
    for tile in tiles_of(projections[0].weight):
        if "residual" in features:
            hidden = rand(dtype, *want.shape)
            total = hidden + want
            out = linear.add_to(hidden, x, None, {"any": tile}, PDL).settled(PDL)
            assert relative_error([out], [total]) < TOLERANCE[dtype], tile
        else:
            out = linear(Residual(x), norm, {"any": tile}, PDL)
            assert relative_error([out], [want]) < TOLERANCE[dtype], tile


@pytest.mark.parametrize("kernel", ["gemv", "gemm", "blas"])
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("packing", PACKINGS)
def test_linear(packing, layer, kernel, monkeypatch):
    monkeypatch.setattr(blas_linear, "SCRATCH_WEIGHTS", 1)
    dtype = torch.float16 if layer.endswith("gate_up") else torch.float32
    tile = None if kernel == "blas" else Tile(64, 128, num_warps=4, num_stages=1 if kernel == "gemv" else 2, split_k=3)
    check_linear(packing, dtype, 1 if kernel == "gemv" else 5, 192, *LAYERS[layer], lambda _: [tile])


@pytest.mark.parametrize("columns", [32, 64, 256])
@pytest.mark.parametrize("packing", ["int4-96", "uint4", "fp8"])
def test_tiles_that_are_narrower_or_wider_than_the_lanes(packing, columns):
    tile = Tile(32, columns, num_warps=2, num_stages=2, split_k=2)
    check_linear(packing, torch.float16, 3, 416, *LAYERS["down"], lambda _: [tile])


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 32, 128])
@pytest.mark.parametrize("packing", ["int4", "uint4", "nf4-nested", "fp8"])
@pytest.mark.parametrize(
    ("role", "inputs", "sizes"),
    [("qkv", 4096, [4096, 1024, 1024]), ("gate_up", 3072, [16384]), ("down", 14336, [4096])],
)
def test_every_tile_at_real_sizes(role, inputs, sizes, packing, batch):
    def tiles_of(weight):
        return [*tiles_for(CARD, batch, role, weight, torch.bfloat16), None]

    check_linear(packing, torch.bfloat16, batch, inputs, sizes, LAYERS[role][1], tiles_of)


@pytest.mark.parametrize("size", [1e-12, 1e8])
def test_int4s_subnormal_products_hold_over_a_wide_range_of_inputs(size):
    weight = random_packed("int4", 16, 64)
    x = rand(torch.float32, 1, 64, scale=size)
    out = x.new_empty(1, 16)
    fused_linear(x, [Projection(weight)], out, Tile(16, 64, num_warps=1, num_stages=1), Epilogue(), pdl=PDL)
    assert relative_error([out / size], [x / size @ weight.dequantize(torch.float32).T]) < 1e-5


@pytest.mark.parametrize("name", ["int8", "fp8"])
def test_bytes_go_to_blas_a_share_at_a_time(name, monkeypatch):
    monkeypatch.setattr(blas_linear, "SCRATCH_WEIGHTS", 1)
    layer = QuantizedLinear(rand(torch.float32, 300, 40), None, name)
    linear = Linear("out", [Projection(layer.codes, scale=layer.scale)])
    x = rand(torch.float32, 1024, 40)
    assert linear.options(CARD, len(x), x.dtype) == {} != linear.options(CARD, 512, x.dtype)
    assert relative_error([linear(Residual(x), None, {}, PDL)], [layer(x)]) < 1e-5


@pytest.mark.parametrize("tokens", [1, 3, 20])
@pytest.mark.parametrize(("packing", "interleaved"), [("int4", False), ("mxfp4", True), ("fp8", False)])
@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)], ids=str)
def test_experts(dtype, packing, interleaved, tokens):
    gate_up = random_packed(packing, 3, 192, 160)
    down = random_packed(packing, 3, 160, 96)
    experts = Experts(Stack(gate_up), Stack(down), SILU, interleaved)
    x = rand(dtype, tokens, 160)
    logits = rand(torch.float32, tokens, 3)
    best = logits.topk(2)
    both = torch.einsum("tkoi,ti->tko", gate_up.dequantize(torch.float32)[best.indices], x.float())
    gate, up = (both[..., ::2], both[..., 1::2]) if interleaved else both.chunk(2, -1)
    inner = F.silu(gate) * up * best.values.softmax(1)[..., None]
    want = torch.einsum("tkoi,tki->to", down.dequantize(torch.float32)[best.indices], inner)
    ups, downs = (expert_tiles(CARD, tokens, role, experts, dtype, 2) for role in ("experts_up", "experts_down"))
    for tiles in [(ups[0], downs[-1])] if DEVICE == "cpu" else zip(ups, downs, strict=False):
        parts = routed_experts(x, logits, Routing(2, True), experts, *tiles, pdl=PDL)
        assert relative_error([parts.float().sum(1)], [want]) < TOLERANCE[dtype]
