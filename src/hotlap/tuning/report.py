"""What tuning found, and which path the calls since then have taken."""

import json
import logging
import math
import threading
from collections import Counter
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

from hotlap.errors import Unsupported, describe
from hotlap.graphs.graph import Graph
from hotlap.tuning.tables import as_text, report_tables
from hotlap.tuning.verdict import verdict

log = logging.getLogger("hotlap")

MOST_REASONS = 100


@dataclass
class Candidate:
    backend: str
    status: Literal["won", "passed", "wrong", "failed", "unsupported", "skipped"] = "failed"
    reason: str | None = None
    error: float | None = None  # in the case that came closest to its allowance
    allowed_error: float | None = None
    seconds: float | None = None  # per call
    build_seconds: float = 0.0  # verification included
    cuda_graph: bool = False
    peak_bytes: int | None = None  # beyond the weights
    watts: float | None = None
    batch_size: int | None = None  # of its highest throughput, if that was searched for
    batch_seconds: float | None = None  # per call of that size

    @property
    def throughput(self) -> float | None:
        return self.batch_size / self.batch_seconds if self.batch_size and self.batch_seconds else None

    def note_error(self, error: float, allowed: float) -> None:
        if self.error is None or self.allowed_error is None or error / allowed > self.error / self.allowed_error:
            self.error, self.allowed_error = error, allowed

    def note_failure(self, error: BaseException) -> None:
        log.debug("%s failed", self.backend, exc_info=error)
        self.status = "unsupported" if isinstance(error, Unsupported) else "failed"
        self.reason = describe(error)
        self.seconds = None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {
            "error": None if self.error == math.inf else self.error,  # JSON has no infinity
            "joules": self.watts * self.seconds if self.watts and self.seconds else None,
            "throughput": self.throughput,
        }

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Candidate":
        return cls(**{each.name: data[each.name] for each in fields(cls) if each.name in data})


@dataclass
class Choice:
    graph: Graph
    candidates: dict[str, Candidate] = field(default_factory=dict)
    winner: str | None = None
    fastest_possible: float | None = None
    strategy: str | None = None
    remark: str | None = None
    busy: bool = False  # whether others were using the device while it was timed

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Choice":
        graph = Graph(data["name"], saved={key: data[key] for key in ("name", "recorded_calls", "inputs", "outputs")})
        candidates = {each["backend"]: Candidate.from_dict(each) for each in data["candidates"]}
        share = data["share_of_limit"]
        fastest = share and share * (candidates[data["winner"]].seconds or 0)
        return cls(
            graph, candidates, data["winner"], fastest, data["strategy"], data["remark"], data.get("busy", False)
        )

    def to_dict(self) -> dict[str, Any]:
        seconds = {name: candidate.seconds for name, candidate in self.candidates.items()}
        best, eager = seconds.get(self.winner or ""), seconds.get("eager")
        return self.graph.to_dict() | {
            "candidates": [candidate.to_dict() for candidate in self.candidates.values()],
            "winner": self.winner,
            "strategy": self.strategy,
            "remark": self.remark,
            "busy": self.busy,
            "batch_size": self.candidates[self.winner].batch_size if self.winner else None,
            "speedup": eager / best if eager and best else None,
            "share_of_limit": self.fastest_possible / best
            if self.fastest_possible and best and not self.busy
            else None,
        }


@dataclass
class Findings:
    """What a tuned target writes down. Users read it through a `Report`."""

    target: str
    choices: list[Choice] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0
    tuned_calls: int = 0
    fallbacks: Counter[str] = field(default_factory=Counter)
    lock: threading.Lock = field(default_factory=threading.Lock)
    load_seconds: float | None = None
    quantization: dict[str, Any] | None = None
    drafts: dict[str, Counter[str]] = field(default_factory=dict)  # by their source

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Findings":
        choices = [Choice.from_dict(graph) for graph in data["graphs"]]
        return cls(
            data["target"], choices, list(data["notes"]), data["tuning_seconds"], quantization=data.get("quantization")
        )

    def count_tuned(self) -> None:
        with self.lock:
            self.tuned_calls += 1

    def count_drafts(self, source: str, tally: Counter[str]) -> None:
        with self.lock:
            self.drafts.setdefault(source, Counter(steps=0, drafted=0, accepted=0)).update(tally)

    def count_fallback(self, reason: str) -> None:
        with self.lock:
            if reason not in self.fallbacks and len(self.fallbacks) >= MOST_REASONS:
                reason = "other reasons"
            self.fallbacks[reason] += 1
            first = self.fallbacks[reason] == 1
        if first:
            log.warning("hotlap ran the original code: %s", reason)


class Report:
    """What tuning found. `str()` gives a verdict and tables, and `to_dict()` gives JSON data."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings

    def to_dict(self) -> dict[str, Any]:
        findings = self._findings
        with findings.lock:
            tuned, reasons = findings.tuned_calls, dict(findings.fallbacks)
            drafts = {source: dict(tally) for source, tally in findings.drafts.items()}
        return {
            "version": 1,
            "target": findings.target,
            "tuning_seconds": findings.seconds,
            "load_seconds": findings.load_seconds,
            "graphs": [choice.to_dict() for choice in findings.choices],
            "quantization": findings.quantization and dict(findings.quantization),
            "prompt_lookup": drafts.get("prompt_lookup"),
            "assistant_model": drafts.get("assistant_model"),
            "notes": list(findings.notes),
            "calls": {"tuned": tuned, "fallback": sum(reasons.values())},
            "fallback_reasons": reasons,
        }

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def __str__(self) -> str:
        data = self.to_dict()
        return f"{as_text(verdict(data))}\n\n{as_text(report_tables(data))}"

    __repr__ = __str__
