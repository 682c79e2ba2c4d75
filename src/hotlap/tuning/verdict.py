"""Says in plain words what tuning achieved. It opens a report, and closes `hotlap tune` and `hotlap run`."""

import statistics
from dataclasses import dataclass
from typing import Any

from rich.text import Text

from hotlap.tuning.timing import SMALLEST_GAIN

MOST_LINES = 5  # of graphs, and of reasons; the tables have the rest
_NO_FAST_PATH = "the original code"


@dataclass(frozen=True)
class Turns:
    """Whole calls of the stock code and of hotlap, timed in pairs, so that both of a pair met the same load."""

    speedups: tuple[float, ...]
    tokens: int  # in each call
    busy: bool

    @property
    def is_faster(self) -> bool:
        return min(self.speedups) > 1 + SMALLEST_GAIN

    @property
    def is_slower(self) -> bool:
        return max(self.speedups) < 1 - SMALLEST_GAIN

    def __str__(self) -> str:
        spread = f"{min(self.speedups):.2f}x to {max(self.speedups):.2f}x"
        detail = f"{spread} in {len(self.speedups)} turns of {self.tokens} token{'s' * (self.tokens != 1)}"
        if self.is_faster or self.is_slower:
            return f"{statistics.median(self.speedups):.2f}x the speed of stock generate() on this prompt ({detail})"
        return f"any difference from stock generate() is within the noise ({detail})"


def verdict(report: dict[str, Any], turns: Turns | None = None) -> Text:
    """`turns` outrank the timings of single graphs, because they are what a caller gets."""
    graphs = [graph for graph in report["graphs"] if graph["candidates"]]
    lines = [_outcome(graph) for graph in sorted(graphs, key=lambda graph: not _gains(graph))[:MOST_LINES]]
    if len(graphs) > MOST_LINES:
        lines.append(f"{len(graphs) - MOST_LINES} more graphs are in the tables.")
    if found := report.get("quantization"):
        lines.append(f"The weights are quantised to {found['format']}, which changes the results.")
    if (turns and turns.busy) or any(graph.get("busy") for graph in graphs):
        lines.append("Others were using the device, so these figures may be off.")
    lines += [note for note in report["notes"] if _NO_FAST_PATH in note or not graphs][:MOST_LINES]
    lines += _fallbacks(report)
    return Text.assemble((_headline(report["target"], graphs, turns), "bold"), *(f"\n  {line}" for line in lines))


def one_line(name: str, report: dict[str, Any]) -> str:
    graphs = [graph for graph in report["graphs"] if graph["candidates"]]
    line = _headline(name, graphs, None)
    if winners := ", ".join(f"{graph['name']}: {graph['winner']}" for graph in graphs if graph["winner"]):
        line += f" Winners: {winners}."
    line += " Calls: {tuned} through hotlap, {fallback} through the original code".format(**report["calls"])
    if reasons := report["fallback_reasons"]:
        line += f" ({'mostly: ' if len(reasons) > 1 else ''}{max(reasons, key=reasons.get)})"
    return line


def _headline(target: str, graphs: list[dict[str, Any]], turns: Turns | None) -> str:
    if not any(graph["winner"] for graph in graphs):
        return f"{target} gained nothing: it runs the original code."
    if turns:
        state = "is tuned" if turns.is_faster else "got slower" if turns.is_slower else "shows no clear gain"
        return f"{target} {state}: {turns}."
    if gains := [gain for graph in graphs if _gains(graph) and (gain := _speedup(graph))]:
        span = " to ".join(dict.fromkeys(f"{gain:.2f}x" for gain in (min(gains), max(gains))))
        share = "" if len(gains) == len(graphs) else f" in {len(gains)} of {len(graphs)} graphs"
        return f"{target} is tuned: {span} the speed of its own code (eager){share}."
    return f"{target} shows no gain over its own code (eager)."


def _speedup(graph: dict[str, Any]) -> float | None:
    """Over eager, by the measure that chose the winner."""
    rates = {candidate["backend"]: candidate.get("throughput") for candidate in graph["candidates"]}
    if rates.get(graph["winner"]) and rates.get("eager"):
        return rates[graph["winner"]] / rates["eager"]  # type: ignore[no-any-return]
    return graph["speedup"]  # type: ignore[no-any-return]


def _gains(graph: dict[str, Any]) -> bool:
    """A backend that the user names wins whatever its speed."""
    return (_speedup(graph) or 0) > 1 + SMALLEST_GAIN


def _outcome(graph: dict[str, Any]) -> str:
    name = graph["name"]
    winner = graph["winner"]
    if winner is None:
        return f"{name}: no candidate passed, so it runs the original code."
    if winner == "eager":
        rivals = [one for one in graph["candidates"] if one["backend"] != "eager"]
        fates = ", ".join(f"{one['backend']}: {_fate(one)}" for one in rivals)
        text = f"eager stays ({fates or 'no other backend was tried'})"
    elif speedup := _speedup(graph):
        text = f"{winner} won, at {speedup:.2f}x the speed of eager"
    else:
        text = f"{winner} won, and eager was not timed"
    if graph["share_of_limit"]:
        text += f", and reaches {graph['share_of_limit']:.0%} of the memory bandwidth limit"
    return f"{name}: {text}."


def _fate(candidate: dict[str, Any]) -> str:
    return "not chosen" if candidate["status"] == "passed" else str(candidate["status"])


def _fallbacks(report: dict[str, Any]) -> list[str]:
    fallen = report["calls"]["fallback"]
    total = fallen + report["calls"]["tuned"]
    if not fallen:
        return ["No call has fallen back to the original code."] if total else []
    reasons = sorted(report["fallback_reasons"].items(), key=lambda item: -item[1])[:MOST_LINES]
    lines = [f"  {count} x {reason}" for reason, count in reasons]
    return [f"{fallen} of {total} calls fell back to the original code:", *lines]
