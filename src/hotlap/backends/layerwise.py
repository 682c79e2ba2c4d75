"""Inductor for a stack of repeated layers: one layer of each kind is compiled, and its code runs all of them.

Dynamo traces and guards the whole forward, so the model is neither changed nor assumed to be regular. Its graph is cut
where the layers meet. Two pieces share code only if they have the same operations, constants and input layouts.

Tracing takes as long as compiling the pieces, so one trace serves a dynamic size whether it is 1 or more. The pieces
are compiled for each case when it first comes up.
"""

import itertools
import logging
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.source import LocalSource
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.fx.experimental import _config as shapes_config
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv, free_symbols
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from hotlap.backends import Runner
from hotlap.backends.dynamo import compile_forward
from hotlap.backends.inductor import with_inductor

log = logging.getLogger("hotlap")

LIST_MEMBER = re.compile(r"(.*)\W\d+\W*")  # model.layers.3, model.layers[3] or getattr(model.layers, '3')

# Whether a marked size can stay a symbol when it is 1. In PyTorch 2.11 attention makes it a constant anyway, and a
# slice with a dynamic end then fails to trace.
ONE_CAN_BE_DYNAMIC = torch.__version__ >= "2.14"

Size = int | torch.SymInt


def compile_by_layer(module: nn.Module) -> Runner:
    """Only sizes that are marked are dynamic. Mark a batch of 1 too, with `maybe_mark_dynamic`, to save a trace."""
    one_is_dynamic = ONE_CAN_BE_DYNAMIC

    def compiler(traced: fx.GraphModule, inputs: list[Any]) -> Any:
        nonlocal one_is_dynamic
        if one_is_dynamic and any(node.meta.get("unbacked_bindings") for node in traced.graph.nodes):
            one_is_dynamic = False
            raise _TraceAgain
        return _by_layer(traced, inputs)

    compiled = compile_forward(module, compiler, dynamic=False)

    def run(*args: object, **kwargs: object) -> Any:
        try:
            with _one_is_dynamic(one_is_dynamic):
                return compiled(*args, **kwargs)
        except BackendCompilerFailed as failure:
            if not isinstance(failure.inner_exception, _TraceAgain):
                raise
        return run(*args, **kwargs)

    return run


class _TraceAgain(Exception):
    """While a size may be 1, a slice that ends at it gets a size that is unknown, which Inductor may not compile."""


def _one_is_dynamic(enabled: bool) -> Any:
    return shapes_config.patch(backed_size_oblivious=enabled)  # type: ignore[attr-defined]


def _by_layer(traced: fx.GraphModule, inputs: list[Any]) -> Any:
    for node in traced.graph.nodes:
        if node.meta.get("unbacked_bindings") or isinstance(_example(node), torch.SymFloat):
            _warn_of_one_graph(f"{node.name} is a size or a number that depends on a tensor's values")
            return with_inductor(traced, inputs)

    pieces = _join_unrepeated([_Piece(nodes) for nodes in _runs_by_layer(traced.graph)])
    if len(pieces) > 1 and (obstacle := _obstacle(pieces)):
        _warn_of_one_graph(obstacle)
        pieces = [_joined(pieces)]
    return _Stack(traced, pieces)


def _warn_of_one_graph(reason: str) -> None:
    log.warning("hotlap compiles all layers as one graph, which takes longer, because %s", reason)


class _Piece:
    """Consecutive operations of the traced graph.

    Arithmetic on sizes is no part of any piece: Dynamo shares it between layers and spells it differently in each.
    A piece works out the sizes that it uses from their symbols.
    """

    def __init__(self, nodes: list[fx.Node]) -> None:
        inside = set(nodes)
        read = dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in inside)
        self.nodes = nodes
        self.attributes = [node for node in read if node.op == "get_attr"]
        self.size_nodes = [node for node in read if _is_size(node)]
        self.inputs = [node for node in read if node.op != "get_attr" and not _is_size(node)]
        self.outputs = [node for node in nodes if any(not (user in inside or _is_size(user)) for user in node.users)]
        self.kind = self._kind()

    def _kind(self) -> Hashable:
        """All that the compiled code depends on, given that `guard_sizes_equal` holds."""
        everything = [*self.inputs, *self.size_nodes, *self.attributes, *self.nodes]
        numbers = {node: _Number(number) for number, node in enumerate(everything)}
        # Unlike ==, repr tells 1 from 1.0 and 0.0 from -0.0.
        operations = tuple(
            (node.op, node.target, repr(fx.map_arg((node.args, node.kwargs), numbers.__getitem__)))
            for node in [*self.attributes, *self.nodes]
        )
        storages: dict[StorageWeakRef, int] = {}
        layouts = tuple(_layout(_example(node), storages) for node in [*self.inputs, *self.size_nodes])
        return operations, layouts, tuple(numbers[node] for node in self.outputs)

    def sizes(self) -> Iterator[Size]:
        for node in [*self.inputs, *self.size_nodes]:
            yield from _sizes(_example(node))

    def guard_sizes_equal(self, other: "_Piece") -> None:
        """Each layer's cache has size symbols of its own. Dynamo traces again if those of one kind come to differ."""
        for size, others in zip(self.sizes(), other.sizes(), strict=True):
            torch._check(size == others)

    def symbols(self) -> list[Any]:
        """The compiled code takes their values after `inputs`."""
        return list(dict.fromkeys(symbol for size in self.sizes() for symbol in sorted(free_symbols(size), key=str)))

    def compile(self, root: fx.GraphModule, case: "_Case") -> Runner:
        graph = fx.Graph()
        examples = case.examples([_example(node) for node in self.inputs])
        examples += [case.sizes[symbol] for symbol in self.symbols()]
        placeholders = [graph.placeholder(f"input_{number}") for number in range(len(examples))]
        for placeholder, example in zip(placeholders, examples, strict=True):
            placeholder.meta["example_value"] = example
        symbols = dict(zip(self.symbols(), placeholders[len(self.inputs) :], strict=True))
        copies = dict(zip(self.inputs, placeholders, strict=False))
        copies |= {node: _compute_size(graph, node, symbols) for node in self.size_nodes}
        for node in [*self.attributes, *self.nodes]:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta["example_value"] = fx.node.map_aggregate(_example(node), case.example)
        graph.output(tuple(copies[node] for node in self.outputs))
        with tracing(TracingContext(case.fake_mode)):
            compiled = with_inductor(fx.GraphModule(root, graph), examples, size_asserts=False)

        def run_piece(*inputs: object) -> Any:  # FX needs a function with a name.
            return compiled(*inputs)

        return run_piece


class _Number(int):
    """Stands for a node among constants."""

    def __repr__(self) -> str:
        return f"%{int(self)}"


class _Stack:
    """Runs the traced graph piece by piece."""

    def __init__(self, traced: fx.GraphModule, pieces: list[_Piece]) -> None:
        self.traced = traced
        self.pieces = pieces
        self.kinds: dict[Hashable, _Piece] = {}
        for piece in pieces:
            piece.guard_sizes_equal(self.kinds.setdefault(piece.kind, piece))
        # Dynamo passes each size symbol to its graph as an argument.
        self.arguments = traced.graph.find_nodes(op="placeholder")
        self.positions = {
            _example(node).node.expr: position for position, node in enumerate(self.arguments) if _is_size(node)
        }
        self.compiled: list[tuple[_Case, Runner]] = []

    def __call__(self, *inputs: Any) -> Any:
        sizes = {symbol: inputs[position] for symbol, position in self.positions.items()}
        for case, run in self.compiled:
            if case.covers(sizes):
                return run(*inputs)
        with compile_lock, _one_is_dynamic(False):
            case = _Case(sizes)
            run = self._stitch({kind: piece.compile(self.traced, case) for kind, piece in self.kinds.items()})
            case.collect_guards()
        self.compiled.append((case, run))
        return run(*inputs)

    def _stitch(self, compiled: dict[Hashable, Runner]) -> Runner:
        graph = fx.Graph()
        values = {node: graph.placeholder(node.name) for node in self.arguments}
        values |= {node: graph.get_attr(node.target) for node in self.traced.graph.nodes if node.op == "get_attr"}
        symbols = {symbol: values[self.arguments[position]] for symbol, position in self.positions.items()}
        for piece in self.pieces:
            tensors = [values[node] for node in piece.inputs]
            sizes = [symbols[symbol] for symbol in self.kinds[piece.kind].symbols()]
            results = graph.call_function(compiled[piece.kind], (*tensors, *sizes))
            for index, node in enumerate(piece.outputs):
                values[node] = graph.call_function(operator.getitem, (results, index))
        output = self.traced.graph.output_node()
        values |= {node: _compute_size(graph, node, symbols) for node in output.all_input_nodes if _is_size(node)}
        graph.node_copy(output, values.__getitem__)
        return fx.GraphModule(self.traced, graph).forward


class _Case:
    """The trace's sizes as Inductor gets them for one call: 0 and 1 are constants, and the others are new symbols."""

    def __init__(self, sizes: dict[Any, int]) -> None:
        self.shape_env = ShapeEnv()
        self.fake_mode = FakeTensorMode(shape_env=self.shape_env)
        self.sizes = {symbol: self._new_size(symbol.name, value) for symbol, value in sizes.items()}

    def _new_size(self, name: str, value: int) -> Size:
        if value in (0, 1):
            return value
        source = LocalSource(name)
        symbol = self.shape_env.create_symbol(value, source, DimDynamic.DYNAMIC, positive=value > 0 or None)
        return self.shape_env.create_symintnode(symbol, hint=value, source=source)

    def collect_guards(self) -> None:
        """What Inductor has assumed about the sizes, such as that an index fits in 32 bits."""
        sizes: list[Any] = list(self.sizes.values())
        sources = [LocalSource(symbol.name) for symbol in self.sizes]
        guards = self.shape_env.produce_guards(sizes, sources, ignore_static=False)
        # PyTorch's produce_guards_expression leaves out the parentheses, so one guard with an `or` voids the others.
        self.guards = compile(" and ".join(f"({guard})" for guard in guards) or "True", "<size guards>", "eval")

    def covers(self, sizes: dict[Any, int]) -> bool:
        return bool(eval(self.guards, SYMPY_INTERP, {"L": {symbol.name: size for symbol, size in sizes.items()}}))

    def example(self, traced: Any) -> Any:
        if isinstance(traced, torch.SymInt | torch.SymBool):
            return sympy_interp(PythonReferenceAnalysis, self.sizes, traced.node.expr)
        if not isinstance(traced, torch.Tensor):
            return traced
        shape, strides = self.examples(traced.shape), self.examples(traced.stride())
        with self.fake_mode, torch.inference_mode(False):
            tensor = torch.empty_strided(shape, strides, dtype=traced.dtype, device=traced.device)
        return tensor.requires_grad_(traced.requires_grad)

    def examples(self, traced: Sequence[Any]) -> list[Any]:
        """Tensors that share memory in the trace share it here, so that a write to one is seen to reach the other."""
        examples = [self.example(one) for one in traced]
        sharing = defaultdict(list)
        for index, one in enumerate(traced):
            if isinstance(one, torch.Tensor):
                sharing[StorageWeakRef(one.untyped_storage())].append(index)
        for indices in sharing.values():
            first = traced[indices[0]]
            if len(indices) == 1 and self.example(first.storage_offset()) == 0:
                continue
            with self.fake_mode, torch.inference_mode(False):  # In inference mode, a view does not know its base.
                size = self.example(first.untyped_storage().nbytes()) // first.element_size()
                memory = examples[indices[0]].new_empty(size, requires_grad=first.requires_grad)
                for index in indices:
                    like, offset = examples[index], self.example(traced[index].storage_offset())
                    typed = memory if like.dtype == memory.dtype else memory.view(like.dtype)
                    examples[index] = typed.as_strided(like.shape, like.stride(), offset)
        return examples


def _runs_by_layer(graph: fx.Graph) -> list[list[fx.Node]]:
    """The operations in order, cut wherever the outermost member of a list of like modules changes."""
    nodes = [node for node in graph.nodes if node.op.startswith("call_") and not _is_size(node)]
    calls: dict[Hashable, set[str]] = defaultdict(set)
    for node in nodes:
        for stack, call in _list_members(node):
            calls[stack].add(call)

    def layer_of(node: fx.Node) -> str | None:
        return next((call for stack, call in _list_members(node) if len(calls[stack]) > 1), None)

    return [list(run) for _, run in itertools.groupby(nodes, layer_of)]


def _list_members(node: fx.Node) -> Iterator[tuple[Hashable, str]]:
    """The calls of a list's members that `node` is within, outermost first, each after its list and class."""
    for call, (path, module_class) in node.meta.get("nn_module_stack", {}).items():
        if member := LIST_MEMBER.fullmatch(path):
            yield (member[1], module_class), call


def _join_unrepeated(pieces: list[_Piece]) -> list[_Piece]:
    """A cut between two pieces that share code with no other saves nothing, and prevents fusion."""
    counts = Counter(piece.kind for piece in pieces)
    joined: list[_Piece] = []
    for repeated, group in itertools.groupby(pieces, lambda piece: counts[piece.kind] > 1):
        run = list(group)
        joined += run if repeated else [_joined(run)]
    return joined


def _joined(pieces: list[_Piece]) -> _Piece:
    return _Piece([node for piece in pieces for node in piece.nodes])


def _obstacle(pieces: list[_Piece]) -> str | None:
    """What a piece that is compiled on its own would not know about."""
    for piece in pieces:
        for node in piece.inputs:
            if not isinstance(_example(node), torch.Tensor):
                return f"the layers share {node.name}, which is neither a tensor nor a size"
        for node in piece.nodes:
            if node.target is torch._C._set_grad_enabled:
                return "the forward switches gradients on or off"
            if _changes_layout_in_place(node):
                return f"{node.name} changes a tensor's shape in place"
    return None


def _changes_layout_in_place(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", str(node.target))
    packet = getattr(torch.ops.aten, name, None) if name.endswith("_") and not name.startswith("_") else None
    return packet is not None and any(torch.Tag.inplace_view in getattr(packet, one).tags for one in packet.overloads())


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _is_size(node: fx.Node) -> bool:
    return isinstance(_example(node), torch.SymInt)


def _compute_size(graph: fx.Graph, size: fx.Node, symbols: dict[Any, fx.Node]) -> Any:
    """Append to `graph` what computes the traced `size` from `symbols`. The result is a node or a constant."""
    tracer = fx.proxy.GraphAppendingTracer(graph)
    proxies = {symbol: fx.Proxy(node, tracer) for symbol, node in symbols.items()}
    result = sympy_interp(PythonReferenceAnalysis, proxies, _example(size).node.expr)
    return result.node if isinstance(result, fx.Proxy) else result


def _sizes(example: object) -> tuple[Size, ...]:
    if isinstance(example, torch.Tensor):
        return (*example.shape, *example.stride(), example.storage_offset())
    return (example,) if isinstance(example, torch.SymInt) else ()


def _layout(example: object, storages: dict[StorageWeakRef, int]) -> Hashable:
    """A dynamic size counts by its present value. `storages` numbers the memory, which shows the inputs that alias."""
    sizes = tuple(size if isinstance(size, int) else ("dynamic", size.node.hint) for size in _sizes(example))
    if not isinstance(example, torch.Tensor):
        return sizes
    storage = storages.setdefault(StorageWeakRef(example.untyped_storage()), len(storages))
    return type(example), example.dtype, example.device, example.requires_grad, sizes, storage
