"""Stands in for a tuned module's `forward`, and sends each call to its graph's winner or to the original code."""

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import nn

from hotlap import torch_compat
from hotlap.backends import Runner
from hotlap.errors import Unsupported, describe
from hotlap.graphs.arrangement import Arrangement, Keys, arrange, learn_arrangement, memory_of, repeats
from hotlap.graphs.calls import Binder, Tensors, flatten, unflatten
from hotlap.graphs.graph import Graph
from hotlap.graphs.shapes import misfit, sizes_of
from hotlap.guard.digest import settings_digest
from hotlap.guard.guard import Guard
from hotlap.guard.weights import WeightValues
from hotlap.modules.obstacles import guard_of
from hotlap.modules.record import Flat, key_of
from hotlap.modules.screen import Screen
from hotlap.tuning.attach import Override
from hotlap.tuning.meters import nvtx_is_on, nvtx_range
from hotlap.tuning.report import Findings
from hotlap.tuning.verify import Expectation

MOST_REMEMBERED = 4096  # shapes whose route is known
# A runner and the original may each be as far from the reference as is allowed, and a call is no sample.
LENIENCY = 3


class _Thread(threading.local):
    in_runner = False


_thread = _Thread()


@dataclass
class Route:
    graph: Graph
    flat: Flat
    samples: Sequence[Tensors]
    backend: str
    runner: Runner | None  # None for the original code
    screen: Screen = field(default_factory=Screen)
    allowed_error: float = 0.0
    refused: dict[Hashable, str] = field(default_factory=dict)  # kinds of calls, and why

    def __post_init__(self) -> None:
        self.key = key_of(self.flat.inputs, self.samples[0])
        self.names = self.flat.names(self.samples[0])
        self.on_gpu = any(tensor.is_cuda for tensor in self.samples[0])
        self.copies_weights = self.runner is not None and not hasattr(self.runner, "rebind")
        self.settings = None
        if hasattr(self.runner, "artefact"):
            # Taken now, because the module may have changed by the time that it is saved.
            self.settings = settings_digest(self.flat.inner)
            self.copies_weights |= Guard(self.flat.inner).has_loose_weights  # An export makes constants of them.
        # A replay runs none of the module's code, so the look at the module can happen while the GPU works.
        self.replay: Runner | None = None if self.copies_weights else getattr(self.runner, "replay", None)


class TunedForward(Override):
    def __init__(self, module: nn.Module, findings: Findings, routes: Sequence[Route], no_route: str = "") -> None:
        """`no_route` is the reason to give if there are no routes."""
        super().__init__(module, "forward", findings)
        self.routes, self.no_route = {route.key: route for route in routes}, no_route
        self.known: dict[Hashable, tuple[Route, list[int], Keys]] = {}
        self.bind, self.nvtx = Binder(self.original), nvtx_is_on()
        self.__code__ = type(module).forward.__code__  # torch.export reads it.
        self.lock = threading.Lock()
        self.suspect = False  # whether the last look found a change
        self.refused: tuple[Guard, str] | None = None
        if any(route.runner for route in routes):
            self._adopt(guard_of(module))
            self.verified_paths = set(self.guard.settings)
            self.verified_values = self.values.read()
            self.weights_moved = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _thread.in_runner:
            return self.original(*args, **kwargs)
        try:
            result = self.dispatch(args, kwargs)
        except Exception as error:
            # If the call itself is at fault, the original raises the error that the caller expects.
            reason = str(error) if isinstance(error, Unsupported) else f"the tuned code failed ({describe(error)})"
            self.findings.count_fallback(f"{type(self.owner).__name__}: {reason}")
        else:
            self.findings.count_tuned()
            if result is not None:
                return result
        return self.original(*args, **kwargs)

    def dispatch(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result, or None if the original code won. Raises `Unsupported` if that has to run for another reason."""
        if not self.routes:
            raise Unsupported(self.no_route)
        tensors: list[torch.Tensor] = []
        exact: list[Hashable] = [*kwargs]
        for value in (*args, *kwargs.values()):
            if type(value) is torch.Tensor:
                tensors.append(value)
                exact.append(None)
            else:
                exact.append(flatten(value, tensors))
        for tensor in tensors:
            exact += (tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
        exact.append(repeats(tensors))
        route, order, keys = self.known.get(key := tuple(exact)) or self._find(key, args, kwargs)
        if route.runner is None:
            return None
        self._check_modes(tensors)
        if route.refused and (reason := route.refused.get(keys.kind)):
            raise Unsupported(reason)
        given = [tensors[index] for index in order]
        inputs = [tensor.contiguous() for tensor in given]
        if route.screen.rules:
            _check_may_wait(route)
            if objection := route.screen.objection(inputs):
                trait = f"{route.names[objection[0]]} {objection[1]}"
                raise Unsupported(f"{trait}, and for such a call {route.backend} may differ from the original")
        outputs = self._run(route, route.replay, inputs) if route.replay and not self.suspect else None
        if outputs is None or not self.guard.holds():
            self._look(route)
            outputs = self._run(route, route.runner, inputs)
        arrangement = keys.find(route.graph.arrangements, outputs) or self._learn(route, keys, given, outputs)
        is_replayed = getattr(route.runner, "cuda_graph", False)  # Nothing in it can depend on values.
        outputs = arrange(arrangement, given, outputs, self.weights_memory, check=not is_replayed)
        return unflatten(route.flat.outputs, iter(outputs))

    def weights_changed(self) -> bool:
        now = self.guard if self.guard.holds() else Guard(self.owner)
        return self.weights_moved or now.addresses != self.guard.addresses or self.values.read() != self.verified_values

    def close(self) -> None:
        self.routes, self.known, self.no_route = {}, {}, "the model was untuned"
        self.refused = None
        for name in ("guard", "values"):
            vars(self).pop(name, None)

    def _run(self, route: Route, runner: Runner, tensors: list[torch.Tensor]) -> Any:
        if self.nvtx:
            with nvtx_range(f"{route.graph.name} {route.backend}"):
                return _unrouted(runner, tensors)
        return _unrouted(runner, tensors)

    def _learn(self, route: Route, keys: Keys, given: list[torch.Tensor], outputs: Any) -> Arrangement:
        """The runner was verified on contiguous tensors that were all distinct. The original may tell others apart."""
        _check_may_wait(route)
        stock: list[torch.Tensor] = []
        try:
            form = flatten(_unrouted(route.flat.whole, given), stock)
        except Exception as error:
            raise Unsupported(f"the original fails on such a call ({type(error).__name__})") from error
        try:
            if form != route.flat.outputs or Expectation(stock, LENIENCY * route.allowed_error).check(outputs)[1]:
                raise Unsupported("the original gives another result for such strides, or for a tensor passed twice")
            arrangement = learn_arrangement(given, stock, self.guard.weights)
        except Unsupported as reason:
            route.refused[keys.kind] = str(reason)
            raise
        if len(route.graph.arrangements) < MOST_REMEMBERED:
            route.graph.arrangements[keys.key_for(arrangement, stock)] = arrangement
        return arrangement

    def _find(self, exact: Hashable, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Route, list[int], Keys]:
        """The call's route, the order in which the runner takes its tensors, and the keys of its arrangement."""
        passed: list[torch.Tensor] = []
        form = flatten((args, kwargs), passed)
        given = [tensor.detach() for tensor in passed]  # One tensor may be passed twice.
        tensors: list[torch.Tensor] = []
        route = self.routes.get(key_of(flatten(self.bind(*unflatten(form, iter(given))), tensors), tensors))
        if route is None:
            raise Unsupported("no sample had these arguments, plain values, ranks, dtypes and devices")
        if problem := misfit(route.graph.shapes, sizes_of(tensors), route.names):
            raise Unsupported(f"{problem}: see batch_sizes and dynamic")
        places = {id(tensor): index for index, tensor in enumerate(given)}
        order = [places[id(tensor)] for tensor in tensors]
        found = route, order, Keys.of([passed[index] for index in order])
        if len(self.known) < MOST_REMEMBERED:
            self.known[exact] = found
        return found

    def _check_modes(self, tensors: list[torch.Tensor]) -> None:
        if torch_compat.is_autocasting():
            raise Unsupported("autocast is on")
        if torch_compat.is_intercepted():
            raise Unsupported("the call is being traced or transformed")
        if not torch.is_grad_enabled():
            return
        used = chain(tensors, self.owner.parameters(), self.guard.weights)
        if self.reads_grad_mode or any(tensor.requires_grad for tensor in used):
            raise Unsupported("gradients are on: call it under torch.no_grad() or torch.inference_mode()")

    def _look(self, route: Route) -> None:
        """Raise unless the module would still compute what `route` does."""
        if self.suspect or not self.guard.holds():
            with self.lock:
                self.suspect = True
                self._catch_up()
                self.suspect = False
        if route.copies_weights and (self.weights_moved or self.values.read() != self.verified_values):
            raise Unsupported(f"the weights have changed, and {route.backend} holds a copy: call hotlap.tune again")

    def _catch_up(self) -> None:
        if self.refused and self.refused[0].holds():  # Taking the model in anew costs milliseconds.
            raise Unsupported(self.refused[1])
        self.refused = None
        guard = guard_of(self.owner)
        changes = guard.changes_since(self.guard, self.verified_paths)
        if not changes and _ties(guard) != _ties(self.guard):  # An export merges tied weights.
            changes = ["which weights are tied"]
        if changes:
            self.refused = guard, f"{changes[0]} has changed since tuning: call hotlap.tune again"
            raise Unsupported(self.refused[1])
        has_moved = guard.addresses != self.guard.addresses
        self.weights_moved |= has_moved
        for route in self.routes.values():
            if has_moved and route.runner is not None and not route.copies_weights:
                route.runner.rebind()  # type: ignore[attr-defined]
            if has_moved or list(map(id, guard.weights)) != list(map(id, self.guard.weights)):
                route.graph.arrangements.clear()  # A result may be a weight, or a view of one.
        self._adopt(guard)

    def _adopt(self, guard: Guard) -> None:
        # A CUDA graph may be replayed before the look, so the memory that it reads has to stay allocated.
        self.values = WeightValues(guard.weights)
        self.weights_memory = set(map(memory_of, guard.weights))
        self.reads_grad_mode = guard.code.calls(torch.is_grad_enabled)
        self.guard = guard


def _unrouted(function: Callable[..., Any], tensors: list[torch.Tensor]) -> Any:
    _thread.in_runner = True
    try:
        return function(*tensors)
    finally:
        _thread.in_runner = False


def _ties(guard: Guard) -> list[tuple[int, int]]:
    """For each weight that shares its memory with an earlier one, the places of both."""
    firsts: dict[int, int] = {}
    places = [(firsts.setdefault(address, index), index) for index, address in enumerate(guard.addresses) if address]
    return [(first, index) for first, index in places if first != index]


def _check_may_wait(route: Route) -> None:
    if route.on_gpu and torch.cuda.is_current_stream_capturing():
        raise Unsupported("the caller is capturing a CUDA graph of its own")
