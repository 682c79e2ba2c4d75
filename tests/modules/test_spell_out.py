"""Products with one vector give the same when they are spelled out."""

import pytest
import torch
import torch.nn.functional as F

from hotlap.backends.spell_out import spell_out_vector_products


def rewritten(function, *inputs):
    """Its result, and whether the library's function is still called."""
    targets = []

    def compiler(traced, _):
        spell_out_vector_products(traced)
        targets.extend(node.target for node in traced.graph.nodes)
        return traced.forward

    torch._dynamo.reset()
    result = torch.compile(function, backend=compiler, fullgraph=True, dynamic=False)(*inputs)
    return result, bool({F.linear, F.scaled_dot_product_attention} & set(targets))


@pytest.mark.parametrize(("rows", "outputs"), [(1, 7), (1, 512), (1, 514), (2, 512)])
def test_linear(rows, outputs):
    inputs = torch.randn(rows, 1, 9), torch.randn(outputs, 9), torch.randn(outputs)
    result, kept = rewritten(lambda x, weight, bias: F.linear(x, weight, bias=bias), *inputs)
    torch.testing.assert_close(result, F.linear(*inputs))
    assert kept == (rows > 1)


@pytest.mark.parametrize(
    ("queries", "options", "is_kept"),
    [
        (1, {}, False),
        (1, {"attn_mask": torch.tensor([[0, 1, 1], [0, 0, 0]]).bool().view(2, 1, 1, 3), "scale": 0.7}, False),
        (1, {"attn_mask": torch.tensor([[0.5, -torch.inf, 2.0]])}, False),
        (1, {"is_causal": True}, True),
        (2, {}, True),
    ],
)
def test_attention(queries, options, is_kept):
    def attend(query, key, value):
        return F.scaled_dot_product_attention(query, key, value, **options)

    inputs = torch.randn(2, 4, queries, 8), torch.randn(2, 4, 3, 8), torch.randn(2, 4, 3, 5)
    result, kept = rewritten(attend, *inputs)
    torch.testing.assert_close(result, attend(*inputs))
    assert kept == is_kept


@pytest.mark.parametrize("leading", [(), (3,), (2, 1), (2, 3, 2)])
def test_attention_of_any_rank(leading):
    inputs = torch.randn(*leading, 1, 8), torch.randn(*leading, 3, 8), torch.randn(*leading, 3, 5)
    result, kept = rewritten(lambda *tensors: F.scaled_dot_product_attention(*tensors), *inputs)
    torch.testing.assert_close(result, F.scaled_dot_product_attention(*inputs))
    assert not kept
