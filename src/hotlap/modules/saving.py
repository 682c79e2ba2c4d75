"""Saves and loads the routes of tuned modules. Loading verifies each of them again, on the samples in the file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from hotlap.backends import Backend, Runner
from hotlap.backends.registry import find_backend
from hotlap.errors import HotlapError, Unsupported
from hotlap.graphs.calls import Tensors, copies, flatten, form_from_json, form_to_json
from hotlap.graphs.graph import Graph
from hotlap.graphs.shapes import Axis
from hotlap.guard.digest import settings_digest
from hotlap.modules.cases import make_cases
from hotlap.modules.probes import Probes
from hotlap.modules.record import Flat, check_repeatable
from hotlap.modules.route import Route, TunedForward
from hotlap.modules.screen import Screen
from hotlap.modules.state import restoring_state
from hotlap.modules.workload import device_of, inference_on, paths_of
from hotlap.tuning.attach import overrides_of
from hotlap.tuning.report import Candidate, Choice, Findings
from hotlap.tuning.saved import Archive, weights_digest
from hotlap.tuning.search import Trial, build_and_verify


def dump(roots: Mapping[str, nn.Module], archive: Archive) -> list[dict[str, Any]]:
    return [
        {"path": path, "no_route": tuned.no_route, "routes": [_dump(tuned, r, archive) for r in tuned.routes.values()]}
        for module, path in paths_of(roots).items()
        for tuned in overrides_of(module)
        if isinstance(tuned, TunedForward)
    ]


def version_for(data: list[dict[str, Any]]) -> int:
    """Readers of version 1 ignore a screen, and would give a runner the values on which it is known to be wrong."""
    return 2 if any(route["screen"] for module in data for route in module["routes"]) else 1


def dump_tensors(tensors: Tensors, archive: Archive) -> list[list[str]]:
    return [[archive.keep(tensor), tensor.device.type] for tensor in tensors]


def restore_tensors(entries: list[list[str]], archive: Archive, module: nn.Module, was_on: str) -> Tensors:
    """What was on the same kind of device as the weights is so again."""
    device = device_of([module]) if any(True for _ in module.parameters()) else None
    return copies(archive.tensors[key].to(device if device and kind == was_on else kind) for key, kind in entries)


def _dump(tuned: TunedForward, route: Route, archive: Archive) -> dict[str, Any]:
    artefact = getattr(route.runner, "artefact", None)
    holds_weights = artefact is not None and route.copies_weights
    if holds_weights and tuned.weights_changed():
        raise HotlapError(f"the weights have changed since {route.backend} copied them: tune again, and then save")
    return {
        "graph": route.graph.name,
        "backend": route.backend,
        "inputs": form_to_json(route.flat.inputs),
        "shapes": route.graph.shapes,
        "usual_sizes": sorted(route.graph.usual_sizes),
        "device": device_of([tuned.owner]).type,
        "samples": [dump_tensors(tensors, archive) for tensors in route.samples],
        "artefact": artefact and archive.keep(artefact()),
        "settings": route.settings,
        "screen": route.screen.to_json(),
        "weights": weights_digest(tuned.owner) if holds_weights else None,
    }


def restore(
    roots: Mapping[str, nn.Module], archive: Archive, findings: Findings, changes: str, own: Sequence[Backend]
) -> list[TunedForward]:
    """`changes` says how the machine or the libraries differ from those of the search."""
    modules = {path: module for module, path in paths_of(roots).items()}
    choices = {choice.graph.name: choice for choice in findings.choices}
    if changes:
        findings.notes.append(f"Built again from the saved choices, because {changes}. The timings are the old ones.")
    tuned = []
    with inference_on(roots, []):
        for entry in archive.data["modules"]:
            if (module := modules.get(entry["path"])) is None:
                raise HotlapError(f"the file was made for another model, one with a module {entry['path']}")
            loader = _Loader(module, archive, findings, rebuild=bool(changes), own=own)
            with restoring_state(module.modules(), loader.run_samples):
                routes = [loader.route(data, choices[data["graph"]]) for data in entry["routes"]]
            tuned.append(TunedForward(module, findings, routes, entry["no_route"]))
    return tuned


@dataclass
class _Loader:
    module: nn.Module
    archive: Archive
    findings: Findings
    rebuild: bool
    own: Sequence[Backend]
    called: list[tuple[Flat, Tensors]] = field(default_factory=list)

    def run_samples(self) -> list[Any]:
        return [flat.whole(*copies(tensors)) for flat, tensors in self.called]

    def route(self, data: dict[str, Any], choice: Choice) -> Route:
        graph, name = choice.graph, data["backend"]
        graph.shapes = tuple(tuple(a if isinstance(a, int) else Axis(*a) for a in shape) for shape in data["shapes"])
        graph.usual_sizes = frozenset(tuple(map(tuple, sizes)) for sizes in data["usual_sizes"])
        samples = [restore_tensors(each, self.archive, self.module, data["device"]) for each in data["samples"]]
        flat = Flat(self.module, form_from_json(data["inputs"]), None)
        if name == "eager":
            return Route(graph, flat, samples, name, None)
        try:
            backend = find_backend(name, self.own)
        except HotlapError:
            raise HotlapError(
                f"the file chose the backend {name!r}: import its package first, or pass it as backends=[...]"
            ) from None

        self.called.append((flat, samples[0]))
        try:
            flat.outputs = flatten(flat.whole(*copies(samples[0])), [])
            check_repeatable(flat, samples[0])
            cases = make_cases(flat, graph, samples)
        except (Unsupported, TypeError, ValueError, RuntimeError) as error:
            raise HotlapError(f"the file was made for another model: its samples fail here ({error})") from error
        artefact = self._artefact(data)  # The calls above have filled the module's caches, as tuning had.
        probes = Probes(flat, graph, samples)
        has_screen = artefact is not None and "screen" in data  # A file may lack it.
        trial = Trial(cases, lambda _: None, samples[0][0].device, probe=None if has_screen else probes.problem_of)
        candidate = Candidate(name)
        runner = build_and_verify(
            flat, graph, backend if artefact is None else _Saved(backend, artefact), trial, candidate
        )
        graph.examples = []
        if runner is not None:
            screen = Screen.from_json(data["screen"]) if has_screen else probes.screens[id(runner)]
            return Route(graph, flat, samples, name, runner, screen, candidate.allowed_error or 0)
        if artefact is not None and candidate.status == "wrong" and not probes.has_refused:
            raise HotlapError(
                f"the file was made for another model, or for other code: {graph.name} gives other results "
                f"({candidate.reason}). Tune and save again"
            )
        self.findings.notes.append(f"{graph.name} runs eager, because {name} does not work here: {candidate.reason}.")
        choice.candidates[name], choice.winner, choice.candidates["eager"].status = candidate, "eager", "won"
        return Route(graph, flat, samples, "eager", None)

    def _artefact(self, data: dict[str, Any]) -> bytes | None:
        """None if the runner has to be built."""
        if self.rebuild or data["artefact"] is None:
            return None
        if data.get("settings") != settings_digest(self.module):
            self.findings.notes.append(
                f"{data['graph']} was built again from the saved choice, because the model's code or settings differ. "
                "The timings are the old ones."
            )
            return None
        if data["weights"] is not None and data["weights"] != weights_digest(self.module):
            raise HotlapError(
                f"the file's {data['backend']} artefact for {data['graph']} holds other weights than this model's: "
                "load the weights that it was saved with, or tune and save again"
            )
        return self.archive.bytes_at(data["artefact"])


class _Saved:
    """A backend whose building is to restore an artefact."""

    def __init__(self, backend: Any, artefact: bytes) -> None:
        self.backend, self.artefact = backend, artefact
        self.name, self.tolerance = backend.name, getattr(backend, "tolerance", 0.0)

    def build(self, module: nn.Module, graph: Graph) -> Runner:
        return self.backend.restore(module, graph, self.artefact)  # type: ignore[no-any-return]
