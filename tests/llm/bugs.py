"""Bugs to plant in the fused runner, which verification must find."""

import dataclasses

from hotlap.kernels.paged import Heads
from hotlap.llm import kernel_search


def plant(monkeypatch, change):
    """`change` takes the decoder that was read from a model, and returns another."""
    read = kernel_search.read_model
    monkeypatch.setattr(kernel_search, "read_model", lambda model: change(read(model)))


def in_each(kind, **changes):
    """In every piece of this class, give fields these values, or what these functions make of their old ones."""

    def changed(piece):
        if isinstance(piece, list):
            return list(map(changed, piece))
        if isinstance(piece, dict):
            return {name: changed(one) for name, one in piece.items()}
        if dataclasses.is_dataclass(piece):
            fields = changed(vars(piece))
        elif hasattr(piece, "_asdict"):
            fields = changed(piece._asdict())
        else:
            return tuple(map(changed, piece)) if isinstance(piece, tuple) else piece
        if isinstance(piece, kind):
            fields |= {name: new(fields[name]) if callable(new) else new for name, new in changes.items()}
        return type(piece)(**fields)

    return changed


def in_heads(**changes):
    return in_each(Heads, **changes)
