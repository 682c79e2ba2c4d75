"""Quantises a copy of the linear layers with torchao, and compiles it. It changes results, so it is never a default."""

import copy

from torch import nn

from hotlap.backends import Runner, require
from hotlap.backends.cuda_graph import replayed_if_possible
from hotlap.backends.dynamo import Compiled
from hotlap.backends.export import quietly
from hotlap.errors import HotlapError, Unsupported
from hotlap.graphs.graph import Graph

SCHEMES = {
    "int8": "Int8WeightOnlyConfig",
    "int8_dynamic": "Int8DynamicActivationInt8WeightConfig",
    "float8": "Float8WeightOnlyConfig",
    "float8_dynamic": "Float8DynamicActivationFloat8WeightConfig",
}


class TorchAo:
    slow_to_build = True
    tolerance = 0.1

    def __init__(self, scheme: str | None = None) -> None:
        if scheme is not None and scheme not in SCHEMES:
            raise HotlapError(f"unknown torchao scheme {scheme!r}: choose from {', '.join(SCHEMES)}")
        self.name, self.scheme = f"torchao:{scheme}" if scheme else "torchao", scheme or "int8"

    def build(self, module: nn.Module, graph: Graph) -> Runner:
        require("torchao")
        with quietly("torchao", "torch.utils._pytree"):
            compiled = Compiled(self._quantised(module), "inductor", graph.shapes)
            compiled(*graph.examples[0])  # The compiler warns about torchao's tensors when it first meets them.
        return _OnCopiedWeights(replayed_if_possible(compiled, module, graph))

    def _quantised(self, module: nn.Module) -> nn.Module:
        from torchao import quantization

        if not any(isinstance(layer, nn.Linear) for layer in module.modules()):
            raise Unsupported("it has no linear layers to quantise")
        # Quantising replaces a layer's weight and never writes to it, so the copy can start from the same tensors.
        twin = copy.deepcopy(module, {id(weight): weight for weight in module.parameters()})
        quantization.quantize_(twin, getattr(quantization, SCHEMES[self.scheme])(set_inductor_config=False))
        return twin


class _OnCopiedWeights:
    """Has no `rebind`, whatever it wraps."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.cuda_graph = runner, getattr(runner, "cuda_graph", False)

    def __call__(self, *tensors: object) -> object:
        return self.runner(*tensors)
