"""The file that keeps a tuning result: a magic line, a version, a SHA-256, and then a safetensors archive."""

import hashlib
import json
import platform
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from hotlap.errors import HotlapError
from hotlap.files import SAVED_START, write_atomically
from hotlap.tuning.meters import package_version, processor_facts

VERSION = 2  # the newest. A file has the oldest whose readers understand it.
_HEAD = len(SAVED_START) + 2
_BODY = _HEAD + hashlib.sha256().digest_size


@dataclass
class Archive:
    """JSON data, which refers to tensors and bytes by the keys that `keep` gives."""

    data: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    version: int = 1

    def keep(self, value: torch.Tensor | bytes) -> str:
        key = str(len(self.tensors))
        own = _as_tensor(value) if isinstance(value, bytes) else value.detach().to("cpu", copy=True).contiguous()
        self.tensors[key] = own
        return key

    def bytes_at(self, key: str) -> bytes:
        return self.tensors[key].numpy().tobytes()

    def to_bytes(self) -> bytes:
        body = safetensors.torch.save(self.tensors | {"data": _as_tensor(json.dumps(self.data).encode())})
        return SAVED_START + self.version.to_bytes(2, "little") + hashlib.sha256(body).digest() + body

    @classmethod
    def from_bytes(cls, content: bytes, name: object) -> "Archive":
        if not content.startswith(SAVED_START):
            raise HotlapError(f"{name} is not a hotlap file: give one that hotlap.save or --save wrote")
        body, version = content[_BODY:], int.from_bytes(content[len(SAVED_START) : _HEAD], "little")
        damaged = HotlapError(f"{name} is damaged or cut short: copy it again, or tune and save again")
        if len(content) >= _BODY and version > VERSION:
            raise HotlapError(f"{name} has format version {version}, and this hotlap reads {VERSION}: upgrade hotlap")
        if not 1 <= version <= VERSION or hashlib.sha256(body).digest() != content[_HEAD:_BODY]:
            raise damaged
        try:
            tensors = safetensors.torch.load(body)
            return cls(json.loads(tensors.pop("data").numpy().tobytes()), tensors, version)
        except (safetensors.SafetensorError, KeyError, ValueError):
            raise damaged from None

    def write(self, path: Path) -> None:
        write_atomically(path, self.to_bytes())

    @classmethod
    def read(cls, path: Path) -> "Archive":
        try:
            with path.open("rb") as file:  # Someone's weights, given by mistake, are not read to the end.
                start = file.read(len(SAVED_START))
                return cls.from_bytes(start + file.read() if start == SAVED_START else start, path)
        except OSError as error:
            raise HotlapError(f"cannot read {path}: {error.strerror}") from None


def _as_tensor(content: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8) if content else torch.empty(0, dtype=torch.uint8)


def architecture_digest(roots: Mapping[str, nn.Module]) -> str:
    """Of the weights' names, shapes and dtypes, and of the classes at the top."""
    parts = [
        (path, type(root).__name__, [(name, list(w.shape), str(w.dtype)) for name, w in root.named_parameters()])
        for path, root in sorted(roots.items())
    ]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def weights_digest(module: nn.Module) -> str:
    digest = hashlib.sha256()
    plain = [v for layer in module.modules() for k, v in vars(layer).items() if torch.is_tensor(v) and k[:1] != "_"]
    for weight in (*module.parameters(), *module.buffers(), *plain):
        digest.update(weight.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def environment(roots: Collection[nn.Module]) -> dict[str, str]:
    """What native code and timings depend on."""
    gpus = {weight.device for root in roots for weight in root.parameters() if weight.is_cuda}
    return {
        "system": f"{sys.platform} {platform.machine()} {' '.join(platform.libc_ver())}".strip(),
        "processor": _processor(),
        "threads": str(torch.get_num_threads()),
        "GPU": ", ".join(sorted(torch.cuda.get_device_name(gpu) for gpu in gpus)) or "none",
        "torch": str(torch.__version__),
        **{name: package_version(name) or "none" for name in ("hotlap", "transformers", "triton", "onnxruntime")},
    }


def differences(saved: Mapping[str, str], now: Mapping[str, str]) -> str:
    return "; ".join(f"{key} was {saved.get(key)}, and is {now[key]}" for key in now if saved.get(key) != now[key])


def _processor() -> str:
    """Its name and instruction sets: a virtual machine may give one name to different chips."""
    if (facts := processor_facts()) is None:
        return f"{platform.processor()} {torch.backends.cpu.get_cpu_capability()}"
    flags = hashlib.sha256(facts.get("flags", facts.get("Features", "")).encode()).hexdigest()[:6]
    return f"{facts.get('model name', platform.machine())} ({flags})"
