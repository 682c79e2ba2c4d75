"""Triton's front end works out types, casts and broadcasts anew for every operation that the interpreter runs.

Being a compiler's, it sees no values. So the calls that it makes to the interpreter's builder are recorded once for
each combination of argument types and constants, and replayed from then on. The arithmetic is still the builder's.
"""

import copy

import triton.language as tl
from triton.runtime import interpreter

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or", "xor", "lshift", "rshift")
_OTHER_OPERATORS = ("lt", "le", "gt", "ge", "eq", "ne", "neg", "invert", "getitem")
# The interpreter computes some others, such as reductions, without its builder.
REPLAYED = {
    *(f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r")), *(f"__{name}__" for name in _OTHER_OPERATORS),
    "abs", "arange", "broadcast_to", "cast", "dot", "exp", "exp2", "fma", "full", "join", "load", "log", "maximum",
    "minimum", "program_id", "reshape", "rsqrt", "to", "trans", "where", "store",
}  # fmt: skip
_READ_THE_GRID = {"create_get_program_id", "create_get_num_programs"}


class Recording:
    """Stands in for the builder. Each value has a slot, and the first slots are for the arguments' handles."""

    def __init__(self, handles):
        self.slots = list(handles)
        self.varying = {id(handle): slot for slot, handle in enumerate(handles)}
        self.steps = []
        self.count = len(handles)

    def __getattr__(self, name):
        member = getattr(interpreter.interpreter_builder, name)
        if not name.startswith("create_"):
            return member

        def record(*args):
            result = member(*args)
            if name in _READ_THE_GRID or any(id(arg) in self.varying for arg in args):
                self.steps.append((member, [self.slot_of(arg) for arg in args], self.slot_of(result)))
                if result is not None:
                    self.varying[id(result)] = self.steps[-1][2]
            return result

        return record

    def slot_of(self, value):
        if id(value) in self.varying:
            return self.varying[id(value)]
        self.slots.append(value)
        return len(self.slots) - 1

    def replayer(self, result):
        last, described, steps = self.slot_of(result.handle), dict(vars(result)), self.steps
        rest = [None if id(value) in self.varying else value for value in self.slots[self.count :]]

        def replay(handles):
            slots = handles + rest
            for create, sources, target in steps:
                slots[target] = create(*[slots[source] for source in sources])
            tensor = object.__new__(tl.tensor)
            tensor.__dict__ = described.copy()
            tensor.handle = slots[last]
            return tensor

        return replay


def replayed(builtin):
    semantic, replayers = interpreter.interpreter_semantic, {}

    def call(*args, _semantic=None, **kwargs):
        if semantic.builder is not interpreter.interpreter_builder:  # Another builtin is being recorded.
            return builtin(*args, **kwargs, _semantic=semantic)
        handles = []
        key = _key((*args, *kwargs.values()), handles), *kwargs
        if replay := replayers.get(key):
            return replay(handles)
        handles.clear()
        args = [_apart(value, handles) for value in args]
        kwargs = {name: _apart(value, handles) for name, value in kwargs.items()}
        semantic.builder = recording = Recording(handles)
        try:
            result = builtin(*args, **kwargs, _semantic=semantic)
        finally:
            semantic.builder = interpreter.interpreter_builder
        replayers[key] = recording.replayer(result)
        return result

    return call


def _key(values, handles):
    """A constant goes by its repr, which tells 1 from 1.0 and True, and 0.0 from -0.0."""
    key = []
    for value in values:
        if type(value) is tl.tensor:
            handles.append(value.handle)
            key.append((value.type.name,))
        else:
            key.append(repr(value))
    return tuple(key)


def _apart(value, handles):
    """In `x * x`, each side needs a slot of its own."""
    if type(value) is not tl.tensor:
        return value
    handles.append(copy.copy(value.handle))
    return tl.tensor(handles[-1], value.type)
