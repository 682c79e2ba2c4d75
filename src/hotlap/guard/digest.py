"""A digest of what an artefact has compiled in: a module's code and settings. It is the same in every process.

Verifying an artefact on the saved calls is not enough, because a setting such as a limit may matter only for others.
"""

import contextlib
import dis
import functools
import hashlib
import inspect
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from hotlap.guard.attributes import PLAIN, Config, attributes_of, holds_settings, is_users_object, layer_classes
from hotlap.guard.origin import USERS, is_users, package_of
from hotlap.guard.reach import Reach, with_inner

# What transformers and diffusers note about how a model was loaded.
NO_EFFECT = frozenset(
    {
        "name_or_path",
        "_name_or_path",
        "_commit_hash",
        "transformers_version",
        "_is_hf_initialized",
        "_use_default_values",
    }
)


def settings_digest(module: nn.Module) -> str:
    reach = Reach(module)
    describer = _Describer(set(module.modules()), reach.names)
    parts = []
    for path, layer in module.named_modules():
        settings = {name: value for name, value in attributes_of(layer) if not _is_weight(layer, name, value)}
        parts.append(f"{path} {type(layer).__name__} {describer.fields(settings)}")
    # Only members that a call may reach: others, such as a method that uploads the model, read what varies by process.
    left = [member for kind in layer_classes(module) for member in vars(kind).items() if _may_matter(*member)]
    while reached := [member for member in left if member[0] in describer.names]:
        left = [member for member in left if member[0] not in describer.names]
        parts.append(describer.text(tuple(reached)))
    for label, patch in sorted(reach.patches.items()):
        parts.append(f"{label} {describer.text(getattr(patch, '__code__', None))} {describer.text(patch)}")
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _is_weight(layer: nn.Module, name: str, value: Any) -> bool:
    """Its values are either read at each call, or part of the weights' digest."""
    return isinstance(value, torch.Tensor) and not (name.startswith("_") and name in vars(layer))


def _may_matter(name: str, value: Any) -> bool:
    """Of a class's members. The plain ones are among the layer's attributes."""
    is_code = isinstance(value, types.FunctionType | staticmethod | classmethod | property)
    return is_code or not (name.startswith("__") or isinstance(value, PLAIN))


def _is_written_at_home(wrapper: Any) -> bool:
    """A decorator from the same package as the function that it wraps is a part of that code."""
    written_in = getattr(wrapper, "__globals__", {}).get("__name__", "")
    return bool(written_in) and package_of(written_in) == package_of(wrapper.__module__)


def _with_members(scope: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """Adds such values as `helpers.Settings.limit`, from the user's own modules, classes and objects."""
    found, opened = list(scope.items()), set()
    for path, holder in found:
        kind = holder if isinstance(holder, type) else type(holder)
        made_in = holder.__name__ if isinstance(holder, types.ModuleType) else kind.__module__
        if id(holder) not in opened and package_of(made_in) == USERS:
            opened.add(id(holder))
            members = {f"{path}.{name}": inspect.getattr_static(holder, name, None) for name in names}
            found += [member for member in members.items() if member[1] is not None]
    return dict(found)


class _Describer:
    def __init__(self, layers: set[nn.Module], read: set[str]) -> None:
        """`layers` are described by the caller. `read` has the attributes that the model's code may read."""
        self.layers = layers
        self.read = read
        self.seen: dict[int, tuple[Any, int]] = {}  # Each value is held, so that no other object can get its id.
        self.names = {"forward", "__call__", "__getattr__", "__getitem__"}  # and all that the code so far mentions

    def fields(self, values: dict[str, Any], package: str | None = None) -> str:
        names = sorted(values.keys() - NO_EFFECT)
        return str([f"{name}={self.text(values[name], name, package)}" for name in names])

    def text(self, value: Any, name: str = "", package: str | None = None) -> str:
        """`package` is that of the function which refers to `value`. Functions of other packages are only named."""
        if isinstance(value, (*PLAIN, bytes, complex, range, slice, torch.device)):
            return repr(value)
        if isinstance(value, set | frozenset):
            return str(sorted(self.text(item) for item in value))
        if isinstance(value, tuple):
            return f"({', '.join(self.text(item, package=package) for item in value)})"
        if id(value) in self.seen:
            return f"#{self.seen[id(value)][1]}"
        self.seen[id(value)] = (value, len(self.seen))
        if isinstance(value, list):
            return self.text(tuple(value), package=package)
        if isinstance(value, dict):
            return self.text(tuple(item for item in value.items() if item[0] not in NO_EFFECT), package=package)
        if isinstance(value, torch.Tensor | np.ndarray | np.generic):
            return _contents(value)
        if isinstance(value, functools.partial):
            return self.text((value.func, value.args, value.keywords), package=package)
        if isinstance(value, types.MethodType) and is_users_object(value.__self__):
            return self.text((value.__func__, value.__self__), package=package)
        if isinstance(value, types.ModuleType) and package is None and is_users(value):
            read = {name: item for name, item in vars(value).items() if name in self.read and name[:2] != "__"}
            return _name_of(value) + self.fields(read, USERS)
        if isinstance(value, types.MethodType | staticmethod | classmethod | property):
            return self.text(value.fget if isinstance(value, property) else value.__func__, package=package)
        if isinstance(value, types.FunctionType):
            return self._function(inspect.unwrap(value, stop=_is_written_at_home), package)
        if isinstance(value, types.CodeType):
            self.names.update(value.co_names)
            return self.text((value.co_code, value.co_names, value.co_consts))
        if holds_settings(name, value):
            return self.fields(Config(value).settings(), package)
        if isinstance(value, nn.Module) and value not in self.layers:  # It is held in a container, or is global.
            return _name_of(value) + self.fields(dict(attributes_of(value)) | value._modules, package)
        if is_users_object(value):
            read = {name: item for name, item in Config(value).settings().items() if name in self.read}
            return _name_of(value) + self.fields(read, package)
        return _name_of(value)

    def _function(self, function: Any, package: str | None) -> str:
        home = package_of(getattr(function, "__module__", ""))
        if not inspect.isfunction(function) or home in ("torch", "transformers") or package not in (None, home):
            return _name_of(function)
        scope = {name: function.__globals__.get(name) for name in _names_read(function.__code__, "LOAD_GLOBAL")}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It is not assigned yet.
                scope[name] = cell.cell_contents
        scope = _with_members(scope, sorted(set(_names_read(function.__code__, "LOAD_ATTR", "LOAD_METHOD"))))
        code = (function.__code__, function.__defaults__, function.__kwdefaults__)
        return self.text(code, package=home) + self.fields(scope, home)


def _names_read(code: types.CodeType, *operations: str) -> Iterator[str]:
    for each in with_inner(code):
        yield from (step.argval for step in dis.get_instructions(each) if step.opname in operations)


def _contents(array: Any) -> str:
    try:
        flat = torch.as_tensor(array).detach().cpu().contiguous().view(-1)
        return f"{array.shape} {hashlib.sha256(flat.view(torch.uint8).numpy().data).hexdigest()}"
    except (TypeError, ValueError, RuntimeError):  # It holds objects, or is sparse or offloaded.
        return _name_of(array)


def _name_of(value: Any) -> str:
    named = isinstance(value, type | types.ModuleType) or inspect.isroutine(value)
    return str(getattr(value, "__name__", "")) if named else type(value).__name__
