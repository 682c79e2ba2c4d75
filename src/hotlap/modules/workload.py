"""A target's modules, and the samples that put them to work."""

import contextlib
import itertools
import random
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from hotlap.errors import HotlapError, Unsupported, describe
from hotlap.graphs.calls import flatten, unflatten
from hotlap.modules.state import restoring_state
from hotlap.tuning.reference import evaluating

MOST_SAMPLES = 64
DEEPEST_HOLDER = 3


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass
class Workload:
    name: str
    roots: dict[str, nn.Module]
    function: Callable[..., Any]
    calls: list[Call]
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, target: Any, samples: Any, function: Callable[..., Any] | None) -> "Workload":
        name, roots = type(target).__name__, roots_of(target)
        if samples is None:
            raise HotlapError(f"a {name} is tuned on examples of its calls: pass them, as in tune(model, [inputs])")
        if isinstance(samples, torch.Tensor | Mapping | str) or not isinstance(samples, Iterable | Dataset):
            raise HotlapError(f"samples is a {type(samples).__name__}: give a list of calls, such as [inputs]")
        if not callable(function or target):
            raise HotlapError(f"a {type(function or target).__name__} cannot be called: pass a function as `call`")
        calls = list(itertools.islice(_calls_in(samples), MOST_SAMPLES + 1))
        if not calls:
            raise HotlapError("samples is empty: give at least one call")
        notes = [f"Only the first {MOST_SAMPLES} samples were used."] if len(calls) > MOST_SAMPLES else []
        return cls(name, roots, function or target, calls[:MOST_SAMPLES], notes)

    @contextlib.contextmanager
    def leaving_no_trace(self, notes: list[str]) -> Iterator[None]:
        with inference_on(self.roots, notes), restoring_state(paths_of(self.roots), self._results):
            yield

    def run(self, count: int | None = None, results: list[Any] | None = None) -> None:
        for index, call in enumerate(self.calls[:count]):
            args, kwargs = fresh(call.args), fresh(call.kwargs)
            try:
                result = self.function(*args, **kwargs)
            except Exception as error:
                raise HotlapError(
                    f"the untuned {self.name} fails on sample {index} ({describe(error)}). A tuple is passed as "
                    "positional arguments and a mapping as keywords; to pass a sample otherwise, give `call`"
                ) from error
            if results is not None:
                results.append(result)

    def _results(self) -> list[Any]:
        results: list[Any] = []
        self.run(results=results)
        return results


def roots_of(target: Any) -> dict[str, nn.Module]:
    """The outermost modules that `target` is or holds, by their paths."""
    found: dict[nn.Module, str] = {}
    level: list[tuple[str, Any]] = [("", target)]
    for _ in range(DEEPEST_HOLDER + 1):
        for path, value in level:
            if isinstance(value, nn.Module):
                found.setdefault(value, path)
        level = [(f"{path}.{key}".lstrip("."), item) for path, value in level for key, item in _parts(value)]
    inner = {child for module in found for child in module.modules() if child is not module}
    if not found:
        raise HotlapError(f"a {type(target).__name__} is no PyTorch module and holds none: give the model itself")
    return {path: module for module, path in found.items() if module not in inner}


def paths_of(roots: Mapping[str, nn.Module]) -> dict[nn.Module, str]:
    paths: dict[nn.Module, str] = {}
    for prefix, root in roots.items():
        for path, module in root.named_modules(prefix=prefix):
            paths.setdefault(module, path)
    return paths


def device_of(roots: Iterable[nn.Module]) -> torch.device:
    devices = (weight.device for root in roots for weight in root.parameters())
    return next((device for device in devices if device.type not in ("cpu", "meta")), torch.device("cpu"))


@contextlib.contextmanager
def inference_on(roots: Mapping[str, nn.Module], notes: list[str]) -> Iterator[None]:
    """Run as for inference, and afterwards put back the modes and the random state."""
    gpus = {weight.device.index for root in roots.values() for weight in root.parameters() if weight.is_cuda}
    with contextlib.ExitStack() as stack:
        stack.enter_context(evaluating(roots.values(), notes))
        stack.enter_context(torch.random.fork_rng(gpus, device_type="cuda"))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast(device_of(roots.values()).type, enabled=False))
        yield


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return itertools.islice(value.items(), 100)
    if isinstance(value, list | tuple):
        return enumerate(value[:100])
    opaque = isinstance(value, type | types.ModuleType | torch.Tensor | nn.Module)
    return () if opaque else getattr(value, "__dict__", {}).items()


def _calls_in(samples: Any) -> Iterator[Call]:
    items = samples
    if isinstance(samples, Dataset):
        if not isinstance(samples, IterableDataset) and hasattr(samples, "__len__"):
            items = map(samples.__getitem__, range(len(samples)))
        items = map(_as_batch_of_one, items)
    for item in items:
        if isinstance(item, Call):
            yield item
        elif type(item) is tuple or (isinstance(item, list) and isinstance(samples, DataLoader)):
            yield Call(tuple(item), {})  # A DataLoader turns tuples into lists.
        else:
            yield Call((), dict(item)) if isinstance(item, Mapping) else Call((item,), {})


def _as_batch_of_one(item: Any) -> Any:
    tensors: list[torch.Tensor] = []
    try:
        form = flatten(item, tensors)
    except Unsupported:
        return item
    return unflatten(form, (tensor[None] for tensor in tensors))


def fresh(value: Any) -> Any:
    """A copy as deep as can safely be made, because samples are run several times and a call may change them."""
    tensors: list[torch.Tensor] = []
    try:
        return unflatten(flatten(value, tensors), iter([tensor.detach().clone() for tensor in tensors]))
    except (Unsupported, TypeError):
        if type(value) is dict:
            return {key: fresh(item) for key, item in value.items()}
        return type(value)(map(fresh, value)) if type(value) in (tuple, list) else value
