"""Bugs to plant in the fused runner, which verification must find."""

import dataclasses

from hotlap.layers.attention import Attention
from hotlap.llm import kernel_search


def plant(monkeypatch, change):
    """`change` takes the decoder that was read from a model, and returns another."""
    read = kernel_search.read_model
    monkeypatch.setattr(kernel_search, "read_model", lambda model: change(read(model)))


def in_heads(**changes):
    def change_layer(layer):
        if not isinstance(layer, Attention):
            return layer
        fields = {name: change(getattr(layer.heads, name)) for name, change in changes.items()}
        return dataclasses.replace(layer, heads=dataclasses.replace(layer.heads, **fields))

    return lambda decoder: dataclasses.replace(decoder, layers=list(map(change_layer, decoder.layers)))
