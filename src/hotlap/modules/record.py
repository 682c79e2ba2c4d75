"""Records the calls of some modules, keeps a few of each kind, and finds out what stands in the way of tuning them."""

import contextlib
import pickle
import random
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from hotlap.errors import Unsupported
from hotlap.graphs.calls import Binder, Form, Tensors, copies, flatten, pick_tensors, same_values, unflatten
from hotlap.graphs.graph import Graph, Snapshot
from hotlap.graphs.record import intercepting, named_arguments, snapshot_arguments, snapshot_result
from hotlap.graphs.shapes import Sizes, sizes_of
from hotlap.guard.weights import WeightValues
from hotlap.modules.obstacles import guard_of
from hotlap.modules.profile import Node
from hotlap.modules.workload import Workload
from hotlap.torch_compat import is_autocasting, num_edits

MOST_GRAPHS = 6
FIRST_CALLS_KEPT = 2  # and the smallest and the largest


class Flat(nn.Module):
    """What a backend builds from: one kind of call of a module, as a function from tensors to a tuple of tensors."""

    def __init__(self, inner: nn.Module, inputs: Form, outputs: Form) -> None:
        super().__init__()
        self.inner, self.inputs, self.outputs, self.training = inner, inputs, outputs, False

    def forward(self, *tensors: torch.Tensor) -> Tensors:
        return tuple(pick_tensors(self.outputs, self.whole(*tensors)))

    def whole(self, *tensors: torch.Tensor) -> Any:
        args, kwargs = unflatten(self.inputs, iter(tensors))
        return type(self.inner).forward(self.inner, *args, **kwargs)  # The instance's own may be the tuned one.

    def describe(self, tensors: Tensors) -> Snapshot:
        args, kwargs = unflatten(self.inputs, iter(tensors))
        return snapshot_arguments(named_arguments(Binder(self.inner.forward).signature, tuple(args), kwargs))

    def names(self, tensors: Tensors) -> list[str]:
        """The access path of each input."""
        from_paths = self.describe(tuple(torch.empty(index, device="meta") for index in range(len(tensors))))
        by_index = {shape[0]: path.access for path, (shape, _) in from_paths.tensors.items()}
        return [by_index.get(index, f"input {index}") for index in range(len(tensors))]


def key_of(form: Form, tensors: Sequence[torch.Tensor]) -> Hashable:
    """Calls with the same key are one graph."""
    return form, tuple((tensor.dim(), tensor.dtype, tensor.device) for tensor in tensors)


@dataclass
class Recorded:
    graph: Graph
    flat: Flat
    seen: list[Sizes] = field(default_factory=list)
    kept: dict[object, Tensors] = field(default_factory=dict)

    @property
    def samples(self) -> list[Tensors]:
        """Other sizes are made from the first, so those with an empty tensor come last."""
        distinct = {id(tensors): tensors for tensors in self.kept.values()}.values()
        return sorted(distinct, key=lambda tensors: sum(not tensor.numel() for tensor in tensors))

    def keep(self, tensors: Tensors) -> None:
        if len(self.seen) < FIRST_CALLS_KEPT:
            self.kept[len(self.seen)] = tensors
        self.kept["smallest"] = min(self.kept.get("smallest", tensors), tensors, key=_elements)
        self.kept["largest"] = max(self.kept.get("largest", tensors), tensors, key=_elements)
        self.seen.append(sizes_of(tensors))


def _elements(tensors: Tensors) -> int:
    return sum(tensor.numel() for tensor in tensors)


class Recorder:
    """Of one module. `obstacle` is why it cannot be tuned whole; `strays` are reasons why some of its calls cannot."""

    def __init__(self, node: Node) -> None:
        self.node, self.bind = node, Binder(node.module.forward)
        self.graphs: dict[Hashable, Recorded] = {}
        self.obstacle: str | None = None
        self.strays: Counter[str] = Counter()

    def around(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.obstacle:
            return forward(*args, **kwargs)
        try:
            tensors: list[torch.Tensor] = []
            form = flatten(self.bind(args, kwargs), tensors)
            _check_call(tensors)
        except Unsupported as reason:
            self.strays[str(reason)] += 1
            return forward(*args, **kwargs)
        before = copies(tensors)
        output = forward(*args, **kwargs)
        try:
            after: list[torch.Tensor] = []
            if flatten(self.bind(args, kwargs), after) != form or not same_values(after, before):
                raise Unsupported("it changes its arguments")
            self._add(form, before, output)
        except Unsupported as reason:
            self.strays[str(reason)] += 1
        return output

    def _add(self, form: Form, tensors: Tensors, output: Any) -> None:
        results: list[torch.Tensor] = []
        outputs, key = flatten(output, results), key_of(form, tensors)
        if not results:
            raise Unsupported("it returns no tensor")
        if key not in self.graphs:
            _check_round_trip(form, tensors)
            _check_round_trip(outputs, results)
            name = f"{self.node.path}.forward".lstrip(".") + (f" {len(self.graphs) + 1}" if self.graphs else "")
            self.graphs[key] = Recorded(Graph(name), Flat(self.node.module, form, outputs))
        recorded = self.graphs[key]
        if len(self.graphs) > MOST_GRAPHS:
            self.obstacle = f"it is called in over {MOST_GRAPHS} ways: a number that varies should be a tensor"
        elif outputs != recorded.flat.outputs:
            self.obstacle = "its result has plain values, or a structure, that vary from call to call"
        recorded.graph.calls.append((recorded.flat.describe(tensors), snapshot_result(output)))
        recorded.keep(tensors)

    def finish(self) -> None:
        if self.strays.total() >= sum(len(recorded.seen) for recorded in self.graphs.values()):
            self.obstacle = self.obstacle or next(iter(self.strays), "it was not called again")
        try:
            for recorded in () if self.obstacle else self.graphs.values():
                check_repeatable(recorded.flat, recorded.kept["smallest"])
        except Unsupported as reason:
            self.obstacle = str(reason)


def record(workload: Workload, nodes: Sequence[Node]) -> list[Recorder]:
    recorders = [Recorder(node) for node in nodes]
    with contextlib.ExitStack() as stack:
        for recorder in recorders:
            stack.enter_context(intercepting(recorder.node.module, recorder.around))
        workload.run()
    for recorder in recorders:
        recorder.finish()
    return recorders


def _check_call(tensors: Sequence[torch.Tensor]) -> None:
    if not tensors:
        raise Unsupported("it takes no tensor")
    if any(tensor.layout != torch.strided or tensor.is_nested for tensor in tensors):
        raise Unsupported("it takes a sparse or nested tensor")
    if is_autocasting():
        raise Unsupported("autocast is on: convert the model to that dtype instead")


def _check_round_trip(form: Form, tensors: Sequence[torch.Tensor]) -> None:
    with contextlib.suppress(TypeError, ValueError, AttributeError):
        if flatten(unflatten(form, iter(tensors)), []) == form:
            return
    raise Unsupported("it takes or returns a container that cannot be built again from its items")


def check_repeatable(flat: Flat, tensors: Tensors) -> None:
    """A runner would not repeat what the Python code does beside computing its result."""
    module = flat.inner
    sample = copies(tensors)
    guard = guard_of(module)
    # Batch normalisation and its like write to buffers without counting the edit.
    small = [weight for weight in guard.weights if not isinstance(weight, nn.Parameter)]
    buffers = copies(small)
    values = WeightValues(guard.weights)
    before = values.read()
    random_state = _random_state(sample[0].device)
    flat(*sample)
    if any(map(num_edits, sample)):  # An edit such as `clamp_` may leave a sample's values as they are.
        raise Unsupported("it changes its arguments")
    if random_state != _random_state(sample[0].device):
        raise Unsupported("it draws random numbers")
    now = guard_of(module)
    is_same = now.settings == guard.settings and now.addresses == guard.addresses
    if not is_same or values.read() != before or not same_values(small, buffers):
        raise Unsupported("it changes its own state in a call")


def _random_state(device: torch.device) -> object:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return [state.tolist() for state in states], random.getstate(), pickle.dumps(np.random.get_state())
