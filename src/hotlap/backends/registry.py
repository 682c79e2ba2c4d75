"""Finds backends by name."""

from collections.abc import Callable, Sequence

import torch

from hotlap.backends import Backend
from hotlap.backends.cuda_graph import CudaGraph
from hotlap.backends.dynamo import Dynamo
from hotlap.backends.eager import Eager
from hotlap.backends.inductor import Inductor
from hotlap.backends.inductor_aot import InductorAot
from hotlap.backends.onnxruntime import OnnxRuntime
from hotlap.backends.torchao import TorchAo
from hotlap.errors import HotlapError

PLAIN: dict[str, Callable[[], Backend]] = {
    "eager": Eager,
    "cuda_graph": CudaGraph,
    "inductor": Inductor,
    "inductor_aot": InductorAot,
}
WITH_OPTION: dict[str, Callable[[str | None], Backend]] = {"onnxruntime": OnnxRuntime, "torchao": TorchAo}
DEFAULTS = ("cuda_graph", "onnxruntime", "inductor", "inductor_aot")


def find_backend(wanted: str | Backend, own: Sequence[str | Backend] = ()) -> Backend:
    """A name is looked up among the user's `own` objects, then hotlap's backends, then torch.compile's."""
    if not isinstance(wanted, str):
        if not isinstance(getattr(wanted, "name", None), str) or not callable(getattr(wanted, "build", None)):
            raise HotlapError(f"{wanted!r} is no backend: give a name, or an object with `name` and `build`")
        return wanted
    for backend in own:
        if not isinstance(backend, str) and find_backend(backend).name == wanted:
            return backend
    family, _, option = wanted.partition(":")
    if wanted in PLAIN:
        return PLAIN[wanted]()
    if family in WITH_OPTION:
        return WITH_OPTION[family](option or None)
    if wanted in torch.compiler.list_backends(exclude_tags=()):
        return Dynamo(wanted)
    raise HotlapError(
        f"unknown backend {wanted!r}: choose from {', '.join([*PLAIN, *WITH_OPTION])}, "
        "or import the package that registers it with torch.compile"
    )


def find_backends(wanted: Sequence[str | Backend] | None, own: Sequence[str | Backend] = ()) -> list[Backend]:
    """Eager, which is always there to compare with, and then the wanted ones or the defaults."""
    found = [find_backend(each, own) for each in (DEFAULTS if wanted is None else wanted)]
    return [Eager(), *{backend.name: backend for backend in found if backend.name != "eager"}.values()]
