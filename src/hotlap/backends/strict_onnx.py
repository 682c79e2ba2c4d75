"""Makes an exported program fail where ONNX Runtime would quietly differ from PyTorch. The original then runs."""

from typing import Any

import torch
from torch import fx

aten = torch.ops.aten

OUT_OF_RANGE = 2**31 - 1
# The operations that take no negative index, and the place of their indices among their arguments.
_INDICES_AT = {aten.embedding.default: 1, aten.gather.default: 2, aten.index_select.default: 2}
_MAKE_NAN = {"log", "log2", "log10", "log1p", "sqrt", "rsqrt", "div", "pow", "acos", "asin", "acosh", "atanh", "logit"}
_LOSE_NAN = {
    "max", "min", "amax", "amin", "aminmax", "argmax", "argmin", "linalg_vector_norm", "sign", "max_pool1d",
    "max_pool2d", "max_pool3d", "scaled_dot_product_attention",
}  # fmt: skip


def made_strict(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    may_be_nan: set[fx.Node] = set()  # though the inputs, which a screen checks, hold none
    for node in list(program.graph.nodes):
        name = getattr(node.target, "__name__", "").partition(".")[0].rstrip("_")
        suspects = [one for one in node.all_input_nodes if one in may_be_nan]
        if suspects or (name in _MAKE_NAN and not isinstance(node.args[-1], int)):
            may_be_nan.add(node)
        with program.graph.inserting_before(node):
            if (place := _INDICES_AT.get(node.target)) is not None:
                node.update_arg(place, _failing_if_negative(node.args[place]))
            for suspect in suspects if name in _LOSE_NAN else ():
                if isinstance(suspect.meta["val"], torch.Tensor):  # It may be a size.
                    node.replace_input_with(suspect, _failing_if_nan(suspect))
    program.graph_module.recompile()
    return program


def _failing_if_negative(indices: fx.Node) -> fx.Node:
    """ONNX counts a negative index from the end."""
    return _call(aten.masked_fill.Scalar, indices, _call(aten.lt.Scalar, indices, 0), OUT_OF_RANGE)


def _failing_if_nan(values: fx.Node) -> fx.Node:
    """They are taken from a stack of one, at an index that counts their NaNs."""
    count = _call(aten.sum.default, _call(aten.ne.Tensor, values, values))
    stack = _call(aten.index_select.default, _call(aten.unsqueeze.default, values, 0), 0, count)
    return _call(aten.squeeze.dim, stack, 0)


def _call(operation: Any, tensor: fx.Node, *arguments: Any) -> fx.Node:
    node = tensor.graph.call_function(operation, (tensor, *arguments))
    node.meta["val"] = operation(*fx.node.map_arg(node.args, lambda one: one.meta["val"]))
    return node
