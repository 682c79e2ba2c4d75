"""A large quantised layer is dequantised a few rows at a time."""

import pytest
import torch
from torch import nn

from hotlap.layers.quantized import QuantizedLinear


@pytest.mark.parametrize("name", ["int8", "fp8"])
@pytest.mark.parametrize("has_bias", [False, True])
def test_it_gives_the_results_of_its_whole_weight(monkeypatch, name, has_bias):
    source, x = nn.Linear(8, 10, has_bias), torch.randn(2, 3, 8)
    layer = QuantizedLinear(source.weight, source.bias, name)
    want = nn.functional.linear(x, layer.weight, source.bias)
    rows = []

    def noting(x, weight, bias, linear=nn.functional.linear):
        rows.append(len(weight))
        return linear(x, weight, bias)

    monkeypatch.setattr("hotlap.layers.quantized.MOST_DEQUANTIZED", 4 * 8)
    monkeypatch.setattr(nn.functional, "linear", noting)
    torch.testing.assert_close(layer(x), want)
    assert rows == [4, 4, 2]
