"""Each kernel against PyTorch: in Triton's interpreter without a GPU, and compiled with one."""

import pytest
import torch
import torch.nn.functional as F

from hotlap.kernels.attention import Split, attend
from hotlap.kernels.embed import embed
from hotlap.kernels.linear import Projection, Tile, linear
from hotlap.kernels.low_rank import LowRank
from hotlap.kernels.norm import Norm, rms_norm
from hotlap.kernels.settings import Card
from hotlap.kernels.span_attention import attend_span
from hotlap.kernels.wide_linear import wide_linear
from hotlap.llm.quantize import FORMATS, QuantizedLinear
from hotlap.tuning.verify import relative_error
from tests.models import DEVICE

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
# The interpreter is wrong in bfloat16.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
OVERLAP = Card.of(torch.device(DEVICE)).overlap


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request):
    torch.manual_seed(0)
    return request.param


def rand(dtype, *shape, scale=1.0):
    return (torch.randn(*shape, device=DEVICE) * scale).to(dtype)


def rms(x, norm):
    return F.rms_norm(x, x.shape[-1:], norm.gain.double(), norm.eps)


@pytest.mark.parametrize(("batch", "kind"), [(1, ""), (3, ""), (70, ""), (1, "int8"), (3, "fp8"), (11, "wide")])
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
    if kind == "wide":
        wide_linear(x, projections, out, norm=norm, **flags)
    else:
        tile = Tile(16, 32, warps=4, depth=2, parts=3)
        parts = linear(x, projections, out, tile, overlap=OVERLAP, norm=norm, **flags)
        if parts is not None:
            after = Norm(rand(dtype, out.shape[1]), 0.1)
            normed = rms_norm(out, after, overlap=OVERLAP, plus=parts)
            assert relative_error([normed], [rms(want, after)]) < TOLERANCE[dtype]
    assert relative_error([out], [want]) < TOLERANCE[dtype]


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("kind", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_every_byte_is_widened_exactly(kind, batch):
    values = torch.arange(-128, 128, device=DEVICE).to(torch.int8).view(kind).float().nan_to_num(0.0)
    weight, x = torch.diag(values).to(kind), torch.ones(batch, 256, device=DEVICE)
    out = torch.empty_like(x)
    linear(x, [Projection(weight, scale=x[0])], out, Tile(64, 64, warps=4, depth=2), overlap=OVERLAP)
    assert torch.equal(out, values.expand_as(out))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "pairs", "slot", "pads", "window", "parts", "normed"),
    [
        (2, 2, 24, 12, 70, [0], None, 2, False),
        (6, 2, 16, 8, 45, [0, 30, 44], None, 1, False),
        (7, 1, 32, 16, 50, [0, 41], 13, 4, True),
        (2, 1, 32, 12, 1, [0], None, 4, False),  # a partial rotation, and parts with nothing to read
    ],
)
def test_attention(dtype, heads, kv_heads, size, pairs, slot, pads, window, parts, normed):
    batch = len(pads)
    qkv, angles = rand(dtype, batch, (heads + 2 * kv_heads) * size), rand(torch.float32, batch, pairs)
    keys, values = rand(dtype, 2, batch, kv_heads, 80, size)
    norms = (Norm(rand(dtype, size), 0.1), Norm(rand(dtype, size), 0.1)) if normed else None
    oldest = [max(pad, slot + 1 - (window or 99)) for pad in pads]
    for row, first in enumerate(oldest):  # Reading anything but the live entries spoils the result.
        for buffer in (keys, values):
            buffer[row, :, :first] = buffer[row, :, slot:] = torch.nan

    def rotate(x):
        cos, sin, low, high = angles.cos()[:, None], angles.sin()[:, None], x[..., :pairs], x[..., pairs : 2 * pairs]
        return torch.cat([low * cos - high * sin, high * cos + low * sin, x[..., 2 * pairs :]], -1)

    query, key, value = qkv.double().view(batch, -1, size).split([heads, kv_heads, kv_heads], 1)
    query, key = (rotate(rms(x, norms[i]) if normed else x) for i, x in enumerate((query, key)))
    want_keys, want_values = keys.double(), values.double()
    want_keys[:, :, slot], want_values[:, :, slot] = key, value
    want = [
        F.scaled_dot_product_attention(
            query[row, :, None], want_keys[row, :, first : slot + 1], want_values[row, :, first : slot + 1],
            scale=0.4, enable_gqa=True,
        ).flatten()
        for row, first in enumerate(oldest)
    ]  # fmt: skip

    counters = torch.zeros(batch * kv_heads, dtype=torch.int32, device=DEVICE)
    out = qkv.new_full((batch, heads * size), torch.nan)
    attend(
        qkv, torch.stack([angles.cos(), angles.sin()], 1), keys, values,
        torch.tensor([slot], device=DEVICE), torch.tensor(pads, device=DEVICE), counters, out,
        Split(parts, 16, warps=4, depth=2), scale=0.4, overlap=OVERLAP, window=window, norms=norms,
    )  # fmt: skip
    assert (
        relative_error([out, keys[:, :, slot], values[:, :, slot]], [torch.stack(want), key, value]) < TOLERANCE[dtype]
    )
    assert keys[:, :, slot + 1 :].isnan().all() and not counters.any()


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "pairs", "slot", "count", "width", "pads", "window", "parts", "normed"),
    [
        (2, 2, 24, 12, 0, 37, 48, [0, 20], None, 1, False),  # a prompt in its bucket
        (6, 2, 16, 6, 30, 19, 19, [3, 35], 11, 1, True),  # a later chunk
        (7, 1, 32, 16, 50, 3, 5, [4], 40, 4, False),  # drafts
        (2, 1, 16, 8, 1, 2, 5, [0], None, 8, False),  # parts with nothing to read
    ],
)
def test_attention_over_a_span(dtype, heads, kv_heads, size, pairs, slot, count, width, pads, window, parts, normed):
    batch, end, seen = len(pads), slot + count, window or 99
    qkv, angles = rand(dtype, batch, width, heads + 2 * kv_heads, size), rand(torch.float32, batch, width, 1, pairs)
    keys, values = rand(dtype, 2, batch, kv_heads, 80, size)
    norms = (Norm(rand(dtype, size), 0.1), Norm(rand(dtype, size), 0.1)) if normed else None
    for row, pad in enumerate(pads):
        for buffer in (keys, values):
            buffer[row, :, : max(pad, slot + 1 - seen)] = buffer[row, :, slot:] = torch.nan

    def rotate(x):
        cos, sin, low, high = angles.cos(), angles.sin(), x[..., :pairs], x[..., pairs : 2 * pairs]
        return torch.cat([low * cos - high * sin, high * cos + low * sin, x[..., 2 * pairs :]], -1)

    query, key, value = qkv.double().split([heads, kv_heads, kv_heads], 2)
    query, key = (rotate(rms(x, norms[i]) if normed else x) for i, x in enumerate((query, key)))
    query, key, value = (x[:, :count].transpose(1, 2) for x in (query, key, value))
    held = [torch.cat([old[:, :, :slot].double().nan_to_num(), new], 2) for old, new in ((keys, key), (values, value))]
    at, t = torch.arange(slot, end, device=DEVICE)[:, None], torch.arange(end, device=DEVICE)
    left = torch.tensor(pads, device=DEVICE)
    mask = (t <= at) & (t > at - seen) & (t >= left[:, None, None, None])
    want = F.scaled_dot_product_attention(query, *held, mask, scale=0.4, enable_gqa=True).transpose(1, 2).flatten(2)

    out = qkv.new_full((batch, width, heads * size), torch.nan)
    attend_span(
        qkv.view(batch * width, -1), torch.cat([angles.cos(), angles.sin()], 2).flatten(0, 1), keys, values,
        torch.tensor([slot], device=DEVICE), left, torch.tensor([count], device=DEVICE), out.flatten(0, 1),
        Split(parts, 16, warps=4, depth=2, queries=32), scale=0.4, overlap=OVERLAP, window=window, norms=norms,
    )  # fmt: skip
    real = left[:, None] <= at.T
    found = [out[:, :count][real], keys[:, :, slot:end], values[:, :, slot:end]]
    assert relative_error(found, [want[real], key, value]) < TOLERANCE[dtype]
    assert out.isfinite().all() and keys[:, :, end:].isnan().all()


def test_embed(dtype):
    table, frequencies = rand(dtype, 11, 40), torch.rand(6, device=DEVICE)
    tokens, pads = torch.tensor([[10], [0], [11]], device=DEVICE), torch.tensor([0, 7, 2], device=DEVICE)
    hidden, rotation = embed(tokens, table, torch.tensor([3000], device=DEVICE), pads, frequencies, 1.2)
    angles = (3000 - pads)[:, None] * frequencies
    assert torch.equal(hidden, torch.stack([table[10], table[0], torch.zeros_like(table[0])]))
    assert relative_error([rotation], [1.2 * torch.stack([angles.cos(), angles.sin()], 1)]) < 1e-5
