"""ONNX Runtime, with tensors bound in place. `onnxruntime:NAME` chooses the execution provider."""

from typing import Any

import torch
from torch import nn

from hotlap.backends import Runner, require
from hotlap.backends.export import export, quietly
from hotlap.backends.strict_onnx import made_strict
from hotlap.errors import Unsupported
from hotlap.graphs.graph import Graph

MOST_BYTES = 2**31  # of one protobuf message


class OnnxRuntime:
    slow_to_build = True

    def __init__(self, provider: str | None = None) -> None:
        self.name, self.provider = f"onnxruntime:{provider}" if provider else "onnxruntime", provider

    def build(self, module: nn.Module, graph: Graph) -> Runner:
        require("onnxruntime", "onnx", "onnxscript")
        self._provider_for(graph)
        if sum(weight.nbytes for weight in module.parameters()) >= MOST_BYTES:
            raise Unsupported("the weights are over 2 GB, which is the most that one ONNX file holds")
        with quietly("torch.onnx", "onnxscript", "onnx_ir"):
            program = torch.onnx.export(made_strict(export(module, graph)), dynamo=True, verbose=False)
        assert program is not None
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # Stack traces, with the paths of the user's files.
        program.model.graph.metadata_props.clear()
        return self.restore(module, graph, program.model_proto.SerializeToString())

    def restore(self, module: nn.Module, graph: Graph, artefact: bytes) -> Runner:
        require("onnxruntime")
        return _Session(artefact, self._provider_for(graph), graph.examples[0][0].device)

    def _provider_for(self, graph: Graph) -> str:
        import onnxruntime

        devices = {tensor.device for tensor in graph.examples[0]}
        if len(devices) > 1 or (kind := devices.pop().type) not in ("cpu", "cuda"):
            raise Unsupported("it needs every input on the CPU, or on one NVIDIA GPU")
        wanted = (self.provider or kind).lower().removesuffix("executionprovider")
        available: list[str] = onnxruntime.get_available_providers()
        for provider in available:
            if provider.lower().removesuffix("executionprovider") == wanted:
                return provider
        mend = "pip install onnxruntime-gpu" if wanted in ("cuda", "tensorrt") else f"it has {', '.join(available)}"
        raise Unsupported(f"this onnxruntime has no {self.provider or kind} provider: {mend}")


class _Session:
    own_allocator = True

    def __init__(self, model: bytes, provider: str, device: torch.device) -> None:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4
        # Its threads would go on spinning after a call, and slow down the PyTorch code that follows.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        settings: dict[str, Any] = {"device_id": device.index} if device.type == "cuda" else {}
        if provider == "CUDAExecutionProvider":
            settings["use_tf32"] = int(torch.backends.cuda.matmul.fp32_precision == "tf32")
        chosen = provider if provider == "CPUExecutionProvider" else (provider, settings)
        self.session = onnxruntime.InferenceSession(model, options, providers=[chosen], enable_fallback=False)
        if provider not in self.session.get_providers():
            raise Unsupported(f"{provider} did not start: check that its libraries are installed")
        self.model, self.device = model, device
        self.inputs = [each.name for each in self.session.get_inputs()]
        self.outputs = [each.name for each in self.session.get_outputs()]

    def __call__(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        binding, kind, index = self.session.io_binding(), self.device.type, self.device.index or 0
        for name, tensor in zip(self.inputs, tensors, strict=True):
            binding.bind_input(name, kind, index, _ELEMENTS[tensor.dtype], tuple(tensor.shape), tensor.data_ptr())
        for name in self.outputs:
            binding.bind_output(name, kind, index)
        if kind == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        self.session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        return [_as_tensor(output) for output in binding.get_outputs()]

    def artefact(self) -> bytes:
        return self.model


def _as_tensor(value: Any) -> torch.Tensor:
    """A copy that PyTorch's allocator owns, so that it outlives the session and can be resized."""
    tensor = torch.utils.dlpack.from_dlpack(value._ortvalue.to_dlpack())
    return tensor.bool() if value.data_type() == "tensor(bool)" and tensor.dtype != torch.bool else tensor.clone()


# onnx.TensorProto's numbers, so that running needs no onnx package.
_ELEMENTS = {
    torch.float32: 1, torch.uint8: 2, torch.int8: 3, torch.int16: 5, torch.int32: 6, torch.int64: 7, torch.bool: 9,
    torch.float16: 10, torch.float64: 11, torch.bfloat16: 16,
}  # fmt: skip
