"""Each kernel against PyTorch: in Triton's interpreter without a GPU, and compiled with one."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from hotlap.kernels.blas_linear import blas_linear
from hotlap.kernels.decode_attention import decode_attention
from hotlap.kernels.embed import Rope, embed
from hotlap.kernels.gather import append_and_gather
from hotlap.kernels.linear import Projection, Tile, fused_linear
from hotlap.kernels.low_rank import LowRank
from hotlap.kernels.norm import Norm, rms_norm
from hotlap.kernels.paged import Heads, Pages, Split
from hotlap.kernels.settings import Card
from hotlap.kernels.varlen_attention import varlen_attention
from hotlap.layers.quantized import FORMATS, QuantizedLinear
from hotlap.tuning.verify import relative_error
from tests.models import DEVICE

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
# The interpreter is wrong in bfloat16.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
PDL = Card.of(torch.device(DEVICE)).pdl
PAGE = 16


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request):
    torch.manual_seed(0)
    return request.param


def rand(dtype, *shape, scale=1.0):
    return (torch.randn(*shape, device=DEVICE) * scale).to(dtype)


def rms(x, norm):
    return F.rms_norm(x, x.shape[-1:], norm.gain.double(), norm.eps)


@pytest.mark.parametrize(("batch", "kind"), [(1, ""), (3, ""), (70, ""), (1, "int8"), (3, "fp8"), (11, "blas")])
@pytest.mark.parametrize(
    ("sizes", "features"),
    [
        ([37], ""),
        ([40, 9, 21], "norm bias"),
        ([33], "residual bias adapters"),
        ([35, 35], "norm gated bias adapters"),
        ([70], "gated bias adapters"),
        ([24, 17, 17], "norm adapters"),
    ],
)
def test_linear(dtype, batch, kind, sizes, features):
    inputs = 104  # not a whole number of tiles
    x, norm = rand(dtype, batch, inputs), Norm(rand(dtype, inputs), 0.1) if "norm" in features else None
    projections = [
        Projection(
            rand(dtype, size, inputs, scale=0.1),
            rand(dtype, size) if "bias" in features else None,
            LowRank(rand(torch.float32, 3 + i, inputs, scale=0.1), rand(torch.float32, size, 3 + i), 0.3 + i)
            if "adapters" in features and (i != 1 or "gated" in features)
            else None,
        )
        for i, size in enumerate(sizes)
    ]
    if kind in FORMATS:
        layers = [QuantizedLinear(one.weight, None, kind) for one in projections]
        projections = [one._replace(weight=q.codes, scale=q.scale) for one, q in zip(projections, layers, strict=True)]
    wide = rms(x.double(), norm) if norm else x.double()
    parts = []
    for weight, bias, adapter, scale in projections:
        full = weight.double() * (1 if scale is None else scale[:, None])
        full += adapter.scale * adapter.up.double() @ adapter.down.double() if adapter else 0
        parts.append(F.linear(wide, full, None if bias is None else bias.double()))
    want = torch.cat(parts, 1)
    if "gated" in features:
        want = F.silu(want.chunk(2, 1)[0]) * want.chunk(2, 1)[1]
    out = rand(dtype, *want.shape) if "residual" in features else x.new_full(want.shape, torch.nan)
    want += out if "residual" in features else 0

    flags = {"gated": "gated" in features, "residual": "residual" in features}
    if kind == "blas":
        blas_linear(x, projections, out, pdl=PDL, norm=norm, **flags)
    else:
        tile = Tile(16, 32, num_warps=4, num_stages=2, split_k=3)
        parts = fused_linear(x, projections, out, tile, pdl=PDL, norm=norm, **flags)
        if parts is not None:
            after = Norm(rand(dtype, out.shape[1]), 0.1)
            normed = rms_norm(out, after, pdl=PDL, plus=parts)
            assert relative_error([normed], [rms(want, after)]) < TOLERANCE[dtype]
    assert relative_error([out], [want]) < TOLERANCE[dtype]


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("kind", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_every_byte_is_dequantised_exactly(kind, batch):
    values = torch.arange(-128, 128, device=DEVICE).to(torch.int8).view(kind).float().nan_to_num(0.0)
    weight, x = torch.diag(values).to(kind), torch.ones(batch, 256, device=DEVICE)
    out = torch.empty_like(x)
    fused_linear(x, [Projection(weight, scale=x[0])], out, Tile(64, 64, num_warps=4, num_stages=2), pdl=PDL)
    assert torch.equal(out, values.expand_as(out))


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def addresses(*tensors):
    return torch.tensor([tensor.data_ptr() for tensor in tensors], device=DEVICE)


@pytest.mark.parametrize(
    ("num_heads", "kv_heads", "size", "pairs", "spans", "window", "splits", "normed"),
    [
        # A span is the tokens in the cache and the new ones. (0, 0) only pads the batch.
        (2, 2, 24, 12, [(70, 1)], None, 2, False),
        (6, 2, 16, 8, [(45, 1), (16, 1), (0, 1), (0, 0)], None, 1, False),
        (7, 1, 32, 16, [(50, 1), (9, 1), (0, 0)], 13, 4, True),
        (2, 1, 32, 12, [(1, 1)], None, 4, False),  # a partial rotation, and splits with nothing to read
        (2, 2, 24, 12, [(0, 37), (0, 17), (5, 1), (0, 0)], None, 1, False),  # prompts in their bucket
        (6, 2, 16, 6, [(33, 1), (3, 1), (30, 19), (0, 4)], 11, 1, True),  # chunks beside decoding rows
        (7, 1, 32, 16, [(50, 3)], 40, 4, False),  # drafts
        (2, 1, 16, 8, [(1, 2)], None, 8, False),
    ],
)
def test_paged_attention(dtype, num_heads, kv_heads, size, pairs, spans, window, splits, normed):
    counts = [count for _, count in spans]
    tokens = sum(counts) + 2
    qkv, angles = rand(dtype, tokens, num_heads + 2 * kv_heads, size), rand(torch.float32, tokens, 1, pairs)
    norms = (Norm(rand(dtype, size), 0.1), Norm(rand(dtype, size), 0.1)) if normed else None

    def rotate(x):
        cos, sin, low, high = angles.cos(), angles.sin(), x[..., :pairs], x[..., pairs : 2 * pairs]
        return torch.cat([low * cos - high * sin, high * cos + low * sin, x[..., 2 * pairs :]], -1)

    query, key, value = qkv.double().split([num_heads, kv_heads, kv_heads], 1)
    query, key = (rotate(rms(x, norms[i]) if normed else x) for i, x in enumerate((query, key)))
    cache = qkv.new_full((2, 30, kv_heads, PAGE, size), torch.nan)  # Reading anything but live entries spoils all.
    want_cache, want = cache.double(), []
    free, tables, table_start, start = random.Random(0).sample(range(1, 30), 29), [0], [], 0
    for past, count in spans:
        table_start.append(len(tables) if count else 0)
        table = [free.pop() for _ in range(math.ceil((past + count) / PAGE))]
        tables += table
        old, new = rand(dtype, 2, past, kv_heads, size), slice(start, start + count)
        held = torch.cat([old.double(), torch.stack([key[new], value[new]])], 1)
        for t in range(max(0, past + 1 - (window or 99)), past + count):
            want_cache[:, table[t // PAGE], :, t % PAGE] = held[:, t]
            if t < past:
                cache[:, table[t // PAGE], :, t % PAGE] = old[:, t]
        at, t = torch.arange(past, past + count, device=DEVICE)[:, None], torch.arange(past + count, device=DEVICE)
        if count:
            mask = (t <= at) & (t > at - (window or 99))
            found = F.scaled_dot_product_attention(
                query[new].transpose(0, 1), *held.transpose(1, 2), mask, scale=0.4, enable_gqa=True
            )
            want.append(found.transpose(0, 1).flatten(1))
        start += count

    pages = Pages(addresses(*cache), ints(tables), ints(table_start), ints(list(map(sum, spans))), PAGE)
    out = qkv.new_full((tokens, num_heads * size), torch.nan)
    heads, split = Heads(num_heads, kv_heads, size, 0.4, window, norms), Split(splits, 16, 4, 2, block_m=32)
    arguments = qkv.flatten(1), torch.cat([angles.cos(), angles.sin()], 1), pages, heads, out, split
    decodes = next((index for index, count in enumerate(counts) if count > 1), len(spans))
    counters = ints([0] * len(spans) * kv_heads)
    if decodes:
        decode_attention(*arguments, num_seqs=decodes, arrived=counters, pdl=PDL)
    if decodes < len(spans):
        starts = ints([0, *counts]).cumsum(0, dtype=torch.int32)
        varlen_attention(
            *arguments, query_start=starts, sequences=range(decodes, len(spans)), max_query_len=48, pdl=PDL
        )
    found = [out[:start], cache.nan_to_num()]
    assert relative_error(found, [torch.cat(want), want_cache.nan_to_num()]) < TOLERANCE[dtype]
    assert torch.equal(cache.isnan(), want_cache.isnan()) and not counters.any()


def test_append_and_gather(dtype):
    pools, new = [rand(dtype, 4, 2, PAGE, size) for size in (24, 8)], [rand(dtype, 3, 2, 1, size) for size in (24, 8)]
    slots = torch.tensor([[0] * 3 + list(range(48, 64)) + [16], [0] * 18 + [32, 33], [0] * 20], device=DEVICE)
    want_pools = [pool.clone() for pool in pools]
    found = append_and_gather(*new, addresses(*pools), slots, PAGE)
    for got, pool, want_pool, entries in zip(found, pools, want_pools, new, strict=True):
        want_pool[1, :, 0], want_pool[2, :, 1] = entries[:2, :, 0]  # The third row only pads the batch.
        old = want_pool[slots[:, :-1] // PAGE, :, slots[:, :-1] % PAGE].transpose(1, 2)
        assert torch.equal(got, torch.cat([old, entries], 2)) and torch.equal(pool, want_pool)


def test_embed(dtype):
    table, short, long = rand(dtype, 11, 40), torch.rand(6, device=DEVICE), torch.rand(6, device=DEVICE)
    positions = ints([3000, 7, 2])
    hidden, rotation = embed(ints([10, 0, 11]), table, positions, ints([3001, 50, 51]), Rope(short, 1.2, long, 50))
    angles = positions[:, None] * torch.stack([long, short, long])
    assert torch.equal(hidden, torch.stack([table[10], table[0], torch.zeros_like(table[0])]))
    assert relative_error([rotation], [1.2 * torch.stack([angles.cos(), angles.sin()], 1)]) < 1e-5


def test_the_last_norm_picks_its_rows(dtype):
    x, parts, norm = rand(dtype, 5, 40), rand(torch.float32, 5, 2, 40), Norm(rand(dtype, 40), 0.1)
    before, out = x.clone(), x.new_empty(3, 40)
    rms_norm(x, norm, pdl=PDL, plus=parts, rows=ints([4, 0, 4]), out=out)
    assert relative_error([out], [rms(x.double() + parts.sum(1), norm)[[4, 0, 4]]]) < TOLERANCE[dtype]
    assert torch.equal(x, before)
