"""Takes a model in as it is now, and tells later whether and where it has changed."""

import functools
import operator
from collections.abc import Callable, Container, Iterable, Iterator
from itertools import chain
from types import BuiltinMethodType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from hotlap.guard.attributes import (
    COLLECTIONS,
    PLAIN,
    Config,
    attributes_of,
    holds_settings,
    is_users_object,
    layer_classes,
)
from hotlap.guard.origin import is_users
from hotlap.guard.reach import Reach
from hotlap.torch_compat import GLOBAL_HOOKS, convolution_precision, dict_version, hooks_of, matmul_precision

# transformers' Qwen models with images set this attribute in every call.
REWRITTEN = "rope_deltas"
LARGEST_ARRAY = 2**16  # bytes of a NumPy array whose values are watched


class Layer(NamedTuple):
    kind: type
    children: tuple[str, ...]


class Weight(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    shape: torch.Size
    stride: tuple[int, ...]


class Guard:
    def __init__(self, module: nn.Module, ignores: Callable[[nn.Module, str], bool] = lambda *_: False) -> None:
        """`ignores` is asked about each attribute of each layer."""
        self.code = Reach(module)
        self.settings: dict[str, Any] = {}  # by their paths
        self.weights: list[torch.Tensor] = []
        self.layers: dict[str, nn.Module] = {}  # by their paths, with those in containers and objects
        self.has_odd_weights = False  # sparse, offloaded or of a subclass
        self.has_loose_weights = False  # inside a container or an object, or global
        self._ignores = ignores
        self._dicts: list[dict[Any, Any]] = list(GLOBAL_HOOKS)
        self._collections: list[Iterable[Any]] = [vars(k).values() for k in layer_classes(module) if is_users(k)]
        self._readers: list[Callable[[], object]] = [torch.get_default_dtype]
        self._overriding: set[str] = set()  # private attributes that hide their class's
        self._paths: dict[int, str] = {}  # at which each layer was first met
        self._opened: dict[int, Any] = {id(layer): layer for layer in module.modules()}

        self._add_layers(module, "")
        for label, value in self.code.data.items():
            self.settings[label] = self._note(label, value, is_read=True)
        self.settings["the default dtype"] = torch.get_default_dtype()
        if any(weight.is_cuda for weight in self.weights):
            self._readers += [matmul_precision, convolution_precision]
            self.settings["the TF32 setting"] = matmul_precision() == "tf32", convolution_precision() == "tf32"
        self.addresses = list(map(torch.Tensor.data_ptr, self.weights))
        self._empty = [each for each in self._dicts if not each]
        self._filled = [each for each in self._dicts if each]
        self._items = list(chain.from_iterable(self._collections))  # Held, so that no other object gets their ids.
        self._seen = self._look()

    def holds(self) -> bool:
        """It runs in every call, so its loops are in C. If it says no, a new guard tells whether that matters."""
        return not any(self._empty) and self._look() == self._seen and self.code.holds()

    def let_go(self) -> None:
        """Keep only what `changes_since` needs, so that weights which were replaced can be freed."""
        self.weights = []
        self._dicts = self._filled = self._empty = []
        self._collections = []
        self._items = []
        self.layers = {}
        self._opened = {}
        self._seen = None

    def changes_since(self, earlier: "Guard", verified: Container[str]) -> list[str]:
        """Weights that have only moved are no change. Nor is a new private attribute that no code mentions."""
        changed = []
        for path in earlier.settings | self.settings:
            name = path.rpartition(".")[2]
            is_new_and_private = path not in verified and name.startswith("_")
            if is_new_and_private and name not in self.code.names and path not in self._overriding:
                continue
            if self.settings.get(path, ...) != earlier.settings.get(path, ...):
                changed.append(path)
        return earlier.code.replaced() + changed

    def _look(self) -> object:
        return (
            list(map(dict_version, self._filled)),
            list(map(type, self.layers.values())),
            list(map(torch.Tensor.data_ptr, self.weights)),
            list(map(torch.Tensor.numel, self.weights)),
            list(map(torch.Tensor.is_contiguous, self.weights)),
            list(map(id, chain.from_iterable(self._collections))),
            list(map(operator.call, self._readers)),
        )

    def _add_layers(self, module: nn.Module, prefix: str) -> None:
        for path, layer in module.named_modules(prefix=prefix):
            self.layers[path] = layer
            self._dicts += (layer._parameters, layer._buffers, layer._modules, *hooks_of(layer))
            if REWRITTEN in vars(layer) and self._ignores(layer, REWRITTEN):
                self._collections.append(_AllBut(vars(layer), REWRITTEN))
            else:
                self._dicts.append(vars(layer))
            self.settings[path or "the module"] = Layer(type(layer), tuple(layer._modules))
            if prefix:
                self.settings[f"{path}.training"] = layer.training
            for name, value in attributes_of(layer):
                if self._ignores(layer, name):
                    continue
                label = f"{path}.{name}".lstrip(".")
                if name.startswith("_") and hasattr(type(layer), name):
                    self._overriding.add(label)
                if isinstance(value, torch.Tensor):
                    self.has_loose_weights |= bool(prefix)
                    self.settings[label] = self._note_weight(value)
                else:
                    self.settings[label] = self._note(label, value, name in self.code.names)
            for name, child in layer._modules.items():
                label = f"{path}.{name}".lstrip(".")
                if (first := self._paths.setdefault(id(child), label)) != label:
                    self.settings[f"the layer at {label}"] = first

    def _note(self, label: str, value: Any, is_read: bool) -> Any:
        """Something that is equal as long as `value` means the same. `is_read` if the model's code mentions it."""
        if isinstance(value, PLAIN):
            return repr(value)
        if isinstance(value, torch.Tensor):
            self.has_loose_weights = True
            return self._note_weight(value)
        if isinstance(value, np.ndarray) and value.nbytes <= LARGEST_ARRAY:
            self._readers.append(value.tobytes)
            return value.dtype, value.shape, value.tobytes()
        if isinstance(value, (dict, *COLLECTIONS)):
            return self._note_collection(label, value, is_read)
        if is_read and isinstance(value, functools.partial):
            return self._note(label, (value.func, value.args, value.keywords), is_read)
        if is_read and isinstance(value, MethodType | BuiltinMethodType):
            return _Same(getattr(value, "__func__", value)), self._note(label, value.__self__, is_read)
        if holds_settings(label.rpartition(".")[2], value) or (is_read and is_users_object(value)):
            self._open(label, value, is_read)
        elif is_read and isinstance(value, nn.Module) and id(value) not in self._opened:
            self._opened |= {id(layer): layer for layer in value.modules()}
            self._add_layers(value, f"{label}[{len(self.layers)}]")
        return _Same(getattr(value, "__func__", value) if callable(value) else value)

    def _note_weight(self, tensor: torch.Tensor) -> Any:
        if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_meta:
            self.has_odd_weights = True
            if type(tensor).__name__ == "Params4bit":  # bitsandbytes quantises a weight anew by replacing its data.
                self.weights.append(tensor)
                if (state := vars(tensor).get("quant_state")) is not None:
                    self._dicts += (vars(tensor), vars(state))
                    self.weights.append(state.absmax)
            return _Same(tensor)
        self.weights.append(tensor)
        return Weight(tensor.dtype, tensor.device, tensor.shape, tensor.stride())

    def _note_collection(self, label: str, value: Any, is_read: bool) -> Any:
        if id(value) in self._opened:  # It holds itself.
            return ...
        self._opened[id(value)] = value
        if isinstance(value, dict):
            self._dicts.append(value)
            noted: Any = [(key, self._note(f"{label}[{key!r}]", item, is_read)) for key, item in value.items()]
        else:
            if not isinstance(value, tuple | frozenset):
                self._collections.append(value)
            if isinstance(value, set | frozenset):
                noted = frozenset(value)
            else:
                noted = [self._note(f"{label}[{index}]", item, is_read) for index, item in enumerate(value)]
        del self._opened[id(value)]
        return noted

    def _open(self, label: str, holder: Any, is_read: bool) -> None:
        if id(holder) in self._opened:
            return
        self._opened[id(holder)] = holder
        config = Config(holder)
        self._dicts.append(config.own)
        if config.other_names:
            self._collections.append(config)
        for name, value in config.settings().items():
            self.settings[f"{label}.{name}"] = self._note(f"{label}.{name}", value, is_read and name in self.code.names)


class _AllBut:
    """The keys and values of a dict whose version says nothing, because one of its entries keeps changing."""

    def __init__(self, entries: dict[str, Any], left_out: str) -> None:
        self.entries = entries
        self.left_out = left_out

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(entry for entry in self.entries.items() if entry[0] != self.left_out)


class _Same:
    """Equal only for the very same object, whose own `==` may mean anything."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value
