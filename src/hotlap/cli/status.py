"""`hotlap status`."""

import json
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hotlap.cli import options
from hotlap.gpus.text import GIB, duration, plain, size

if TYPE_CHECKING:
    from rich.console import Group
    from rich.table import Table

_COLOURS = {"free": "green", "held": "yellow", "reserved": "cyan", "busy": "red", "skipped": "dim"}


def status(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON; with --watch, one line a second.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second, until Ctrl-C.")] = False,
) -> None:
    """Show who uses each GPU, and who is waiting.

    \b
    Example: hotlap status --watch
    """
    options.require_linux("status")
    from hotlap.gpus.nvml import Driver
    from hotlap.gpus.status import report

    with Driver() as driver:
        while True:
            if as_json:
                print(json.dumps(report(driver), indent=None if watch else 2), flush=True)
            else:
                _print(report(driver), clear=watch)
            if not watch:
                return
            time.sleep(1)


def _print(report: dict[str, Any], clear: bool) -> None:
    from rich.console import Console

    console = Console()
    if not console.is_terminal:
        console.width = 240  # a row stays on one line, for grep
    with console:  # one write, so that a refresh does not flicker
        if clear:
            console.clear()
        console.print(_tables(report))


def _tables(report: dict[str, Any]) -> "Group":
    from rich.console import Group
    from rich.text import Text  # cells are Text, never str: rich would read other people's brackets as markup

    gpus = _table("GPU", "Model", "State", "Memory", "Load", "Owner")
    for gpu in report["gpus"]:
        known = gpu["memory_total"] is not None
        gpus.add_row(
            Text(str(gpu["index"])),
            Text(plain(gpu["name"] or "?").removeprefix("NVIDIA ")),
            Text("shared" if gpu["shares"] and known else gpu["state"], _COLOURS[gpu["state"]]),
            Text(f"{gpu['memory_used'] / GIB:.1f}/{gpu['memory_total'] / GIB:.0f} GiB" if known else "?"),
            Text("?" if gpu["load"] is None else f"{gpu['load']}%"),
            Text("\n".join(_owners(gpu))),
        )
    queue = _table("Place", "User", "Wants", "Holds", "State", "For", "Command")
    for waiter in report["queue"]:
        limited = len(waiter["eligible"]) < len(report["gpus"])
        wants = f"{waiter['n']} of {','.join(map(str, waiter['eligible']))}" if limited else str(waiter["n"])
        cells = (
            str(waiter["place"]),
            waiter["user"],
            f"{wants} ({size(waiter['memory'])})" if waiter["memory"] else wants,
            ",".join(map(str, waiter["holds"])) or "-",
            waiter["state"],
            duration(waiter["seconds"]),
            f"pid {waiter['pid']}: {plain(waiter['command'], 60)}",
        )
        queue.add_row(*map(Text, cells))
    return Group(gpus, Text(), queue if report["queue"] else Text("Nobody is waiting."))


def _table(*headings: str) -> "Table":
    from rich.table import Table

    table = Table(box=None, pad_edge=False, padding=(0, 2, 0, 0))
    for heading in headings:
        table.add_column(heading, no_wrap=heading != headings[-1], overflow="fold")
    return table


def _owners(gpu: dict[str, Any]) -> list[str]:
    if gpu["problem"]:
        return [gpu["problem"]]
    others = [process for process in gpu["processes"] if process["job"] is None]
    if shares := gpu["shares"]:
        pids = {share["pid"] for share in shares}
        return [*map(_share, shares), *(_user(process) for process in others if process["pid"] not in pids)]
    job, waiter = gpu["reservation"], gpu["held_for"]
    if waiter and not job:
        return [_who(waiter)]
    lines = [_who(job)] if job else []
    if job and job["leftover"]:
        lines += [f"ended, but kept by a leftover child: {_who(child)}" for child in job["kept_by"]] or [
            "kept by a process that is not visible from here: a leftover child, or a job in a container"
        ]
    for process in others:
        if not job or process["pid"] != job["pid"]:
            lines.append(_user(process))
    return lines or ([] if gpu["state"] == "free" else ["no visible process"])


def _share(share: dict[str, Any]) -> str:
    used = "?" if share["memory_used"] is None else size(share["memory_used"])
    declared = size(share["memory"]) if share["memory"] else "the whole card"
    return f"{_who(share)} [{used} of {declared}{', over its share' if share['over'] else ''}]"


def _user(process: dict[str, Any]) -> str:
    return _who(process) + ("" if process["memory"] is None else f" [{size(process['memory'])}]")


def _who(process: dict[str, Any]) -> str:
    if process["user"] is None:
        return f"pid {process['pid']}, not visible from here"
    command = plain(process["command"], 60)
    return f"{process['user']} for {duration(process['seconds'])} (pid {process['pid']}: {command})"
