"""Each kernel against PyTorch: in Triton's interpreter without a GPU, and compiled with one."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from hotlap.kernels.activation import Activation
from hotlap.kernels.decode_attention import decode_attention
from hotlap.kernels.embed import Embedding, Rope, embed
from hotlap.kernels.gather import append_and_gather
from hotlap.kernels.linear import Epilogue, Projection, Tile, fused_linear
from hotlap.kernels.low_rank import LowRank
from hotlap.kernels.mixed_low_rank import MixedLowRank, mixed_low_rank
from hotlap.kernels.norm import Norm, Update, normalize, normalize_qk, settle
from hotlap.kernels.paged import Heads, Layout, Pages, Split
from hotlap.kernels.settings import Card
from hotlap.kernels.varlen_attention import varlen_attention
from hotlap.layers.base import Residual
from hotlap.layers.linear import Linear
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
    x = x - x.mean(-1, keepdim=True) if norm.centered else x
    normed = F.rms_norm(x, x.shape[-1:], norm.gain.double() + norm.offset, norm.eps)
    return normed if norm.bias is None else normed + norm.bias


ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "soft_cap": lambda x: 1.5 * torch.tanh(x / 1.5),
}


@pytest.mark.parametrize(("batch", "kind"), [(1, ""), (3, ""), (70, ""), (1, "int8"), (3, "fp8"), (11, "blas")])
@pytest.mark.parametrize(
    ("sizes", "features"),
    [
        ([37], ""),
        ([40, 9, 21], "norm bias"),
        ([33], "residual bias adapters scaled"),
        ([35, 35], "norm gated silu bias adapters"),
        ([70], "gated gelu_tanh bias adapters scaled"),
        ([24, 17, 17], "norm offset adapters"),
        ([21], "norm centered transposed gelu bias adapters"),
        ([21], "residual transposed post_norm bias"),
        ([19], "soft_cap bias scaled"),
    ],
)
def test_linear(dtype, batch, kind, sizes, features):
    inputs = 104  # not a whole number of tiles
    features = features.split()
    x = rand(dtype, batch, inputs)
    norm = Norm(rand(dtype, inputs), 0.1, offset=float("offset" in features)) if "norm" in features else None
    if "centered" in features:
        norm = norm._replace(centered=True, bias=rand(dtype, inputs))
    projections = [
        Projection(
            rand(dtype, inputs, size, scale=0.1).T
            if "transposed" in features
            else rand(dtype, size, inputs, scale=0.1),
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
    scale = 0.7 if "scaled" in features else 1.0
    want = torch.cat(parts, 1) * scale
    name = next((name for name in ACTIVATIONS if name in features), "identity")
    if "gated" in features:
        want = ACTIVATIONS[name](want.chunk(2, 1)[0]) * want.chunk(2, 1)[1]
    elif name != "identity":
        want = ACTIVATIONS[name](want)

    epilogue = Epilogue(scale, Activation(name, 1.5 * (name == "soft_cap")), "gated" in features)
    linear = Linear("any", projections, epilogue)
    settings = {} if kind == "blas" else {"any": Tile(16, 32, num_warps=4, num_stages=2, split_k=3)}
    if "residual" in features:
        hidden = rand(dtype, *want.shape)
        post_norm = Norm(rand(dtype, want.shape[1]), 0.1, offset=1.0) if "post_norm" in features else None
        want = hidden + (rms(want, post_norm) if post_norm else want)
        out = linear.add_to(hidden, x, post_norm, settings, PDL).settled(PDL)
    else:
        out = linear(Residual(x), norm, settings, PDL)
    assert relative_error([out], [want]) < TOLERANCE[dtype]


@pytest.mark.parametrize("gated", [False, True])
def test_subnormal_int8_and_fetching_ahead_change_no_result(dtype, gated):
    """The inputs have an offset, whose product with the codes' offset has to cancel."""
    x, layer = rand(dtype, 1, 104) + 3, QuantizedLinear(rand(dtype, 70, 104, scale=0.1), None, "int8")
    want = x.double() @ (layer.codes.double() * layer.scale[:, None]).T
    want = want[:, :35] * want[:, 35:] if gated else want
    out = torch.full_like(want, math.nan, dtype=dtype)
    tile = Tile(16, 32, num_warps=4, num_stages=2, ahead=2, subnormal=True)
    fused_linear(x, [Projection(layer.codes, scale=layer.scale)], out, tile, Epilogue(gated=gated), pdl=PDL)
    assert relative_error([out], [want]) < TOLERANCE[dtype]


@pytest.mark.parametrize("ranks", [(8, 24), (3, 20)], ids=["aligned", "odd"])
def test_adapters_over_several_blocks_of_each_axis(dtype, ranks):
    tokens, inputs, sizes = 19, 600, [200, 30]
    x = rand(dtype, tokens, inputs)
    adapters = [
        LowRank(rand(dtype, rank, inputs, scale=0.1), rand(dtype, size, rank), 0.5)
        for rank, size in zip(ranks, sizes, strict=True)
    ]
    want = torch.cat([one.scale * x.double() @ one.down.double().T @ one.up.double().T for one in adapters], 1)

    projections = [Projection(x.new_zeros(len(one.up), inputs), adapter=one) for one in adapters]
    out = torch.full_like(want, math.nan, dtype=dtype)
    fused_linear(x, projections, out, Tile(64, 128, num_warps=4, num_stages=2), Epilogue(), pdl=PDL)
    assert relative_error([out], [want]) < TOLERANCE[dtype]

    choice = torch.tensor([1, 0], dtype=torch.int32, device=DEVICE)
    mixed = MixedLowRank.of(choice, [[None, adapters[1]], adapters], sizes)
    want[1, : sizes[0]] = 0
    assert relative_error([mixed_low_rank(x[:2], mixed, pdl=PDL)], [want[:2]]) < TOLERANCE[dtype]


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("kind", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_every_byte_is_dequantised_exactly(kind, batch):
    values = torch.arange(-128, 128, device=DEVICE).to(torch.int8).view(kind).float().nan_to_num(0.0)
    weight, x = torch.diag(values).to(kind), torch.ones(batch, 256, device=DEVICE)
    out = torch.empty_like(x)
    fused_linear(x, [Projection(weight, scale=x[0])], out, Tile(64, 64, num_warps=4, num_stages=2), Epilogue(), pdl=PDL)
    assert torch.equal(out, values.expand_as(out))


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def addresses(*tensors):
    return torch.tensor([tensor.data_ptr() for tensor in tensors], device=DEVICE)


def attended(heads, query, key, value, positions, mask):
    key, value = (one.repeat_interleave(heads.group, 1) for one in (key, value))
    beta, length = heads.growth
    scores = torch.einsum("qhd,khd->hqk", query, key) * heads.scale * (1 + beta * torch.log1p(positions // length))
    if heads.soft_cap:
        scores = heads.soft_cap * torch.tanh(scores / heads.soft_cap)
    weights = scores.exp() * mask
    total = weights.sum(2, keepdim=True) + (0 if heads.sinks is None else heads.sinks.double().exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / total, value).flatten(1)


@pytest.mark.parametrize(
    ("num_heads", "kv_heads", "size", "pairs", "spans", "window", "splits", "features"),
    [
        # A span is the tokens in the cache and the new ones. (0, 0) only pads the batch.
        (2, 2, 24, 12, [(70, 1)], None, 2, ""),
        (6, 2, 16, 8, [(45, 1), (16, 1), (0, 1), (0, 0)], None, 1, ""),
        (7, 1, 32, 16, [(50, 1), (9, 1), (0, 0)], 13, 4, "norms"),
        (2, 1, 32, 12, [(1, 1)], None, 4, ""),  # a partial rotation, and splits with nothing to read
        (2, 2, 24, 12, [(0, 37), (0, 17), (5, 1), (0, 0)], None, 1, ""),  # prompts in their bucket
        (6, 2, 16, 6, [(33, 1), (3, 1), (30, 19), (0, 4)], 11, 1, "norms"),  # chunks beside decoding rows
        (7, 1, 32, 16, [(50, 3)], 40, 4, ""),  # drafts
        (2, 1, 16, 8, [(1, 2)], None, 8, ""),
        (6, 2, 16, 6, [(33, 1), (0, 1), (20, 9)], 11, 1, "norms offset interleaved soft_cap sinks growth"),
        (6, 2, 16, 8, [(40, 1), (0, 1), (0, 0)], None, 4, "soft_cap sinks growth"),
        (6, 2, 16, 8, [(40, 3)], None, 4, "soft_cap sinks growth"),
        (3, 3, 16, 0, [(20, 1), (3, 9)], None, 1, "BY_HEAD"),
        (4, 2, 16, 8, [(20, 1), (3, 9)], None, 1, "norms norms_values KEYS_AS_VALUES"),
        (4, 2, 16, 8, [(20, 1), (3, 9)], 7, 1, "norms QUERIES"),
        (4, 2, 16, 4, [(20, 1), (3, 9)], None, 1, "norms offset GATED"),
        (6, 2, 16, 4, [(40, 1), (5, 1), (0, 0)], None, 4, "GATED"),
        (6, 2, 16, 4, [(40, 3)], None, 4, "GATED"),
        (7, 1, 512, 256, [(40, 1), (0, 0)], None, 8, "QUERIES"),  # Its splits are merged in two turns.
    ],
)
def test_paged_attention(dtype, num_heads, kv_heads, size, pairs, spans, window, splits, features):
    features = features.split()
    counts = [count for _, count in spans]
    tokens = sum(counts) + 2
    qkv, angles = rand(dtype, tokens, num_heads + 2 * kv_heads, size), rand(torch.float32, tokens, 1, pairs)
    norms = tuple(Norm(rand(dtype, size), 0.1, offset=float("offset" in features)) for _ in range(2))
    heads = Heads(
        num_heads, kv_heads, size, 1.6 / size**0.5, window,
        norms=norms if "norms" in features else None,
        norms_values="norms_values" in features,
        interleaved="interleaved" in features,
        soft_cap=2.0 if "soft_cap" in features else None,
        sinks=rand(dtype, num_heads, scale=3) if "sinks" in features else None,
        growth=(0.5 * ("growth" in features), 8),
        layout=next((layout for layout in Layout if layout.name in features), Layout.STACKED),
    )  # fmt: skip

    def rotate(x):
        low, high = (slice(0, pairs), slice(pairs, 2 * pairs))
        if heads.interleaved:
            low, high = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
        turned = x.clone()
        turned[..., low] = x[..., low] * angles.cos() - x[..., high] * angles.sin()
        turned[..., high] = x[..., high] * angles.cos() + x[..., low] * angles.sin()
        return turned

    query, key, value = qkv.double().split([num_heads, kv_heads, kv_heads], 1)
    if heads.layout is Layout.BY_HEAD:
        query, key, value = qkv.double().unflatten(1, (num_heads, 3)).unbind(2)
    if heads.layout is Layout.KEYS_AS_VALUES:
        value = key
    if heads.norms_values:
        value = F.rms_norm(value, (size,), eps=0.1)
    query, key = (rotate(rms(x, norms[i]) if heads.norms else x) for i, x in enumerate((query, key)))
    if heads.layout is Layout.QUERIES:
        key = key.to(dtype).double()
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
            if t < past or heads.layout is Layout.QUERIES:
                cache[:, table[t // PAGE], :, t % PAGE] = held[:, t]
        at, t = torch.arange(past, past + count, device=DEVICE)[:, None], torch.arange(past + count, device=DEVICE)
        if count:
            mask = (t <= at) & (t > at - (window or 99))
            want.append(attended(heads, query[new], *held, at, mask))
        start += count

    pages = Pages(addresses(*cache), ints(tables), ints(table_start), ints(list(map(sum, spans))), PAGE)
    out = qkv.new_full((tokens, num_heads * size), torch.nan)
    rows = qkv.flatten(1)[:, : heads.width].contiguous()
    want = torch.cat(want)
    if heads.layout is Layout.GATED:
        gates = rand(dtype, tokens, num_heads, size)
        rows = torch.cat([torch.cat([qkv[:, :num_heads], gates], 2).flatten(1), qkv[:, num_heads:].flatten(1)], 1)
        want *= gates[:start].flatten(1).double().sigmoid()
    split = Split(splits, 16, 4, 2, block_m=32)
    arguments = rows, torch.cat([angles.cos(), angles.sin()], 1), pages, heads, out, split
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
    assert relative_error(found, [want, want_cache.nan_to_num()]) < TOLERANCE[dtype]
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
    ropes = [Rope(short, 1.2, long, 50), Rope(long[:4], 1.0)]
    ids, places = ints([0, 11, 5, 10]), ints([3, 0, 1])
    hidden, rotations = embed(ids, Embedding(table), positions, ints([3001, 50, 51]), ropes, places)
    angles = positions[:, None] * torch.stack([long, short, long]), positions[:, None] * long[:4]
    want = [rope.scaling * torch.stack([one.cos(), one.sin()], 1) for rope, one in zip(ropes, angles, strict=True)]
    assert torch.equal(hidden, torch.stack([table[10], table[0], torch.zeros_like(table[0])]))
    assert relative_error(rotations, want) < 1e-5


def test_only_a_lookup_is_scaled_and_all_embeddings_get_the_rest(dtype):
    table, learned, own = rand(dtype, 4, 40), rand(dtype, 9, 40), rand(dtype, 3, 40)
    embedding = Embedding(table, torch.tensor(2.5, device=DEVICE), 0.3, learned, aliases=ints([0, 1, 1, 3]))
    positions = ints([8, 0, 2])
    found = [embed(inputs, embedding, positions, positions, [])[0] for inputs in (ints([3, 2, 0]), own)]
    want = [one.double() * 0.3 + learned[positions] for one in (table[[3, 1, 0]].double() * 2.5, own)]
    assert relative_error(found, want) < TOLERANCE[dtype]


def test_the_last_norm_picks_its_rows(dtype):
    x, parts, norm = rand(dtype, 5, 40), rand(torch.float32, 5, 2, 40), Norm(rand(dtype, 40), 0.1)
    before = x.clone()
    out = normalize(x, Update(parts), norm, x.new_empty(3, 40), pdl=PDL, rows=ints([4, 0, 4]))
    assert relative_error([out], [rms(x.double() + parts.sum(1), norm)[[4, 0, 4]]]) < TOLERANCE[dtype]
    assert torch.equal(x, before)


def test_an_update_is_normalised_added_and_scaled(dtype):
    x, parts, times = rand(dtype, 5, 40), rand(dtype, 5, 3, 40), rand(dtype, 1)
    post_norm, norm = Norm(rand(dtype, 40), 0.1, offset=1.0), Norm(rand(dtype, 40), 0.2)
    update, total = Update(parts, post_norm, times, gate=rand(dtype, 5, 1)), parts.double().sum(1)
    want = (x + rms(total, post_norm) * update.gate.double().sigmoid()) * times
    found = [settle(x.clone(), update, pdl=PDL), normalize(x, update, norm, torch.empty_like(x), pdl=PDL), x]
    found.append(normalize(None, Update(parts), norm, torch.empty_like(x), pdl=PDL))
    assert relative_error(found, [want, rms(want, norm), want, rms(total, norm)]) < TOLERANCE[dtype]


def test_queries_and_keys_are_normalised_whole(dtype):
    qkv, norms = rand(dtype, 3, 48 + 2 * 24), [Norm(rand(dtype, size), 0.1) for size in (48, 24)]
    query, key, value = qkv.double().split([48, 24, 24], 1)
    normalize_qk(qkv, *norms, pdl=PDL)
    want = torch.cat([rms(query, norms[0]), rms(key, norms[1]), value], 1)
    assert relative_error([qkv], [want]) < TOLERANCE[dtype]
