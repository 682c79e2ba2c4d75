"""Makes the calls on which a graph's candidates are verified: the samples, and the ends of each range."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from hotlap.backends import Runner
from hotlap.errors import Unsupported, describe
from hotlap.graphs.arrangement import Keys, learn_arrangement
from hotlap.graphs.calls import Tensors, copies, flatten, same_values
from hotlap.graphs.graph import Graph
from hotlap.graphs.record import snapshot_result
from hotlap.graphs.shapes import OutOfRange, corners, resize, sizes_of
from hotlap.guard.guard import Guard
from hotlap.modules.record import Flat, check_repeatable
from hotlap.tuning.reference import reference_dtype, upcast, widened
from hotlap.tuning.search import Case
from hotlap.tuning.verify import Expectation


def make_cases(flat: Flat, graph: Graph, samples: Sequence[Tensors], ends_must_work: bool = False) -> list[Case]:
    """Also sets the graph's examples and arrangements, and adds the new shapes to its tables."""
    made: list[tuple[Case, Tensors]] = []
    for name, tensors in _inputs(graph, samples):
        try:
            result = flat.whole(*(inputs := copies(tensors)))
        except Exception as error:
            if name == "sample" or (ends_must_work and name in ("largest", "smallest")):
                raise OutOfRange(f"the original fails on {_shapes(tensors)} ({describe(error)})") from error
            continue  # Sizes that the samples varied may depend on each other.
        stock: list[torch.Tensor] = []
        if flatten(result, stock) != flat.outputs:
            raise Unsupported("its result has plain values, or a structure, that vary with the inputs")
        arrangement = learn_arrangement(inputs, stock, Guard(flat.inner).weights)
        graph.arrangements.setdefault(Keys.of(inputs).key_for(arrangement, stock), arrangement)
        graph.calls += [] if name in ("sample", "shifted") else [(flat.describe(tensors), snapshot_result(result))]
        twin = samples[0] if name == "shifted" else None
        run = functools.partial(_run, tensors, twin, [(tensor.dtype, tensor.device) for tensor in stock])
        made.append((Case(f"{name} {_shapes(tensors)}", run, expectation_for(flat, tensors, copies(stock))), tensors))

    made.sort(key=lambda pair: -sum(tensor.numel() for tensor in pair[1]))
    graph.examples = [tensors for _, tensors in made]
    if len(sized := list({sizes_of(tensors): tensors for tensors in graph.examples}.values())) > 1:
        flat(*copies(sized[-2]))  # By now its caches are full, but it may still note the last call's sizes.
        check_repeatable(flat, sized[-1])
    # The stock error of a few numbers is itself noisy, so every case gets the allowance of the worst.
    allowed = max(case.expectation.allowed for case, _ in made)
    return [dataclasses.replace(c, expectation=dataclasses.replace(c.expectation, allowed=allowed)) for c, _ in made]


def _inputs(graph: Graph, samples: Sequence[Tensors]) -> Iterator[tuple[str, Tensors]]:
    yield from (("sample", tensors) for tensors in samples)
    yield "shifted", _shifted(samples[0])  # Other values at a known shape expose a candidate that remembers results.
    known = {sizes_of(tensors) for tensors in samples}
    wanted = [(name, resize(samples[0], graph.shapes, sizes)) for name, sizes in corners(graph.shapes)]
    for sizes in sorted(graph.usual_sizes):
        pairs = (
            pair for shape, size in zip(graph.shapes, sizes, strict=True) for pair in zip(shape, size, strict=True)
        )
        wanted.append(("timed", resize(samples[0], graph.shapes, dict(pairs))))  # type: ignore[arg-type]
    for name, tensors in wanted:
        if sizes_of(tensors) not in known:
            known.add(sizes_of(tensors))
            yield name, tensors


def _shifted(tensors: Tensors) -> Tensors:
    """Whole numbers may be offsets or sizes, and a wrong one can stop a GPU for good. Rows of them are ids or masks."""
    return tuple(t.roll(1, -1) if t.dim() > (0 if t.is_floating_point() else 1) else t for t in tensors)


def _shapes(tensors: Tensors) -> str:
    return " ".join(dict.fromkeys(str(list(tensor.shape)) for tensor in tensors))


def _run(
    tensors: Tensors, twin: Tensors | None, kinds: list[tuple[torch.dtype, torch.device]], runner: Runner
) -> object:
    """`twin` is a call of the same shapes with other values."""
    inputs = copies(tensors)
    outputs = runner(*inputs)
    if not isinstance(outputs, tuple | list) or not all(isinstance(output, torch.Tensor) for output in outputs):
        raise TypeError(
            f"a runner returns a tuple of tensors, as the module given to build() does, not {type(outputs)}"
        )
    if [(output.dtype, output.device) for output in outputs] != kinds:
        raise TypeError("its outputs' number, dtypes or devices are not the original's")
    if not same_values(inputs, tensors):
        raise RuntimeError("it changes its inputs")
    if twin is not None:
        kept = copies(outputs)
        runner(*copies(twin))
        if not same_values(outputs, kept):
            raise RuntimeError("a later call overwrites its results")
    return outputs


def expectation_for(flat: Flat, tensors: Tensors, stock: Tensors) -> Expectation:
    floats = [tensor for tensor in (*flat.parameters(), *tensors) if tensor.is_floating_point()]
    narrowest = min(floats, key=lambda tensor: tensor.element_size(), default=None)
    convolves = any(isinstance(layer, nn.modules.conv._ConvNd | nn.RNNBase) for layer in flat.modules())
    if narrowest is None or (dtype := reference_dtype(narrowest.dtype, narrowest.device, convolves)) is None:
        return Expectation.exact(stock)
    try:
        return Expectation.like_stock(stock, _reference(flat, tensors, dtype))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise Unsupported(f"it does not run in {dtype}, which its reference needs ({describe(error)})") from error


def _reference(flat: Flat, tensors: Tensors, dtype: torch.dtype) -> Tensors:
    inputs = tuple(widened(tensor, dtype) for tensor in copies(tensors))
    try:
        weights = {name: widened(weight, dtype) for name, weight in (*flat.named_parameters(), *flat.named_buffers())}
        return torch.func.functional_call(flat, weights, inputs)  # type: ignore[no-any-return]
    except torch.OutOfMemoryError:
        weights = {}
    with upcast(flat, dtype):
        return flat(*inputs)  # type: ignore[no-any-return]
