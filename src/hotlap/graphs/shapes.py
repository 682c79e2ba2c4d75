"""The shapes that a graph accepts: each axis has one size, or a range that it shares with the axes that follow it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from hotlap.errors import Unsupported
from hotlap.graphs.calls import Tensors

Sizes = tuple[tuple[int, ...], ...]  # of each tensor of one call
Ranges = Mapping[tuple[int, int], tuple[int, int]]  # (tensor, axis) -> (lowest, highest)


class Axis(NamedTuple):
    name: str
    low: int
    high: int


Shapes = tuple[tuple[int | Axis, ...], ...]


class OutOfRange(Unsupported):
    """A graph's ranges cannot be verified. `advice` is for a user who asked for them."""

    def __init__(self, reason: str, advice: str = "Narrow batch_sizes or dynamic") -> None:
        super().__init__(reason)
        self.advice = advice


def sizes_of(tensors: Sequence[torch.Tensor]) -> Sizes:
    return tuple(tuple(tensor.shape) for tensor in tensors)


def learn(seen: Sequence[Sizes], declared: Ranges) -> Shapes:
    """Axes that varied together share a range. A declared range extends to that axis of like-sized tensors."""
    columns = {
        (tensor, axis): tuple(sizes[tensor][axis] for sizes in seen)
        for tensor, shape in enumerate(seen[0])
        for axis in range(len(shape))
    }
    axes: dict[object, Axis] = {}

    def describe(place: tuple[int, int]) -> int | Axis:
        column = columns[place]
        alike = [other for other in declared if columns[other] == column]
        leaders = [other for other in alike if other[1] == place[1]] or (alike if len(set(column)) > 1 else [])
        leader = place if place in declared else next(iter(leaders), None)
        sizes = (*column, *(declared[leader] if leader else ()))
        if min(sizes) == max(sizes):
            return column[0]
        key = (column, leader and (leader[1], declared[leader]))
        return axes.setdefault(key, Axis(f"size{len(axes)}", min(sizes), max(sizes)))

    return tuple(tuple(describe((tensor, axis)) for axis in range(len(shape))) for tensor, shape in enumerate(seen[0]))


def axes_of(shapes: Shapes) -> list[Axis]:
    return list(dict.fromkeys(axis for shape in shapes for axis in shape if isinstance(axis, Axis)))


def misfit(shapes: Shapes, sizes: Sizes, names: Sequence[str]) -> str | None:
    """Why tensors of these sizes are not among `shapes`, if they are not."""
    bound: dict[Axis, tuple[int, str]] = {}
    for name, shape, actual in zip(names, shapes, sizes, strict=True):
        for index, (axis, size) in enumerate(zip(shape, actual, strict=True)):
            place = f"axis {index} of {name}"
            if isinstance(axis, int):
                if size != axis:
                    return f"{place} was tuned for size {axis} only"
            elif not axis.low <= size <= axis.high:
                return f"{place} was tuned for sizes {axis.low} to {axis.high}"
            elif bound.setdefault(axis, (size, place))[0] != size:
                return f"{place} was tuned to be as long as {bound[axis][1]}"
    return None


def resize(tensors: Tensors, shapes: Shapes, sizes: Mapping[Axis, int]) -> Tensors:
    """Cut or repeat the values along the axes in `sizes`, so that they stay as valid as ids or masks."""
    resized = []
    for tensor, shape in zip(tensors, shapes, strict=True):
        for index, axis in enumerate(shape):
            if isinstance(axis, Axis) and axis in sizes:
                if sizes[axis] and not tensor.shape[index]:
                    reason = f"a tensor of shape {list(tensor.shape)} is empty, so no other size can be made from it"
                    raise OutOfRange(reason, "Give a sample that is not empty")
                tensor = tensor.index_select(
                    index, torch.arange(sizes[axis], device=tensor.device) % tensor.shape[index]
                )
        resized.append(tensor)
    return tuple(resized)


def corners(shapes: Shapes) -> Iterator[tuple[str, dict[Axis, int]]]:
    """The sizes at which to verify: both ends, the middle, and each axis at its lowest alone."""
    if axes := axes_of(shapes):
        highest = {axis: axis.high for axis in axes}
        yield "largest", highest
        yield "smallest", {axis: axis.low for axis in axes}
        yield "middle", {axis: (axis.low + axis.high + 1) // 2 for axis in axes}
        for axis in axes if len(axes) > 1 else ():
            yield "mixed", highest | {axis: axis.low}
