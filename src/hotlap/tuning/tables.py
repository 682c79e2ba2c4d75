"""Draws a report as tables."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Table
from rich.text import Text

WIDE = 240  # A row stays on one line, for grep.
_INDEX = re.compile(r"\[\d+\]")
_QUANTIZATION = (
    "Quantised to {format}: on random prompts the logits change by {logit_change:.2%}, "
    "and the top token stays in {same_top_token:.0%} of the steps"
)
_EXTRAS: list[tuple[str, str, str, Any]] = [  # shown where they were measured
    ("Best Batch", "batch_size", "{}", 1),
    ("Rows/s", "throughput", "{:.1f}", 1),
    ("Memory", "peak_bytes", "{:.1f} MB", 1e-6),
    ("Power", "watts", "{:.0f} W", 1),
    ("Energy", "joules", "{:.1f} mJ", 1000),
]


class _Table(Table):
    """Where its columns would be squeezed, it shows each row as a short paragraph instead."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        columns = [[str(column.header), *map(str, column.cells)] for column in self.columns]
        *widths, last = (max(len(line) for text in column for line in text.split("\n")) for column in columns)
        if sum(widths) + 2 * len(widths) + min(last, 10) + 2 <= options.max_width:
            yield from super().__rich_console__(console, options)
            return
        yield self.title or ""
        headers, *rows = zip(*columns, strict=True)
        for first, *rest in rows:
            lines = [Text(" " + first.replace("\n", " "))]
            for header, text in zip(headers[1:], rest, strict=True):
                if text not in ("", "-"):
                    part = Text.assemble("   ", (f"{header} " if header else "", "dim"), text)
                    if len(lines) == 1 or len(lines[-1]) + len(part) > options.max_width:
                        lines.append(Text())
                    lines[-1].append(part)
            yield from lines
        yield Text()


def table(title: str, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A table whose cells are plain text, never markup, and wrap instead of being cut short."""
    result = _Table(title=Text(title, "bold"), title_justify="left", box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    result.min_width = min(len(title), 80)
    for header in headers:
        result.add_column(header, overflow="fold")
    for row in rows:
        result.add_row(*(Text(str(cell)) for cell in row))
    return result


def cell(value: float | None, pattern: str, scale: float = 1) -> str:
    return "-" if value is None else pattern.format(value * scale)


def as_text(renderable: RenderableType) -> str:
    text = io.StringIO()
    Console(file=text, width=WIDE, force_terminal=False, force_jupyter=False).print(renderable)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def report_tables(report: dict[str, Any]) -> Group:
    title = f"{report['target']}, searched in {report['tuning_seconds']:.1f} s"
    if report["load_seconds"] is not None:
        title += f", loaded in {report['load_seconds']:.1f} s"
    parts: list[RenderableType] = [Text(f"{title}\n", "bold")]
    for graph in report["graphs"]:
        parts += _graph_tables(graph)
    parts += [_candidates(graph) for graph in report["graphs"]]
    lines = [_winner(graph) for graph in report["graphs"]]
    if found := report.get("quantization"):
        lines.append(_QUANTIZATION.format(**found))
    lines += [f"Note: {note}" for note in report["notes"]]
    lines.append("Calls so far: {tuned} through hotlap, {fallback} through the original code".format(**report["calls"]))
    lines += [f"  {count} x {reason}" for reason, count in report["fallback_reasons"].items()]
    for key, title in (("prompt_lookup", "Prompt lookup"), ("assistant_model", "Assistant model")):
        if found := report.get(key):
            lines.append("{}: {accepted} of {drafted} drafts were right, in {steps} steps".format(title, **found))
    return Group(*parts, Text("\n".join(lines)))


def _graph_tables(graph: dict[str, Any]) -> Iterator[Table]:
    paths = ["Access Path", "Semantic Path"]
    for side in ("inputs", "outputs"):
        if tensors := graph[side]["tensors"]:
            headers = [*paths, "Shape", "Min Shape", "Max Shape", "Dtype"]
            yield table(f"{graph['name']} {side}: Tensors", headers, _folded(tensors))
        if others := graph[side]["other"]:
            yield table(f"{graph['name']} {side}: Other", [*paths, "Value"], _folded(others))


def _folded(entries: list[dict[str, Any]]) -> Iterator[list[object]]:
    """The rows, with each long run that differs only in an index cut to its first row and a count."""
    runs: dict[str, list[list[object]]] = {}
    for entry in entries:
        access, semantic, *rest = entry.values()
        runs.setdefault(_INDEX.sub("[]", access) + repr(rest), []).append([access, tuple(semantic), *rest])
    for first, *alike in runs.values():
        yield from [first, *alike] if len(alike) < 3 else [[f"{first[0]}\n(and {len(alike)} alike)", *first[1:]]]


def _candidates(graph: dict[str, Any]) -> Table:
    candidates = graph["candidates"]
    columns = [("Error", "error", "{:.1e}", 1), ("Allowed", "allowed_error", "{:.1e}", 1)]
    columns += [("Time", "seconds", "{:.3f} ms", 1000)]
    columns += [column for column in _EXTRAS if any(candidate[column[1]] for candidate in candidates)]
    rows = [
        (
            candidate["backend"],
            candidate["status"],
            *(cell(candidate[key], pattern, scale) for _, key, pattern, scale in columns),
            cell(candidate["build_seconds"] or None, "{:.1f} s"),
            candidate["reason"] or ("CUDA graph" if candidate["cuda_graph"] else ""),
        )
        for candidate in candidates
    ]
    headers = ["Backend", "Result", *(column[0] for column in columns), "Build", ""]
    return table(f"{graph['name']}: candidates", headers, rows)


def _winner(graph: dict[str, Any]) -> str:
    if graph["winner"] is None:
        return f"{graph['name']}: no candidate passed"
    parts = [f"{graph['name']}: {graph['winner']} wins"]
    if graph["speedup"] and graph["winner"] != "eager":
        parts.append(f"a speed-up of {graph['speedup']:.2f}x over eager")
    if graph["share_of_limit"]:
        parts.append(f"{graph['share_of_limit']:.0%} of the bandwidth limit")
    if graph["batch_size"]:
        parts.append(f"with the most throughput at batch {graph['batch_size']}")
    remarks = [graph["remark"], graph.get("busy") and "the device was busy, so the timings may be off"]
    return ", ".join(parts) + "".join(f" ({remark})" for remark in remarks if remark)
