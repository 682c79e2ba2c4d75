"""The gated delta net's kernels against its recurrence, token by token in float64."""

import pytest
import torch
import torch.nn.functional as F

from hotlap.kernels.delta_net import DeltaHeads, States, delta_step
from hotlap.kernels.norm import Norm
from hotlap.kernels.varlen_delta_net import varlen_delta_net
from hotlap.tuning.verify import relative_error
from tests.kernels.test_kernels import DTYPES, PDL, TOLERANCE, addresses, ints, rand, rms


def recurrence(heads, qkv, z, b, a, inputs, state):
    """The results, the convolution's last inputs and the last state."""
    taps, group = inputs.shape[1], heads.value_heads // heads.key_heads
    window = torch.cat([inputs, qkv.T], 1)
    mixed = F.silu(F.conv1d(window[None, :, 1:], heads.convolution.double(), groups=len(window)))[0].T
    q, k, v = mixed.split([heads.key_heads * heads.key_dim] * 2 + [z.shape[1]], 1)
    q, k = (x.unflatten(1, (-1, heads.key_dim)).repeat_interleave(group, 1) for x in (q, k))
    q, k = (x * (x.square().sum(2, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    v, z = (x.unflatten(1, (-1, heads.value_dim)) for x in (v, z))
    decays = torch.exp(-heads.log_rates.double().exp() * F.softplus(a + heads.rate_biases))
    results = []
    for t in range(len(qkv)):
        state = state * decays[t, :, None, None]
        correction = (v[t] - torch.einsum("hk,hkv->hv", k[t], state)) * b[t, :, None].sigmoid()
        state = state + k[t, :, :, None] * correction[:, None]
        results.append(torch.einsum("hk,hkv->hv", q[t], state) / heads.key_dim**0.5)
    return (rms(torch.stack(results), heads.norm) * F.silu(z)).flatten(1), window[:, -taps:], state


def as_projected(heads, qkv, z, b, a):
    if not heads.by_key_head:
        return torch.cat([qkv, z], 1), torch.cat([b, a], 1)
    q, k, v = qkv.split([heads.key_heads * heads.key_dim] * 2 + [z.shape[1]], 1)
    return [
        torch.cat([x.unflatten(1, (heads.key_heads, -1)) for x in parts], 2).flatten(1)
        for parts in ((q, k, v, z), (b, a))
    ]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("shape", "taps", "spans", "features"),
    [
        # A span is the tokens that the state has seen and the new ones. (0, 0) only pads the batch.
        ((1, 2, 12, 20), 4, [(9, 1), (0, 1), (0, 0)], ""),
        ((2, 4, 16, 16), 4, [(9, 1), (40, 35), (0, 2), (1, 3), (0, 0)], "by_key_head"),
        ((2, 2, 20, 40), 3, [(1, 1), (0, 32), (5, 1), (0, 0)], ""),
        ((1, 1, 16, 16), 4, [(0, 70)], "repeated"),  # Equal keys make the triangular system as hard as it gets.
        ((1, 3, 16, 16), 2, [(3, 1), (3, 40)], "extreme by_key_head"),  # heads that forget at once, or never
        pytest.param((16, 32, 128, 128), 4, [(7, 1), (0, 1), (90, 300), (0, 33), (0, 0)], "", marks=pytest.mark.gpu),
    ],
)
def test_delta_net(dtype, shape, taps, spans, features):
    torch.manual_seed(0)
    key_heads, value_heads, key_dim, value_dim = shape
    counts = [count for _, count in spans]
    tokens, channels = sum(counts) + 2, 2 * key_heads * key_dim + value_heads * value_dim
    heads = DeltaHeads(
        *shape, rand(dtype, channels, 1, taps), rand(dtype, value_heads) - 3, rand(dtype, value_heads),
        Norm(rand(dtype, value_dim), 0.01), by_key_head="by_key_head" in features,
    )  # fmt: skip
    qkv, z = rand(dtype, tokens, channels), rand(dtype, tokens, value_heads * value_dim)
    b, a = rand(dtype, 2, tokens, value_heads)
    if "repeated" in features:
        qkv[:, : 2 * key_dim] = qkv[0, : 2 * key_dim].clone()
        b += 6
        a -= 9
    if "extreme" in features:
        heads.log_rates.fill_(4.0)
        a[:, 0] += 100
        a[:, 1] -= 12
        a[::16, 2] += 60
        a[:, 2] -= 8

    # Reading a page that holds no state of the sequence's spoils all.
    inputs = qkv.new_full((1 + 2 * len(spans), *heads.shapes[0]), torch.nan)
    states = qkv.new_full((len(inputs), *heads.shapes[1]), torch.nan, dtype=torch.float32)
    want, want_inputs, want_states = [], inputs.double(), states.double()
    tables, table_start, start = [0, 0], [], 0
    for index, (past, count) in enumerate(spans):
        table_start.append(len(tables) if count else 0)
        old, new = 2 * index + 2, 2 * index + 1
        tables += [old, new]
        if past:
            want_inputs[old], want_states[old] = inputs[old].normal_(), states[old].normal_()
        if count:
            rows = [x[start : start + count].double() for x in (qkv, z, b, a)]
            held = want_inputs[old].nan_to_num(), want_states[old].nan_to_num()
            result, want_inputs[new], want_states[new] = recurrence(heads, *rows, *held)
            want.append(result)
        start += count

    pools = States(addresses(inputs, states), ints(tables), ints(table_start), ints(list(map(sum, spans))))
    out = torch.full_like(z, torch.nan)
    arguments = *as_projected(heads, qkv, z, b, a), pools, heads, out
    decodes = next((index for index, count in enumerate(counts) if count > 1), len(spans))
    if decodes:
        delta_step(*arguments, num_seqs=decodes, pdl=PDL)
    if decodes < len(spans):
        starts = ints([0, *counts]).cumsum(0, dtype=torch.int32)
        sequences = range(decodes, len(spans))
        varlen_delta_net(*arguments, query_start=starts, sequences=sequences, max_query_len=max(counts), pdl=PDL)
    # On a GPU, products with the state have 10 bits in half precision.
    allowed = TOLERANCE[dtype] * (3 if dtype == torch.float16 and out.is_cuda else 1)
    assert relative_error([out[:start]], [torch.cat(want)]) < allowed
    assert relative_error([states.nan_to_num()], [want_states.nan_to_num()]) < allowed
    assert torch.equal(states.isnan(), want_states.isnan())
    torch.testing.assert_close(inputs.double(), want_inputs, rtol=0, atol=0, equal_nan=True)
