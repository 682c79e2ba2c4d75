"""Stands in for a tuned module's `forward`, and sends each call to its graph's winner or to the original code."""

import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hotlap.backends import Runner
from hotlap.errors import Unsupported, describe
from hotlap.graphs.calls import Binder, Tensors, flatten, unflatten
from hotlap.graphs.graph import Graph
from hotlap.graphs.shapes import misfit, sizes_of
from hotlap.modules.digest import settings_digest
from hotlap.modules.record import Flat, key_of
from hotlap.modules.watch import Watch
from hotlap.tuning.attach import Override
from hotlap.tuning.meters import nvtx_is_on, nvtx_range
from hotlap.tuning.report import Findings

MOST_REMEMBERED = 4096  # shapes whose route is known


class _Thread(threading.local):
    in_runner = False


_thread = _Thread()
_autocasting = torch._C._is_any_autocast_enabled
_tracing = torch._C._get_tracing_state
_transforming = torch._C._are_functorch_transforms_active


@dataclass
class Route:
    graph: Graph
    flat: Flat
    samples: Sequence[Tensors]
    backend: str
    runner: Runner | None  # None for the original code

    def __post_init__(self) -> None:
        self.key, self.outputs = key_of(self.flat.inputs, self.samples[0]), self.flat.outputs
        self.names = self.flat.names(self.samples[0])
        self.copies_weights = self.runner is not None and not hasattr(self.runner, "rebind")
        # Taken now, because the module may have changed by the time that it is saved.
        self.settings = settings_digest(self.flat.inner) if hasattr(self.runner, "artefact") else None
        # A replay runs none of the module's code, so the look at the module can happen while the GPU works.
        self.replay: Runner | None = None if self.copies_weights else getattr(self.runner, "replay", None)


class TunedForward(Override):
    def __init__(self, module: nn.Module, findings: Findings, routes: Sequence[Route], no_route: str = "") -> None:
        """`no_route` is the reason to give if there are no routes."""
        super().__init__(module, "forward", findings)
        self.routes, self.no_route = {route.key: route for route in routes}, no_route
        self.known: dict[Hashable, tuple[Route, list[int]]] = {}
        self.bind, self.nvtx = Binder(self.original), nvtx_is_on()
        self.__code__ = type(module).forward.__code__  # torch.export reads it.
        self.lock = threading.Lock()
        self.suspect = False  # whether the last look found a change
        self.refused: tuple[Watch, str] | None = None
        if any(route.runner for route in routes):
            self.watch = Watch(module)
            self.verified, self.values = self.watch.condition, self.watch.values()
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
            exact += (tensor.shape, tensor.dtype, tensor.device)
        route, order = self.known.get(key := tuple(exact)) or self._find(key, args, kwargs)
        if route.runner is None:
            return None
        if torch.is_grad_enabled() or _autocasting() or _tracing() or _transforming():
            self._check_modes(tensors)
        tensors = [tensors[index].contiguous() for index in order]
        outputs = self._run(route, route.replay, tensors) if route.replay and not self.suspect else None
        if outputs is None or not self.watch.sees_no_change():
            self._look(route)
            outputs = self._run(route, route.runner, tensors)
        return unflatten(route.outputs, iter(outputs))

    def weights_changed(self) -> bool:
        now = Watch(self.owner) if not self.watch.sees_no_change() else self.watch
        return self.weights_moved or now.condition.addresses != self.verified.addresses or now.values() != self.values

    def close(self) -> None:
        self.routes, self.known, self.no_route = {}, {}, "the model was untuned"
        self.refused = None
        vars(self).pop("watch", None)

    def _run(self, route: Route, runner: Runner, tensors: list[torch.Tensor]) -> Any:
        _thread.in_runner = True
        try:
            if self.nvtx:
                with nvtx_range(f"{route.graph.name} {route.backend}"):
                    return runner(*tensors)
            return runner(*tensors)
        finally:
            _thread.in_runner = False

    def _find(self, exact: Hashable, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Route, list[int]]:
        """The call's route, and the order in which the runner takes its tensors."""
        given: list[torch.Tensor] = []
        form = flatten((args, kwargs), given)
        given = [tensor.detach() for tensor in given]  # One tensor may be passed twice.
        tensors: list[torch.Tensor] = []
        route = self.routes.get(key_of(flatten(self.bind(*unflatten(form, iter(given))), tensors), tensors))
        if route is None:
            raise Unsupported("no sample had these arguments, plain values, ranks, dtypes and devices")
        if problem := misfit(route.graph.shapes, sizes_of(tensors), route.names):
            raise Unsupported(f"{problem}: see batch_sizes and dynamic")
        places = {id(tensor): index for index, tensor in enumerate(given)}
        found = (route, [places[id(tensor)] for tensor in tensors])
        if len(self.known) < MOST_REMEMBERED:
            self.known[exact] = found
        return found

    def _check_modes(self, tensors: list[torch.Tensor]) -> None:
        if _autocasting():
            raise Unsupported("autocast is on")
        if _tracing() or _transforming():
            raise Unsupported("the call is being traced or transformed")
        if any(tensor.requires_grad for tensor in tensors) or any(w.requires_grad for w in self.owner.parameters()):
            raise Unsupported("gradients are on: call it under torch.no_grad() or torch.inference_mode()")

    def _look(self, route: Route) -> None:
        """Raise unless the module would still compute what `route` does."""
        if self.suspect or not self.watch.sees_no_change():
            with self.lock:
                self.suspect = True
                self._catch_up()
                self.suspect = False
        if route.copies_weights and (self.weights_moved or self.watch.values() != self.values):
            raise Unsupported(f"the weights have changed, and {route.backend} holds a copy: call hotlap.tune again")

    def _catch_up(self) -> None:
        if self.refused and self.refused[0].sees_no_change():  # Taking the model in anew costs milliseconds.
            raise Unsupported(self.refused[1])
        watch, self.refused = Watch(self.owner), None
        if name := watch.condition.change_since(self.verified):
            self.refused = (watch, f"{name} has changed since tuning: call hotlap.tune again")
            raise Unsupported(self.refused[1])
        if watch.condition.addresses != self.watch.condition.addresses:
            self.weights_moved = True
            for route in self.routes.values():
                if route.runner is not None and not route.copies_weights:
                    route.runner.rebind()  # type: ignore[attr-defined]
        self.watch = watch
