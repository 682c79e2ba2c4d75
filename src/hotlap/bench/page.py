"""Results as one page that needs no script and no other file."""

from collections.abc import Iterable, Iterator
from html import escape
from importlib import resources
from typing import Any

from rich.table import Table

from hotlap.bench import summary
from hotlap.bench.results import Group, Results, Row
from hotlap.tuning.tables import cell, report_tables, table


def page(results: Results, data: str) -> str:
    """`data` is JSON without a "<" in it."""
    style = resources.files(__package__).joinpath("page.css").read_text("utf-8")
    sections = ["".join(_section(results, rows)) for rows in results.groups().values()]
    facts = [(name.replace("_", " "), _fact(name, value)) for name, value in results.environment.items() if value]
    environment = f"<section><h2>Environment</h2>{_table(table('', ['', ''], facts))}</section>" if facts else ""
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,">
<title>hotlap benchmark</title>
<style>{style}</style>
<main>
<h1>hotlap benchmark</h1>
<p class="lead">Tokens per second of a whole <code>generate()</code> call. <b>aot</b> is hotlap, and <b>vanilla</b> is
stock transformers. The limit is what the device's measured memory bandwidth allows. For a workload of many
requests, the ceiling also counts its measured rate of matrix arithmetic.</p>
{"".join(sections)}{environment}
</main>
<script type="application/json" id="results">{data}</script>
</html>
"""


def _section(results: Results, rows: list[Row]) -> Iterator[str]:
    yield f"<section><h2>{escape(summary.heading(rows))}</h2>"
    for size in dict.fromkeys(row.size for row in rows if not row.error):
        yield from _chart(results, [row for row in rows if row.size == size and not row.error])
    yield from (f'<p class="remark">{escape(line)}</p>' for line in summary.remarks(rows))
    yield from map(_table, reversed(summary.tables(results, rows)))
    for one in sorted(results.reports, key=lambda one: bool(one.get("quantize"))):
        if Group.of_report(one) == rows[0].group:
            yield from _tuning(one["report"], one.get("quantize"))
    yield f'<p class="lead">{escape(rows[0].setup)}</p></section>'


def _chart(results: Results, rows: list[Row]) -> Iterator[str]:
    bound = "ceiling" if rows[0].workload else "limit"
    limits: dict[str, float] = {}  # Quantised weights are fewer bytes, so they have a limit of their own.
    for row in sorted(rows, key=lambda row: bool(row.quantize)):
        name = bound if row.logit_change is None else f"{bound} {row.quantize}"
        if row.limit_tokens_per_second:
            limits[name] = max(limits.get(name, 0), row.limit_tokens_per_second)
    top = max([*limits.values(), *(row.tokens_per_second or 0 for row in rows)]) or 1
    yield f"<figure><figcaption>{escape(_caption(rows[0]))}</figcaption>"
    for row in rows:
        speedup = results.speedup(row) if row.scenario == "aot" else None
        value = cell(row.tokens_per_second, "{:,.1f}") + (f" ({speedup:.2f}x)" if speedup else "")
        kind = "aot quantised" if row.quantize else "aot" if row.scenario == "aot" else "vanilla"
        yield _bar(row.name, kind, (row.tokens_per_second or 0) / top, value)
    yield from (_bar(name, "limit", limit / top, f"{limit:,.1f}") for name, limit in limits.items())
    yield "</figure>"


def _caption(row: Row) -> str:
    lengths = f"{row.isl:,} tokens in, {row.osl:,} out"
    return f"{row.workload}: {row.requests:,} requests, on average {lengths}" if row.workload else lengths


def _bar(name: str, kind: str, share: float, value: str) -> str:
    return (
        f'<div class="bar {kind}"><span>{escape(name)}</span><span><i style="width:{share:.1%}"></i></span>'
        f"<span>{value}</span></div>"
    )


def _tuning(report: dict[str, Any], quantize: str | None) -> Iterator[str]:
    yield f"<h3>Tuning with {escape(quantize)} weights</h3>" if quantize else "<h3>Tuning</h3>"
    _, *parts = report_tables(report).renderables
    tables = [part for part in parts if isinstance(part, Table)]
    yield from (_table(one) for one in tables if str(one.title).endswith("candidates"))
    yield from (f'<p class="verdict">{escape(str(part))}</p>' for part in parts if not isinstance(part, Table))
    yield '<details class="graphs"><summary>Graph tables</summary>'
    yield from (_table(one) for one in tables if not str(one.title).endswith("candidates"))
    yield "</details>"


def _table(source: Table) -> str:
    def line(tag: str, cells: Iterable[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(one))}</{tag}>" for one in cells) + "</tr>"

    headers = [column.header for column in source.columns]
    rows = zip(*(column.cells for column in source.columns), strict=True)
    body = (line("th", headers) if any(headers) else "") + "".join(line("td", row) for row in rows)
    return f'<div class="table"><table><caption>{escape(str(source.title))}</caption>{body}</table></div>'


def _fact(name: str, value: Any) -> str:
    if name == "matrix_rate":
        return f"{value / 1e12:,.2f} TFLOP/s"
    return f"{value / 1e9:,.0f} GB/s" if name == "read_bandwidth" else "yes" if value is True else str(value)
