"""How the original lays its results out in memory, and how a runner's are made to lie the same way.

A caller can observe it: `view` needs certain strides, and a write to one tensor shows in all that share its memory.
"""

import operator
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import torch

from hotlap.errors import Unsupported

Tensor = torch.Tensor


class Own(NamedTuple):
    """A result that shares no memory."""

    order: tuple[int, ...]  # of its axes, from the outermost
    shape: torch.Size  # where it was learnt
    strides: tuple[int, ...] | None  # there; None if it is broadcast
    is_dense: bool  # and not a slice of something larger


class Shared(NamedTuple):
    base: int | Tensor  # a weight, or an index into the inputs and then the results
    view: tuple[torch.Size, tuple[int, ...], int] | None  # shape, strides and offset; None for the base itself


Arrangement = tuple[Own | Shared, ...]


class Keys(NamedTuple):
    """Of a call. Calls of one kind have their results arranged alike, but a view's place depends on the sizes."""

    kind: Hashable
    exact: Hashable

    @classmethod
    def of(cls, inputs: Sequence[Tensor]) -> "Keys":
        kind = tuple(map(_layout, inputs)), repeats(inputs)
        return cls(kind, (kind, tuple((tensor.shape, tensor.stride()) for tensor in inputs)))

    def key_for(self, arrangement: Arrangement, results: Sequence[Tensor]) -> Hashable:
        has_views = any(isinstance(one, Shared) and one.view for one in arrangement)
        return self.exact if has_views else (self.kind, _long_axes(results))

    def find(self, known: Mapping[Hashable, Arrangement], results: Sequence[Tensor]) -> Arrangement | None:
        return known.get(self.exact) or known.get((self.kind, _long_axes(results)))


def _layout(tensor: Tensor) -> Hashable:
    """The order of its axes, and which of them can be merged with the next: that decides whether `view` works."""
    axes = [axis for axis in _order(tensor) if tensor.shape[axis] > 1]
    strides = [tensor.stride(axis) for axis in axes]
    packed = [*(tensor.stride(axis) * tensor.shape[axis] for axis in axes), 1][1:]
    return tuple(axes), tuple(map(operator.eq, strides, packed)), tuple(map(bool, strides))


def _long_axes(tensors: Sequence[Tensor]) -> Hashable:
    """Where an axis of one element stands tells nothing about where a longer one would."""
    return tuple([size > 1 for tensor in tensors for size in tensor.shape])


def repeats(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    """For each tensor, the first place at which that very object stands."""
    ids = list(map(id, tensors))
    return tuple(map(ids.index, ids))


def memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def learn_arrangement(inputs: Sequence[Tensor], results: Sequence[Tensor], weights: Sequence[Tensor]) -> Arrangement:
    bases: list[tuple[int | Tensor, Tensor]] = [*enumerate(inputs), *((weight, weight) for weight in weights)]
    found: dict[int, Own | Shared] = {}
    for index in sorted(range(len(results)), key=lambda i: (not _is_dense(results[i]), -results[i].numel())):
        result = results[index]
        if (same := next((key for key, base in bases if base is result), None)) is not None:
            found[index] = Shared(same, None)
        elif sharers := [(key, base) for key, base in bases if _overlap(base, result)]:
            key, base = sharers[0]
            if len({id(other) for other in inputs if _overlap(other, result)}) > 1:
                raise Unsupported("a result is a view of arguments that overlap")
            is_given = isinstance(key, Tensor) or key < len(inputs)
            if base.dtype != result.dtype or not (is_given or (_is_dense(base) and _lies_in(result, base))):
                raise Unsupported("its results share a part of their memory")
            offset = int(result.storage_offset() - base.storage_offset())
            found[index] = Shared(key, (result.shape, result.stride(), offset))
            bases.append((len(inputs) + index, result))
        else:
            is_dense = _is_dense(result)
            is_broadcast = not is_dense and _footprint(result, result).sum() < result.numel()
            found[index] = Own(_order(result), result.shape, None if is_broadcast else result.stride(), is_dense)
            bases.append((len(inputs) + index, result))
    return tuple(found[index] for index in range(len(results)))


def arrange(
    arrangement: Arrangement, inputs: Sequence[Tensor], results: Sequence[Tensor], weights: Collection[int], check: bool
) -> list[Tensor]:
    """`weights` has their `memory_of`. With `check`, a view's place may depend on the inputs' values."""
    taken = set(map(memory_of, inputs))
    found = [*inputs, *results]
    for index, one in enumerate(arrangement, len(inputs)):
        if isinstance(one, Own):
            memory = memory_of(found[index])
            found[index] = _laid_out(found[index], one, memory in taken or memory in weights)
            taken.add(memory)
    shared = [(index, one) for index, one in enumerate(arrangement, len(inputs)) if isinstance(one, Shared)]
    for index, (key, view) in sorted(shared, key=lambda pair: pair[1].view is None):  # A view may be returned twice.
        base = key if isinstance(key, Tensor) else found[key]
        result = base if view is None else base.as_strided(view[0], view[1], base.storage_offset() + view[2])
        if check and not _is_close(result, found[index]):
            raise Unsupported("which memory its results share depends on the inputs' values")
        found[index] = result
    return found[len(inputs) :]


def _is_close(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    return torch.equal(first, second) or torch.allclose(first, second, rtol=1e-2, atol=1e-5, equal_nan=True)


def _laid_out(result: Tensor, own: Own, must_copy: bool) -> Tensor:
    strides = own.strides if result.shape == own.shape else None
    if not must_copy:
        if result.stride() == strides:
            return result
        if result.permute(own.order).is_contiguous() and (own.is_dense or strides is None):
            # Only the strides of axes with one element are left to differ.
            return result if strides is None else result.as_strided(own.shape, strides)
    if strides is not None:
        return result.new_empty_strided(own.shape, strides).copy_(result)
    return torch.empty_permuted(result.shape, own.order, dtype=result.dtype, device=result.device).copy_(result)


def _order(tensor: Tensor) -> tuple[int, ...]:
    """An axis that is broadcast keeps its place."""
    strides = tensor.stride()
    by_stride = iter(sorted((axis for axis, stride in enumerate(strides) if stride), key=lambda axis: -strides[axis]))
    return tuple(next(by_stride) if stride else axis for axis, stride in enumerate(strides))


def _is_dense(tensor: Tensor) -> bool:
    return tensor.permute(_order(tensor)).is_contiguous()


def _extent(tensor: Tensor) -> tuple[int, int]:
    """In bytes of its storage."""
    start = int(tensor.storage_offset())
    length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start * tensor.element_size(), (start + length) * tensor.element_size()


def _lies_in(inner: Tensor, outer: Tensor) -> bool:
    return _extent(outer)[0] <= _extent(inner)[0] and _extent(inner)[1] <= _extent(outer)[1]


def _overlap(first: Tensor, second: Tensor) -> bool:
    if not (first.numel() and second.numel()) or memory_of(first) != memory_of(second):
        return False
    return first.dtype != second.dtype or bool((_footprint(first, second) & _footprint(second, first)).any())


def _footprint(tensor: Tensor, other: Tensor) -> Tensor:
    """Which elements it has, of the stretch of memory that holds both."""
    starts, ends = zip(_extent(tensor), _extent(other), strict=True)
    size = tensor.element_size()
    marks = torch.zeros((max(ends) - min(starts)) // size, dtype=torch.bool, device="cpu")
    marks.as_strided(tensor.shape, tensor.stride(), (starts[0] - min(starts)) // size).fill_(True)
    return marks
