"""Benchmark rows, and the files and tables that hold them."""

import csv
import io
import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from rich.console import Group
from rich.text import Text

from hotlap.errors import HotlapError
from hotlap.files import check_writable, write_atomically
from hotlap.tuning.tables import cell, table

VERSION = 1


@dataclass(frozen=True)
class Row:
    """Times are in seconds, and memory in bytes."""

    model: str
    scenario: str
    cache: str
    batch_size: int
    isl: int
    osl: int
    backend: str
    iterations: int
    mean_time: float
    min_time: float
    max_time: float
    std_time: float
    tokens_per_second: float
    time_to_first_token: float
    peak_memory: int
    tuning_time: float | None
    warmup_time: float
    recompiles: int
    limit_tokens_per_second: float | None
    share_of_limit: float | None
    shared_gpu: bool | None


@dataclass
class Results:
    environment: dict[str, Any]
    rows: list[Row]

    @classmethod
    def read(cls, path: Path) -> "Results":
        data = json.loads(path.read_text(encoding="utf-8"))
        return cls(data["environment"], [Row(*(row[field.name] for field in fields(Row))) for row in data["rows"]])

    def write(self, path: Path) -> None:
        rows = [asdict(row) | {"speedup": self.speedup(row)} for row in self.rows]
        if path.suffix.lower() == ".json":
            text = json.dumps({"version": VERSION, "environment": self.environment, "rows": rows}, indent=2) + "\n"
        else:
            sheet = io.StringIO()
            writer = csv.writer(sheet)
            writer.writerow([*(field.name for field in fields(Row)), "speedup", "version"])
            writer.writerows([*map(_as_text, row.values()), VERSION] for row in rows)
            text = sheet.getvalue()
        write_atomically(path, text.encode(errors="backslashreplace"))

    def speedup(self, row: Row) -> float | None:
        """Over the fastest vanilla row of the same size."""
        size = (row.model, row.batch_size, row.isl, row.osl)
        stock = [o for o in self.rows if o.scenario == "vanilla" and (o.model, o.batch_size, o.isl, o.osl) == size]
        if not stock or len({(other.scenario, other.cache) for other in self.rows}) == 1:
            return None
        return row.tokens_per_second / max(other.tokens_per_second for other in stock)

    def __rich__(self) -> Group:
        """Three tables, so that each fits in 80 columns."""
        rows = sorted(self.rows, key=lambda row: (row.isl, row.osl))
        speed = [
            (
                *_name(row),
                row.backend,
                f"{row.tokens_per_second:,.1f}" + "*" * bool(row.shared_gpu),
                cell(self.speedup(row), "{:.2f}x"),
                cell(row.share_of_limit, "{:.0%}"),
            )
            for row in rows
        ]
        times = [
            (*_name(row), *(f"{t:.3f}" for t in (row.mean_time, row.min_time, row.max_time, row.std_time)))
            for row in rows
        ]
        costs = [
            (
                *_name(row),
                f"{row.time_to_first_token * 1000:.1f}",
                f"{row.peak_memory / 1e9:.2f}",
                cell(row.tuning_time, "{:.1f}"),
                row.recompiles,
            )
            for row in rows
        ]
        names, where = ["Scenario", "In,out"], self.environment
        return Group(
            Text(f"{rows[0].model}, {where['dtype']}, batch {rows[0].batch_size}, on {where['device']}\n", "bold"),
            table("Seconds per call", [*names, "Mean", "Min", "Max", "Deviation"], times),
            table("Costs", [*names, "First token ms", "Peak GB", "Tuning s", "Recompiles"], costs),
            table("Speed", [*names, "Backend", "Tokens/s", "Speed-up", "Of limit"], speed),
            *[Text("* Another process used the GPU during this row.")] * any(row.shared_gpu for row in rows),
        )


def _name(row: Row) -> tuple[str, str]:
    return f"{row.scenario} {row.cache}", f"{row.isl},{row.osl}"


def _as_text(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    risky = isinstance(value, str) and value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if risky else value


def check_output(path: Path) -> None:
    if path.suffix.lower() not in (".csv", ".json"):
        raise HotlapError(f'--output "{path}": the name must end in .csv or .json')
    check_writable(path)
