"""Results as tables, each of which fits in 80 columns."""

from collections.abc import Iterator

from rich.console import Group
from rich.table import Table
from rich.text import Text

from hotlap.bench.results import Results, Row
from hotlap.tuning.tables import cell, table


def summary(results: Results) -> Group:
    parts: list[Table | Text] = []
    for rows in results.groups().values():
        parts += [Text(heading(rows) + "\n", "bold"), *tables(results, rows), *map(Text, remarks(rows))]
    return Group(*parts)


def heading(rows: list[Row]) -> str:
    where = sorted({f", {row.dtype} on {row.device}" for row in rows if row.device})
    size = rows[0].batch_size
    batching = f"continuous batching (vanilla: batch {size})" if rows[0].workload else f"batch {size}"
    return f"{rows[0].model}, {batching}{''.join(where)}"


def tables(results: Results, rows: list[Row]) -> list[Table]:
    continuous = rows[0].group.continuous
    names = ["Scenario", "Workload" if continuous else "In,out"]
    timed = "Seconds for all requests" if continuous else "Seconds per call"
    share = "Of ceiling" if continuous else "Of limit"
    rows = [row for row in rows if not row.error]
    times = [
        (*_names(row), *(cell(time, "{:.3f}") for time in (row.mean_time, row.min_time, row.max_time, row.std_time)))
        for row in rows
    ]
    costs = [
        (
            *_names(row),
            cell(row.time_to_first_token, "{:.1f}", 1000),
            cell(row.peak_memory, "{:.2f}", 1e-9),
            cell(row.tuning_time, "{:.1f}"),
            row.recompiles,
        )
        for row in rows
    ]
    speed = [
        (
            *_names(row),
            row.backend,
            cell(row.tokens_per_second, "{:,.1f}") + "*" * bool(row.shared_gpu),
            cell(results.speedup(row), "{:.2f}x"),
            cell(row.share_of_limit, "{:.0%}"),
        )
        for row in rows
    ]
    found = [
        table(timed, [*names, "Mean", "Min", "Max", "Deviation"], times),
        table("Costs", [*names, "First token ms", "Peak GB", "Tuning s", "Recompiles"], costs),
        table("Speed", [*names, "Backend", "Tokens/s", "Speed-up", share], speed),
    ]
    return found if rows else []


def remarks(rows: list[Row]) -> Iterator[str]:
    changes = {
        row.quantize: f"{row.quantize}: on random prompts, logits change by {row.logit_change:.2%} and "
        f"{row.same_top_token:.0%} of top tokens stay."
        for row in rows
        if row.logit_change is not None and row.same_top_token is not None
    }
    yield from changes.values()
    if any(row.shared_gpu for row in rows):
        yield "* Another process used the GPU during this row."
    yield from (f"{row.name} at {row.load} failed: {row.error}" for row in rows if row.error)


def _names(row: Row) -> tuple[str, str]:
    return row.name, str(row.load)
