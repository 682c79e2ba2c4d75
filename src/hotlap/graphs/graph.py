"""A graph: calls with the same argument structure, tensor ranks, dtypes, plain values and phase."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from hotlap.graphs.arrangement import Arrangement
from hotlap.graphs.calls import Tensors
from hotlap.graphs.leaves import Path
from hotlap.graphs.shapes import Shapes, Sizes


@dataclass(frozen=True)
class Snapshot:
    """The shapes and plain values on one side of one call. It keeps no tensor alive."""

    tensors: dict[Path, tuple[tuple[int, ...], torch.dtype]]
    others: dict[Path, str]

    @classmethod
    def of(cls, found: Iterable[tuple[Path, Any]]) -> "Snapshot":
        snapshot = cls({}, {})
        for path, value in found:
            if isinstance(value, torch.Tensor):
                snapshot.tensors[path] = (tuple(value.shape), value.dtype)
            else:
                snapshot.others[path] = repr(value)
        return snapshot

    @property
    def structure(self) -> Hashable:
        ranks = frozenset((path, len(shape), dtype) for path, (shape, dtype) in self.tensors.items())
        return ranks, frozenset(self.others.items())

    @property
    def batch(self) -> int:
        return next((shape[0] for shape, _ in self.tensors.values() if shape), 1)


@dataclass
class Graph:
    name: str
    calls: list[tuple[Snapshot, Snapshot]] = field(default_factory=list)  # inputs, outputs
    # For backends that build from tensors. A language model's steps need none of these.
    examples: list[Tensors] = field(default_factory=list)  # the largest first
    shapes: Shapes = ()
    usual_sizes: frozenset[Sizes] = frozenset()  # those at which candidates are timed
    arrangements: dict[Hashable, Arrangement] = field(default_factory=dict)  # of the original's results
    saved: dict[str, Any] | None = None  # A loaded graph has its description, and no calls.

    def to_dict(self) -> dict[str, Any]:
        if self.saved is not None:
            return self.saved
        batches = [inputs.batch for inputs, _ in self.calls]
        return {
            "name": self.name,
            "recorded_calls": len(self.calls),
            "inputs": _describe([inputs for inputs, _ in self.calls], batches),
            "outputs": _describe([outputs for _, outputs in self.calls], batches),
        }


def _describe(snapshots: list[Snapshot], batches: list[int]) -> dict[str, Any]:
    tensors = []
    for path, (first, dtype) in snapshots[0].tensors.items():
        seen = [
            (snapshot.tensors[path][0], batch)
            for snapshot, batch in zip(snapshots, batches, strict=True)
            if path in snapshot.tensors and len(snapshot.tensors[path][0]) == len(first)
        ]
        axes = [[(shape[axis], batch) for shape, batch in seen] for axis in range(len(first))]
        tensors.append(
            {
                **_paths(path),
                "shape": [_name_axis(index, axis) for index, axis in enumerate(axes)],
                "min_shape": [min(axis)[0] for axis in axes],
                "max_shape": [max(axis)[0] for axis in axes],
                "dtype": str(dtype),
            }
        )
    others = [{**_paths(path), "value": value} for path, value in snapshots[0].others.items()]
    return {"tensors": tensors, "other": others}


def _paths(path: Path) -> dict[str, Any]:
    keys = [key if isinstance(key, str | int) else repr(key) for key in path.semantic]
    return {"access_path": path.access, "semantic_path": keys}


def _name_axis(index: int, sizes_and_batches: list[tuple[int, int]]) -> int | str:
    size, batch = sizes_and_batches[0]
    if all(other == size for other, _ in sizes_and_batches):
        return size
    follows = size % max(batch, 1) == 0 and all(s * batch == size * b for s, b in sizes_and_batches)
    return f"batch{index}" if follows else f"dim{index}"
