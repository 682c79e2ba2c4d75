"""Benchmark rows."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hotlap.bench.spec import Kind, Lengths, Load, ModelSpec, Scenario, Workload


class Group(NamedTuple):
    """What the rows of one job, and its tuning reports, have in common."""

    model: str
    batch_size: int
    continuous: bool

    @classmethod
    def of_report(cls, entry: dict[str, Any]) -> "Group":
        return cls(entry["model"], entry["batch_size"], entry.get("continuous", False))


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
    workload: str | None = None  # With one, the lengths are means, and the batch size is that of the vanilla rows.
    requests: int | None = None

    @classmethod
    def of(cls, spec: ModelSpec, scenario: Scenario, load: Load, **found: Any) -> "Row":
        if isinstance(load, Workload):
            found |= {"workload": load.name, "requests": load.requests}
        return cls(
            model=spec.model_id,
            scenario=scenario.name,
            cache=scenario.cache,
            batch_size=scenario.batch_size,
            isl=load.isl,
            osl=load.osl,
            iterations=scenario.iterations,
            setup=scenario.setup(spec),
            quantize=scenario.quantize,
            **found,
        )

    @property
    def load(self) -> Load:
        if self.workload:
            return Workload(self.workload, self.requests or 0, self.isl, self.osl)
        return Lengths(self.isl, self.osl)

    @property
    def group(self) -> Group:
        return Group(self.model, self.batch_size, bool(self.workload))

    @property
    def size(self) -> tuple[Group, Load]:
        """Rows of one size are compared with each other."""
        return self.group, self.load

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
    reports: list[dict[str, Any]] = field(default_factory=list)  # a group's fields, quantize and a tuning report

    def add(self, other: "Results") -> None:
        """Its rows and reports replace those for the same thing, but a failure never replaces a measurement."""
        self.environment = other.environment or self.environment
        rows = {(row.size, row.name): row for row in self.rows}
        for row in other.rows:
            earlier = rows.get((row.size, row.name))
            if earlier is None or earlier.error or not row.error:
                rows[row.size, row.name] = row
        self.rows = list(rows.values())
        reports = {(Group.of_report(one), one.get("quantize")): one for one in self.reports + other.reports}
        self.reports = list(reports.values())

    def speedup(self, row: Row) -> float | None:
        """Over the fastest vanilla row of the same size from the same card."""
        peers = [one for one in self.rows if (one.size, one.card) == (row.size, row.card) and one.tokens_per_second]
        stock = [one.tokens_per_second or 0 for one in peers if one.scenario == "vanilla"]
        return row.tokens_per_second / max(stock) if row.tokens_per_second and stock and len(peers) > 1 else None

    def groups(self) -> dict[Group, list[Row]]:
        """In each, the rows of one size are next to each other, with hotlap's first."""
        found: dict[Group, list[Row]] = {}
        for row in sorted(self.rows, key=lambda row: (row.size, row.scenario, row.quantize is not None)):
            found.setdefault(row.group, []).append(row)
        return found
