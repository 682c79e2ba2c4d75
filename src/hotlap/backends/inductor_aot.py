"""AOTInductor: a shared library that needs no compiler to load, and that reads the module's own weights."""

import io
import tempfile
import threading
from pathlib import Path

import torch
from torch import nn

from hotlap.backends import Runner
from hotlap.backends.cuda_graph import replayed_if_possible
from hotlap.backends.export import export, quietly
from hotlap.errors import Unsupported
from hotlap.graphs.graph import Graph

WITHOUT_WEIGHTS = {
    "aot_inductor.package_constants_in_so": False,
    "always_keep_tensor_constants": True,  # Otherwise small weights become literals in the code.
    "joint_graph_constant_folding": False,  # It would fold a weight whose values are all alike.
    "freezing": False,
}


class InductorAot:
    name = "inductor_aot"
    slow_to_build = True

    def build(self, module: nn.Module, graph: Graph) -> Runner:
        with quietly():
            program = export(module, graph)
            # Constants that are not the module's, such as torch.tensor([...]) in a forward, have to be packaged.
            own = set(_weights_of(module))
            whole = any(name not in own for name in program.constants)
            package = io.BytesIO()
            options = WITHOUT_WEIGHTS | {"aot_inductor.package_constants_in_so": whole}
            torch._inductor.aoti_compile_and_package(program, package_path=package, inductor_configs=options)
        return self.restore(module, graph, bytes([whole]) + package.getvalue())

    def restore(self, module: nn.Module, graph: Graph, artefact: bytes) -> Runner:
        return replayed_if_possible(_Library(module, graph.examples[0][0].device, artefact), module, graph)


class _Library:
    """`package` is one byte that says whether the library has constants of its own, and then a .pt2 archive."""

    def __init__(self, module: nn.Module, device: torch.device, package: bytes) -> None:
        self.module, self.package, self.lock = module, package, threading.Lock()
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.pt2")
            path.write_bytes(package[1:])
            # The public loader imports the whole compiler, which takes seconds. Only a single-threaded library can
            # be captured in a CUDA graph.
            index = -1 if device.index is None else device.index
            self.loader = torch._C._aoti.AOTIModelPackageLoader(str(path), "model", True, 1, index)  # type: ignore[attr-defined]
        self.rebind()

    def __call__(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        # The code assumes that its inputs are aligned, which a slice of a batch may not be.
        aligned = [tensor.clone() if tensor.data_ptr() % 16 else tensor for tensor in tensors]
        with self.lock:
            return self.loader.run(aligned)  # type: ignore[no-any-return]

    def artefact(self) -> bytes:
        return self.package

    def rebind(self) -> None:
        weights, wanted = _weights_of(self.module), self.loader.get_constant_fqns()
        with self.lock:
            self.weights = {name: weights[name].detach() for name in wanted if name in weights}
            if not self.package[0] and any(name not in weights for name in wanted):
                raise Unsupported("the compiler made constants of its own, which the library does not hold")
            if self.weights:
                self.loader.load_constants(self.weights, False, False, True)  # user-managed: not copied


def _weights_of(module: nn.Module) -> dict[str, torch.Tensor]:
    return {
        f"{path}.{name}".lstrip("."): value
        for path, layer in module.named_modules(remove_duplicate=False)
        for name, value in (vars(layer) | layer._parameters | layer._buffers).items()
        if isinstance(value, torch.Tensor)
    }
