"""Finds the code that a module's `forward` can reach, by the names that the code mentions."""

import contextlib
import dis
import functools
import inspect
import operator
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from hotlap.guard.attributes import COLLECTIONS, PLAIN, Config, attributes_of, holds_settings, is_users_object
from hotlap.guard.origin import USERS, is_users, module_of, package_of
from hotlap.guard.slots import ABSENT, Entry, Slot, SlotCheck

ENTRIES = ("forward", "__call__", "__getattr__", "__getitem__", "__iter__", "__len__")
LIBRARIES = {"torch", "transformers", "peft", "kernels", "huggingface_hub", "numpy", "typing_extensions", "hotlap"}
# transformers calls these in place of its own functions wherever they are installed.
_KERNEL_PACKAGES = {"fla", "causal_conv1d"}
# Functions of these modules are watched, but not read: they mention half of their library.
_PLUMBING = {"utils", "modeling_utils", "overrides", "module", "logging"}
_TENSOR_NAMES = dir(torch.Tensor)
_OPERATORS = {name for name in _TENSOR_NAMES if name.startswith("__") and callable(vars(operator).get(name))}
_code_of = operator.attrgetter("__code__")


class Reach:
    def __init__(self, module: nn.Module) -> None:
        self.slots: dict[tuple[int, str], Slot] = {}
        self.names: set[str] = set()  # of the attributes that the code may read
        self.data: dict[str, Any] = {}  # the user's own global and class values that it mentions
        self.foreign: dict[str, Any] = {}  # code that is not the libraries' own, by its place
        self.patches: dict[str, Any] = {}  # that part of it which has taken the place of theirs
        self.functions: list[types.FunctionType] = []
        self._seen: dict[int, Any] = {}
        self._waiting: defaultdict[str, list[Callable[[], None]]] = defaultdict(list)  # for a name to be mentioned
        self._due: list[Callable[[], None]] = []
        self._choices = _named_choices(module)
        self._mention(ENTRIES)
        self._add_layers(module, "")
        self._add_tensor_methods()
        while self._due:
            self._due.pop()()
        self._seen.clear()  # It would keep layers alive that have been replaced.
        self._waiting.clear()
        self._check = SlotCheck(self.slots.values())
        self._codes = list(map(_code_of, self.functions))

    def holds(self) -> bool:
        return self._check.holds() and all(map(operator.is_, map(_code_of, self.functions), self._codes))

    def replaced(self) -> list[str]:
        """The code that has been replaced since."""
        slots = [slot.label for slot in self.slots.values() if slot.is_code and not slot.holds()]
        pairs = zip(self.functions, self._codes, strict=True)
        return slots + [function.__qualname__ for function, code in pairs if function.__code__ is not code]

    def calls(self, function: Callable[..., Any]) -> bool:
        return any(slot.value is function for slot in self.slots.values())

    def _mention(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.names:
                self.names.add(name)
                self._due += self._waiting.pop(name, ())

    def _when_mentioned(self, name: str, action: Callable[..., None], *args: Any) -> None:
        (self._due if name in self.names else self._waiting[name]).append(functools.partial(action, *args))

    def _is_new(self, value: Any) -> bool:
        if id(value) in self._seen:
            return False
        self._seen[id(value)] = value
        return True

    def _add_layers(self, module: nn.Module, prefix: str) -> None:
        for path, layer in module.named_modules(prefix=prefix):
            if self._is_new(layer):
                self._add_class(type(layer))
                for name, value in attributes_of(layer):
                    if not isinstance(value, (*PLAIN, torch.Tensor)):
                        self._when_mentioned(name, self._visit, f"{path}.{name}".lstrip("."), value)

    def _add_tensor_methods(self) -> None:
        for name in _TENSOR_NAMES:
            if name in _OPERATORS:
                self._add_member((torch.Tensor,), name)
            else:
                self._when_mentioned(name, self._add_member, (torch.Tensor,), name)

    def _add_module(self, module: types.ModuleType) -> None:
        """One of the user's, such as a file of settings, that is handed around as a value."""
        if self._is_new(module):
            for name in [name for name in vars(module) if not name.startswith("__")]:
                label = f"{module.__name__}.{name}"
                self._when_mentioned(name, self._add_slot, module, label, name, Entry(vars(module), name))

    def _add_class(self, kind: type) -> None:
        if not self._is_new(kind):
            return
        for index, base in enumerate(kind.__mro__[:-1]):
            for name in vars(base):
                # In `x.to(y)` and its like, x is a tensor.
                if name in ENTRIES or not (_is_plumbing(base.__module__) and hasattr(torch.Tensor, name)):
                    self._when_mentioned(name, self._add_member, kind.__mro__[: index + 1], name)

    def _add_member(self, classes: tuple[type, ...], name: str) -> None:
        """The last of the classes has it, and the others may come to override it."""
        for kind in classes:
            self._add_slot(kind, f"{kind.__name__}.{name}", name, Entry(vars(kind), name))

    def _add_slot(self, holder: Any, label: str, name: str, read: Callable[[], Any], home: str = "") -> None:
        """`home` is the module that `holder` belongs to, where that is not its class's."""
        home = home or module_of(holder)
        value = read()
        is_own = package_of(home) == USERS
        is_code = value is ABSENT or _is_code(value)
        # Libraries keep caches and flags in their global values.
        if (id(holder), name) in self.slots or not (is_code or is_own or isinstance(holder, type)):
            return
        self.slots[id(holder), name] = Slot(label, read, value, is_code or not is_own)
        if is_own and value is not ABSENT and not isinstance(value, type | types.ModuleType | types.FunctionType):
            self.data[label] = value
        if _is_library(home) and is_code and _is_patch(value, home, holder):
            self.patches[label] = self.foreign[label] = value
        elif _is_library(home) and not _is_library(module_of(value)):
            return  # The library answers for what it imports.
        if is_code or is_own:
            self._due.append(functools.partial(self._visit, label, value))

    def _visit(self, label: str, value: Any) -> None:
        if isinstance(value, (*PLAIN, torch.Tensor)) or value is ABSENT:
            return
        if isinstance(value, nn.Module):
            self._add_layers(value, label)
        elif isinstance(value, type):
            if is_users(value):
                self._add_class(value)
        elif isinstance(value, types.ModuleType):
            if is_users(value):
                self._add_module(value)
        elif self._is_new(value):
            if isinstance(value, types.FunctionType):
                self._read(label, value)
            elif is_users_object(value):
                self._add_class(type(value))
            for part in _parts(value):
                self._due.append(functools.partial(self._visit, label, part))

    def _read(self, label: str, function: types.FunctionType) -> None:
        home = module_of(function)
        self.functions.append(function)
        if not _is_library(home) or _is_rewritten(function, home):
            self.foreign.setdefault(label, function)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        cells.pop("__class__", None)
        if _is_plumbing(home):  # It may be a decorator.
            wrapped = [value for value in _contents(cells.values()) if isinstance(value, types.FunctionType)]
            self._due += [functools.partial(self._visit, label, value) for value in wrapped]
            return
        names, chains = _mentions(function.__code__)
        self._mention(names)
        for is_global, first, *rest in chains:
            holder: Any = function.__globals__ if is_global else cells.get(first)
            if is_global and first in holder:
                read: Callable[[], Any] = Entry(holder, first)
            elif not is_global and holder is not None and _contents([holder]):
                read = functools.partial(getattr, holder, "cell_contents")
            else:
                continue
            self._follow(holder, home, f"{home if is_global else function.__qualname__}.{first}", first, read, rest)

    def _follow(self, holder: Any, home: str, label: str, name: str, read: Callable[[], Any], rest: list[str]) -> None:
        """Along a chain such as `nn.functional.gelu` or `args.limit`."""
        value = read()
        if rest and (read_next := _member_reader(value, rest[0])):
            self.slots.setdefault((id(holder), name), Slot(label, read, value, isinstance(value, types.ModuleType)))
            if isinstance(value, types.ModuleType):
                home = label = value.__name__
            elif isinstance(value, type):
                home = value.__module__
            self._follow(value, home, f"{label}.{rest[0]}", rest[0], read_next, rest[1:])
            return
        self._add_slot(holder, label, name, read, home)
        if isinstance(value, Mapping) and package_of(home) != USERS:  # such as that of the attention functions
            for choice in self._choices:
                entry = Entry(value, choice)
                if entry() is not ABSENT and entry() is entry():
                    self._add_slot(value, f"{name}[{choice!r}]", choice, entry, home)


def _named_choices(module: nn.Module) -> set[str]:
    """The keys under which the model may look a function up in a library's registry."""
    layers = list(module.modules())
    configs = {id(config): config for layer in layers if hasattr(config := vars(layer).get("config"), "__dict__")}
    found = [value for one in configs.values() for name, value in vars(one).items() if "_implementation" in name]
    found += [vars(layer).get("rope_type") for layer in layers]
    return {choice for choice in found if isinstance(choice, str)}


def _is_library(module_name: str) -> bool:
    package = package_of(module_name)
    return package in LIBRARIES or package in sys.stdlib_module_names


def _is_rewritten(function: types.FunctionType, home: str) -> bool:
    """Some packages edit a model's source, and run it in the model's own module."""
    is_models = home.startswith("transformers.models.") and not function.__name__.startswith("__")
    return is_models and function.__code__.co_filename != function.__globals__.get("__file__")


def _is_plumbing(module_name: str) -> bool:
    package = package_of(module_name)
    if package == USERS:
        return False
    if package in sys.stdlib_module_names or package in ("hotlap", "numpy"):
        return True
    if package == "torch" and not module_name.startswith("torch.nn."):
        return True
    return any(part in _PLUMBING or part.startswith("_") for part in module_name.split("."))


def _is_code(value: Any) -> bool:
    return callable(value) or isinstance(value, types.ModuleType | classmethod | property)


def _is_patch(value: Any, home: str, holder: Any) -> bool:
    while isinstance(value, types.MethodType | staticmethod | classmethod | property):
        value = value.fget if isinstance(value, property) else value.__func__
    if isinstance(value, functools.partial) or is_users(value):
        return True
    if home == "transformers.integrations.hub_kernels" and package_of(module_of(value)) in _KERNEL_PACKAGES:
        return False
    # transformers' integrations hold the functions of other packages, such as FlashAttention's.
    imports_others = isinstance(holder, dict | types.ModuleType) and not home.startswith(
        ("transformers.models.", "torch")
    )
    return not (imports_others or isinstance(value, types.ModuleType) or _is_library(module_of(value)))


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, COLLECTIONS):
        return value
    if is_users_object(value) or holds_settings("", value):
        return Config(value).settings().values()
    return [vars(value).get("__wrapped__")] if callable(value) and hasattr(value, "__dict__") else ()


def _contents(cells: Iterable[types.CellType]) -> list[Any]:
    found = []
    for cell in cells:
        with contextlib.suppress(ValueError):  # It is not assigned yet.
            found.append(cell.cell_contents)
    return found


def _member_reader(holder: Any, name: str) -> Callable[[], Any] | None:
    """None where reading it would run code, or where all of `holder` has to be watched."""
    if isinstance(holder, types.ModuleType | type):
        return Entry(vars(holder), name) if name in vars(holder) else None
    if is_users_object(holder) or holds_settings("", holder):
        member = inspect.getattr_static(holder, name, ABSENT)
        if member is not ABSENT and not hasattr(member, "__get__"):
            return functools.partial(getattr, holder, name, ABSENT)
    return None


@functools.lru_cache(maxsize=4096)
def _mentions(code: types.CodeType) -> tuple[frozenset[str], list[list[Any]]]:
    """The attributes that it names, and its chains of them, each from a global or else an enclosed variable."""
    names: set[str] = set()
    chains: list[list[Any]] = []
    for each in with_inner(code):
        names.update(constant for constant in each.co_consts if isinstance(constant, str) and constant.isidentifier())
        chain: list[Any] = []
        for step in dis.get_instructions(each):
            if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
                chains.append(chain := [step.opname == "LOAD_GLOBAL", step.argval])
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "STORE_ATTR"):
                names.add(step.argval)
                chain.append(step.argval)
            elif step.opname != "EXTENDED_ARG":
                chain = []
    return frozenset(names), chains


def with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from with_inner(constant)
