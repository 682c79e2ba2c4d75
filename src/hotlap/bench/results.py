"""Benchmark rows."""

from dataclasses import dataclass, field
from typing import Any

from hotlap.bench.spec import Kind, Lengths, ModelSpec, Scenario


@dataclass(frozen=True)
class Row:
    """Times are in seconds, and memory in bytes. A row with an `error` has no measurements."""

    model: str
    scenario: str
    cache: str
    batch_size: int
    isl: int
    osl: int
    iterations: int
    setup: str  # the other options, so that a resumed sweep can tell whether they are the same
    card: str | None = None
    device: str | None = None
    dtype: str | None = None
    backend: str | None = None
    mean_time: float | None = None
    min_time: float | None = None
    max_time: float | None = None
    std_time: float | None = None
    tokens_per_second: float | None = None
    time_to_first_token: float | None = None
    peak_memory: int | None = None
    tuning_time: float | None = None
    warmup_time: float | None = None
    recompiles: int | None = None
    limit_tokens_per_second: float | None = None
    share_of_limit: float | None = None
    shared_gpu: bool | None = None
    error: str | None = None
    quantize: str | None = None
    logit_change: float | None = None  # relative, from quantisation
    same_top_token: float | None = None  # the share of steps

    @classmethod
    def of(cls, spec: ModelSpec, scenario: Scenario, lengths: Lengths, **found: Any) -> "Row":
        size, setup = (scenario.batch_size, *lengths), scenario.setup(spec)
        found["quantize"] = scenario.quantize
        return cls(spec.model_id, scenario.name, scenario.cache, *size, scenario.iterations, setup, **found)

    @property
    def size(self) -> tuple[str, int, int, int]:
        """Rows of one size are compared with each other."""
        return self.model, self.batch_size, self.isl, self.osl

    @property
    def kind(self) -> Kind:
        return Kind(self.scenario, self.cache, self.quantize)

    @property
    def name(self) -> str:
        return str(self.kind)


@dataclass
class Results:
    environment: dict[str, Any] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    reports: list[dict[str, Any]] = field(default_factory=list)  # model, batch_size, quantize and a tuning report

    def add(self, other: "Results") -> None:
        """Its rows and reports replace those for the same thing, but a failure never replaces a measurement."""
        self.environment = other.environment or self.environment
        rows = {(row.size, row.name): row for row in self.rows}
        for row in other.rows:
            earlier = rows.get((row.size, row.name))
            if earlier is None or earlier.error or not row.error:
                rows[row.size, row.name] = row
        self.rows = list(rows.values())
        reports = {(one["model"], one["batch_size"], one.get("quantize")): one for one in self.reports + other.reports}
        self.reports = list(reports.values())

    def speedup(self, row: Row) -> float | None:
        """Over the fastest vanilla row of the same size from the same card."""
        peers = [one for one in self.rows if (one.size, one.card) == (row.size, row.card) and one.tokens_per_second]
        stock = [one.tokens_per_second or 0 for one in peers if one.scenario == "vanilla"]
        return row.tokens_per_second / max(stock) if row.tokens_per_second and stock and len(peers) > 1 else None

    def groups(self) -> dict[tuple[str, int], list[Row]]:
        """The rows by model and batch size, with those of one size next to each other and hotlap's first."""
        found: dict[tuple[str, int], list[Row]] = {}
        for row in sorted(self.rows, key=lambda row: (row.size, row.scenario, row.quantize is not None)):
            found.setdefault((row.model, row.batch_size), []).append(row)
        return found
