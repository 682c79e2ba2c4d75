"""One job of a sweep: it takes a card, and runs each scenario on it in a process of its own.

So no scenario inherits another's memory or compiled code, and a crash costs one row.
"""

import json
import multiprocessing
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from hotlap.bench import session, storage
from hotlap.bench.results import Results, Row
from hotlap.bench.spec import Kind, Lengths, Load, ModelSpec, Scenario, Workload
from hotlap.errors import HotlapError, describe
from hotlap.gpus.jobs import ending


@dataclass(frozen=True)
class Task:
    """The scenarios for one model at one batch size."""

    spec: ModelSpec
    scenarios: list[Scenario]
    done: list[Row] = field(default_factory=list)  # by an earlier run
    own_gpu: bool = False

    def rows(self, error: str | None = None) -> list[Row]:
        return [Row.of(self.spec, one, lengths, error=error) for one in self.scenarios for lengths in one.lengths]

    def command(self, folder: Path, own_gpu: bool) -> list[str]:
        (folder / "task.json").write_text(json.dumps(asdict(self) | {"own_gpu": own_gpu}))
        # -P keeps a user's files in the current folder from standing in for modules.
        return [sys.executable, "-P", "-m", "hotlap.bench.worker", str(folder)]

    @classmethod
    def read(cls, folder: Path) -> "Task":
        data = json.loads((folder / "task.json").read_text())
        scenarios = [
            Scenario(**one | {"lengths": [_load(fields) for fields in one["lengths"]]}) for one in data["scenarios"]
        ]
        return cls(ModelSpec(**data["spec"]), scenarios, [Row(**row) for row in data["done"]], data["own_gpu"])

    def is_complete(self, load: Load) -> bool:
        """Whether all its rows are there, and from one card."""
        have = self._cards(load)
        return len(set(have.values())) == 1 and all(one.kind in have for one in self.scenarios if load in one.lengths)

    def to_run(self, scenario: Scenario, card: str | None) -> list[Load]:
        """The loads that are missing, and those whose fellow rows are missing and would come from another card."""
        loads = [load for load in scenario.lengths if not self.is_complete(load)]
        return [load for load in loads if self._cards(load).get(scenario.kind, "") != card]

    def _cards(self, load: Load) -> dict[Kind, str | None]:
        return {row.kind: row.card for row in self.done if row.load == load}


def _load(fields: list[Any]) -> Load:
    return Lengths(*fields) if len(fields) == len(Lengths._fields) else Workload(*fields)


def work(folder: Path) -> None:
    task = Task.read(folder)

    def store(results: Results) -> None:
        storage.write(results, folder / f"row-{time.time_ns()}.json")

    with session.reserved(task.spec.device, own=task.own_gpu):
        card = _card_of(task.spec) if task.done else None
        for scenario in task.scenarios:
            loads = task.to_run(scenario, card)
            while loads:
                loads = _run(task.spec, replace(scenario, lengths=loads), store)


def _run(spec: ModelSpec, scenario: Scenario, store: Callable[[Results], None]) -> list[Load]:
    """Run loads in one child until one fails, and return those that are left."""
    loads, ready, cause = list(scenario.lengths), False, None
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("spawn").Process(target=_measure, args=(spec, scenario, sender))
    child.start()
    sender.close()
    # Waiting for the pipe to close would hang on a compiler process that the child left behind.
    while wait([receiver, child.sentinel]):
        try:
            if not receiver.poll():
                break
            message = receiver.recv()
        except (EOFError, BrokenPipeError):  # On Windows, polling a closed pipe raises the second.
            break
        if isinstance(message, Results):
            store(message)
            loads.pop(0)
        ready, cause = ready or message is None, message if isinstance(message, str) else None
    child.join()
    failed = loads[:1] if ready else loads  # If the model cannot be loaded or tuned, no load can run.
    if failed:
        cause = cause or ending(child.exitcode or 0)
        store(Results(rows=[Row.of(spec, scenario, load, error=cause) for load in failed]))
    return loads[len(failed) :]


def _measure(spec: ModelSpec, scenario: Scenario, parent: Connection) -> None:
    """Send None when ready, then each load's results, or the cause of a failure."""
    session.quiet_imports()
    from hotlap.bench.measure import Bench

    try:
        with session.reporting(), session.memory_errors():
            bench = Bench(spec, scenario, all_must_fit=False)
            parent.send(None)
            for load in scenario.lengths:
                parent.send(bench.measure(load))
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        parent.send(describe(error))


def _card_of(spec: ModelSpec) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:  # This process stays off the GPU.
        return pool.submit(_look_at_card, spec).result()


def _look_at_card(spec: ModelSpec) -> str:
    session.quiet_imports()
    from hotlap.bench.loading import choose_device
    from hotlap.bench.meters import card_name

    return card_name(choose_device(spec.device))


if __name__ == "__main__":
    try:
        work(Path(sys.argv[1]))
    except HotlapError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
