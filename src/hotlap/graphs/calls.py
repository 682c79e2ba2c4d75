"""Takes a call or a result apart into its tensors and a hashable form, and puts it together again."""

import dataclasses
import enum
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from hotlap.errors import Unsupported

# A form is None for a tensor, (type, value) for a plain value, and (type, keys, forms) for a container.
Form = tuple[Any, ...] | None
Tensors = tuple[torch.Tensor, ...]

_PLAIN = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device})


def flatten(value: Any, tensors: list[torch.Tensor]) -> Form:
    """Append the tensors in `value` to `tensors`. This runs in every tuned call."""
    kind = type(value)
    if kind is torch.Tensor or kind is nn.Parameter:
        tensors.append(value)
        return None
    if kind in _PLAIN:
        return kind, value
    if kind is dict or isinstance(value, Mapping):
        return kind, tuple(value), tuple([flatten(item, tensors) for item in value.values()])
    if isinstance(value, tuple | list):
        return kind, None, tuple([flatten(item, tensors) for item in value])
    if dataclasses.is_dataclass(kind):
        names = tuple(field.name for field in dataclasses.fields(kind))
        if not getattr(value, "__dict__", {}).keys() <= set(names):
            raise Unsupported(f"its calls hold a {kind.__name__} with attributes that are not its fields")
        return kind, names, tuple([flatten(getattr(value, name), tensors) for name in names])
    if isinstance(value, enum.Enum):
        return kind, value
    raise Unsupported(f"its calls hold an object ({kind.__name__}) that is no tensor, container or plain value")


def unflatten(form: Form, tensors: Iterator[torch.Tensor]) -> Any:
    if form is None:
        return next(tensors)
    if len(form) == 2:
        return form[1]
    kind, keys, forms = form
    items = [unflatten(inner, tensors) for inner in forms]
    if keys is None:
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    fields = {key: items[index] for index, key in enumerate(keys)}
    if kind is dict:
        return fields
    if issubclass(kind, Mapping):
        return kind(**fields) if hasattr(kind, "__dataclass_fields__") else kind(fields)
    value = object.__new__(kind)  # Its fields have been through __post_init__ once already.
    for name, item in fields.items():
        object.__setattr__(value, name, item)
    return value


def pick_tensors(form: Form, value: Any) -> list[torch.Tensor]:
    """The tensors of a value whose form is known, in code that is simple enough for any tracer."""
    if form is None:
        return [value]
    found = []
    if len(form) == 3:
        kind, keys, forms = form
        for index, inner in enumerate(forms):
            key: Any = index if keys is None else keys[index]
            found += pick_tensors(
                inner, value[key] if keys is None or issubclass(kind, Mapping) else getattr(value, key)
            )
    return found


def copies(tensors: Iterable[torch.Tensor]) -> Tensors:
    """Ordinary contiguous tensors, whatever mode the caller is in."""
    with torch.inference_mode(False):
        return tuple(tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in tensors)


def same_values(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> bool:
    """Exactly, and with NaN equal to NaN."""
    return [a.shape for a in first] == [b.shape for b in second] and all(
        bool(((a == b) | ((a != a) & (b != b))).all()) for a, b in zip(first, second, strict=True)
    )


class Binder:
    """Writes a call in one way, whichever of its arguments came by position."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.signature = inspect.signature(function)
        parameters = self.signature.parameters.values()
        by_position = any(each.kind in (each.POSITIONAL_ONLY, each.VAR_POSITIONAL) for each in parameters)
        self.positional = [] if by_position else [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        self.named = [each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        if args and len(args) <= len(self.positional):
            args, kwargs = (), dict(**dict(zip(self.positional, args, strict=False)), **kwargs)
        if len(kwargs) > 1:  # The order of what **kwargs receives can matter, so that part keeps it.
            kwargs = {name: kwargs[name] for name in self.named if name in kwargs} | kwargs
        return args, kwargs


def form_to_json(form: Form) -> Any:
    if form is None:
        return None
    kind = form[0]
    if len(form) == 3:
        keys = None if form[1] is None else [form_to_json(flatten(key, [])) for key in form[1]]
        return {"type": _name_of(kind), "keys": keys, "items": [form_to_json(inner) for inner in form[2]]}
    if issubclass(kind, enum.Enum):
        return {"type": _name_of(kind), "member": form[1].name}
    return {kind.__name__: str(form[1])} if kind in (torch.dtype, torch.device) else {"value": form[1]}


def form_from_json(data: Any) -> Form:
    if data is None:
        return None
    if "items" in data:
        keys = data["keys"] and [unflatten(form_from_json(key), iter(())) for key in data["keys"]]
        items = tuple(form_from_json(item) for item in data["items"])
        return _class_named(data["type"]), None if keys is None else tuple(keys), items
    if "member" in data:
        value = _class_named(data["type"])[data["member"]]
    elif "dtype" in data:
        value = getattr(torch, data["dtype"].removeprefix("torch."))
    else:
        value = torch.device(data["device"]) if "device" in data else data["value"]
    return type(value), value


def _name_of(kind: type) -> str:
    name = f"{kind.__module__}:{kind.__qualname__}"
    if "<locals>" in name:
        raise Unsupported(f"{kind.__name__} is defined inside a function: move it to the top level of its module")
    return name


def _class_named(name: str) -> Any:
    """It imports nothing, so that a file cannot choose what is imported."""
    module, _, qualified = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        found = getattr(found, part, None)
    if isinstance(found, type) and (
        issubclass(found, Mapping | tuple | list | enum.Enum) or dataclasses.is_dataclass(found)
    ):
        return found
    raise Unsupported(f"the saved calls hold a {qualified}: import it from {module} first")
