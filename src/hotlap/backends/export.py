"""Traces a module into a program that holds for every shape of a graph."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator

import torch
from torch import nn

from hotlap.graphs.calls import copies
from hotlap.graphs.graph import Graph
from hotlap.graphs.shapes import Axis, axes_of


def export(module: nn.Module, graph: Graph) -> torch.export.ExportedProgram:
    """With named ranges, tracing fails if the code would take another branch anywhere inside them."""
    dims = {axis: torch.export.Dim(axis.name, min=axis.low, max=axis.high) for axis in axes_of(graph.shapes)}
    shapes = tuple({i: dims[axis] for i, axis in enumerate(shape) if isinstance(axis, Axis)} for shape in graph.shapes)
    with contextlib.redirect_stderr(io.StringIO()):  # On failure it prints the whole graph so far.
        return torch.export.export(
            module, copies(graph.examples[0]), dynamic_shapes=(shapes,) if dims else None, strict=False
        )


@contextlib.contextmanager
def quietly(*loggers: str) -> Iterator[None]:
    """Exporters warn about their own internals. What went wrong for the user goes into the report."""
    with contextlib.ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        for logger in map(logging.getLogger, loggers):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield
