"""Tries to break a candidate with values unlike the samples'. Where only those break it, it gets a screen."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from hotlap.backends import Backend, Runner
from hotlap.graphs.calls import Tensors, copies, flatten, same_values
from hotlap.graphs.graph import Graph
from hotlap.guard.guard import Guard
from hotlap.modules.cases import expectation_for
from hotlap.modules.record import Flat
from hotlap.modules.rehearsal import Rehearsal
from hotlap.modules.screen import Screen
from hotlap.modules.state import State
from hotlap.modules.unusual import Input, Variant, variants_of
from hotlap.tuning.verify import FULL_PRECISION_ERROR, Expectation

MOST_COLUMNS = 64  # for each to have a highest index of its own
MOST_INPUTS = 8  # The others get only the rules that need no trial.
# Such values are worse conditioned than real ones, and what they are meant to find is far larger than rounding.
LEAST_ALLOWED = 10 * FULL_PRECISION_ERROR
LENIENCY = 3


@dataclasses.dataclass
class Probe:
    name: str
    tensors: Tensors
    variant: Variant
    outcome: Expectation | Exception | None = None  # the original's, once it is needed


class Probes:
    def __init__(self, flat: Flat, graph: Graph, samples: Sequence[Tensors]) -> None:
        self.flat = flat
        self.graph = graph
        self.samples = samples
        self.screens: dict[int, Screen] = {}  # by the id of each runner that has passed
        self.has_refused = False

    def problem_of(self, backend: Backend, runner: Runner, allowed: float) -> str | None:
        """`allowed` is its error on the samples, at most."""
        screen = Screen()
        for probe in () if getattr(backend, "runs_own_kernels", False) else self._probes:
            if screen.objection(probe.tensors) and not probe.variant.is_assumed:
                continue
            problem = "it is not tried" if probe.variant.is_assumed else self._difference(probe, runner, allowed)
            if problem is None:
                continue
            wider = screen.with_rules(probe.variant.rules)
            is_caught = wider.objection(probe.tensors) and not any(map(wider.objection, self.samples))
            if is_caught and not (probe.variant.is_ordinary and _is_finite(probe.outcome)):
                screen = wider
            elif not probe.variant.is_assumed and not isinstance(probe.outcome, IndexError):
                self.has_refused = True
                return f"{probe.name}: {problem}"
        self.screens[id(runner)] = screen
        return None

    def _difference(self, probe: Probe, runner: Runner, allowed: float) -> str | None:
        if probe.outcome is None:
            probe.outcome = self._outcome(probe.tensors)
        if isinstance(probe.outcome, Exception):  # Compiled code may answer a bad index by ending the process.
            return f"the original does not return as usual ({type(probe.outcome).__name__})"
        inputs = copies(probe.tensors)
        try:
            outputs = runner(*inputs)
        except Exception:
            return None  # Such a call gets the original's result.
        if not same_values(inputs, probe.tensors):
            return "it changes its inputs"
        allowed = max(probe.outcome.allowed, allowed)
        return dataclasses.replace(probe.outcome, allowed=max(LEAST_ALLOWED, LENIENCY * allowed)).check(outputs)[1]

    def _outcome(self, tensors: Tensors) -> Expectation | Exception:
        try:
            stock = self._original(tensors)
            with self._safely():
                return expectation_for(self.flat, tensors, stock)
        except Exception as error:
            return error.with_traceback(None)

    def _original(self, tensors: Tensors) -> Tensors:
        inputs = copies(tensors)
        stock: list[torch.Tensor] = []
        states = self._states  # They are taken before the first such call.
        try:
            with self._safely():
                form = flatten(self.flat.whole(*inputs), stock)
        finally:
            changed = [state for state in states if not state.is_current()]
            for state in changed:
                state.restore()
        if changed or form != self.flat.outputs or not same_values(inputs, tensors):
            raise RuntimeError("it does more than return its tensors")
        return copies(stock)

    def _safely(self) -> contextlib.AbstractContextManager[object]:
        is_on_cpu = all(tensor.is_cpu for tensor in (*self.samples[0], *self._weights))
        return contextlib.nullcontext() if is_on_cpu else Rehearsal()

    @functools.cached_property
    def _weights(self) -> list[torch.Tensor]:
        return Guard(self.flat.inner).weights

    @functools.cached_property
    def _states(self) -> list[State]:
        return [State(layer) for layer in self.flat.inner.modules()]

    @functools.cached_property
    def _probes(self) -> list[Probe]:
        return [probe for index in range(len(self.samples[0])) for probe in self._probes_of(index)]

    def _probes_of(self, index: int) -> Iterator[Probe]:
        sample = self.samples[0]
        tensor = sample[index]
        if not tensor.numel() or tensor.is_complex():
            return

        def call_with(value: torch.Tensor) -> Tensors:
            return (*sample[:index], value, *sample[index + 1 :])

        def accepts(value: torch.Tensor) -> bool:
            try:
                self._original(call_with(value))
            except Exception:
                return False
            return True

        columns = self.graph.shapes[index][-1] if tensor.dim() > 1 else None
        has_columns = isinstance(columns, int) and 1 < columns <= MOST_COLUMNS
        one = Input(index, [tensors[index] for tensors in self.samples], has_columns)
        name = self.flat.names(sample)[index]
        for variant in variants_of(one, self._ceiling(one), accepts):
            if index < MOST_INPUTS or variant.is_assumed:
                yield Probe(f"{name} with {variant.name}", call_with(variant.value), variant)

    def _ceiling(self, one: Input) -> int:
        """A single number may be a size or a count of steps, and a large one would take for ever."""
        tables = [layer for layer in self.flat.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag)]
        sizes = [table.num_embeddings for table in tables]
        if one.sample.dim():
            sizes += [size for tensor in (*self._weights, *self.samples[0]) for size in tensor.shape]
        return max(3 * int(one.high), *sizes, 0) + 2


def _is_finite(outcome: object) -> bool:
    return isinstance(outcome, Expectation) and all(bool(tensor.isfinite().all()) for tensor in outcome.reference)
