"""Tunes each model that a script calls for inference, and keeps the results for the script's next run."""

import contextlib
import hashlib
import json
import random
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from hotlap import api
from hotlap.backends.registry import find_backend
from hotlap.errors import HotlapError, Unsupported, describe
from hotlap.files import cache_folder
from hotlap.modules.workload import Call, device_of
from hotlap.scripts.extremes import Extremes
from hotlap.scripts.program import Program, rank
from hotlap.torch_compat import is_autocasting
from hotlap.tuning.attach import overrides_of
from hotlap.tuning.hooks import has_global_hooks, user_hook
from hotlap.tuning.report import Report
from hotlap.tuning.saved import Archive, architecture_digest
from hotlap.tuning.verdict import one_line

MISSES_BEFORE_RETUNING = 8  # doubled each time, so that a script whose shapes keep growing is not held up for long
LANGUAGE_MODEL_BACKENDS = ("fused", "cuda_graph", "inductor")
MOST_NAMED = 3  # models that were left alone for one and the same reason
BEING_TRAINED = "it is being trained"
OWN_GENERATE = "the script has tuned it, or replaced its generate()"


@dataclass
class _Model:
    """It holds no reference to its module, which the script must be able to free."""

    name: str
    file: Path | None = None
    extremes: Extremes = field(default_factory=Extremes)
    unsaved_calls: Archive | None = None  # set while there are calls that tuning has not seen
    patience: int = MISSES_BEFORE_RETUNING
    report: Report | None = None
    left_alone: str | None = None  # why, for the rest of this run
    ignored: str | None = None  # why its own calls are, though not those of its generate()
    waiting: str | None = None  # why, until a call comes that can be tuned
    is_covered: bool = False  # by a tuned generate(): it is that language model, a part of it or a wrapper around it


class Autotuner:
    def __init__(
        self,
        program: Program,
        backends: Sequence[str] | None,
        time_budget: float | None,
        retune: bool,
        say: Callable[[str], None],
    ) -> None:
        self.program = program
        self.folder = cache_folder()
        self.backends, self.time_budget, self.retune, self.say = backends, time_budget, retune, say
        for name in backends or ():
            if name not in LANGUAGE_MODEL_BACKENDS:
                find_backend(name)
        self.models: weakref.WeakKeyDictionary[nn.Module, _Model] = weakref.WeakKeyDictionary()
        self.every: list[_Model] = []
        self.generating: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # all layers of the tuned language models
        self.twins: Counter[str] = Counter()
        self.lock = threading.RLock()

    def before_call(self, module: nn.Module, call: Call) -> None:
        if not module._modules or next(module.parameters(), None) is None:  # a single layer, a loss or a transform
            return
        with self.lock:
            model = self._model(module)
            if model.is_covered or model.left_alone:
                return
            learning = torch.is_grad_enabled() and any(weight.requires_grad for weight in module.parameters())
            if "generate" in vars(module):
                model.waiting = OWN_GENERATE
            elif learning and module.training:
                self._leave_alone(module, model, BEING_TRAINED)
            elif learning or module.training:
                model.waiting = "it is not called in eval mode with gradients off"
            elif not model.ignored:
                self._guarded(module, model, lambda: self._consider(module, model, call))

    def before_generate(self, module: Any, method: str, call: Call) -> Callable[..., Any] | None:
        with self.lock:
            model = self._model(module)
            if "generate" in vars(module):
                model.waiting = OWN_GENERATE
                return None
            if model.left_alone not in (None, BEING_TRAINED):  # A tuned generate() follows the training.
                return None
            model.left_alone = None
            backends = self.backends and [name for name in self.backends if name in LANGUAGE_MODEL_BACKENDS]
            model.file = self._file_for(module)
            self._guarded(module, model, lambda: self._load_or_tune(module, model, backends))
            if not model.left_alone:
                self._cover(module)
            return vars(module).get(method)

    def finish(self) -> list[dict[str, Any]]:
        """Say what became of each model, keep the calls for which the next run should tune, and return the reports."""
        reports = []
        untuned: dict[str | None, list[str]] = {}
        for model in self.every:
            if model.unsaved_calls and not model.left_alone:
                self._save(model, lambda file, calls=model.unsaved_calls: calls.write(file.with_suffix(".calls")))  # type: ignore[misc]
            if model.report is not None:
                reports.append(model.report.to_dict())
                self.say(one_line(model.name, reports[-1]))
            elif not model.is_covered:
                untuned.setdefault(model.left_alone or model.waiting, []).append(model.name)
        for reason, names in untuned.items():
            others = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
            self.say(f"left {', '.join(names[:MOST_NAMED])}{others} alone: {reason}")
        if not self.every:
            self.say(f"saw no model: {self.program.name} called none, and processes that it starts are not tuned")
        return reports

    def _model(self, module: nn.Module) -> _Model:
        if module not in self.models:
            self.models[module] = _Model(type(module).__name__, is_covered=self._is_covered(module))
            self.every.append(self.models[module])
        return self.models[module]

    def _cover(self, language_model: nn.Module) -> None:
        """Trainers also call a language model's parts, and tuning one of those would end its fast generate()."""
        self.generating.update(layer for layer in language_model.modules() if layer._modules)
        for module, model in self.models.items():
            model.is_covered = self._is_covered(module)

    def _is_covered(self, module: nn.Module) -> bool:
        return any(layer in self.generating for layer in module.modules())

    def _consider(self, module: nn.Module, model: _Model, call: Call) -> None:
        try:
            if model.report is None and (reason := _reason_not_to_tune(module)):
                model.ignored = model.waiting = reason
                return
            if is_autocasting():
                raise Unsupported("autocast is on")
            is_new = model.extremes.add(call)
        except Unsupported as error:
            model.waiting = str(error)
            return
        if model.file is None:
            model.file, is_new = self._file_for(module), False
            if not self._resume(module, model, call):
                self._tune_on_extremes(module, model)
        if is_new:
            model.unsaved_calls = _archive_of(module, model, tuned=False)
        if model.unsaved_calls and model.report and model.report._findings.fallbacks.total() >= model.patience:
            model.patience *= 2
            if not _has_hooks(module):
                self._tune_on_extremes(module, model)

    def _resume(self, module: nn.Module, model: _Model, call: Call) -> bool:
        """Take up the last run's calls, and its result if that covers them."""
        assert model.file is not None
        if self.retune:
            return False
        try:
            archive, extremes = Archive.read(model.file.with_suffix(".calls")), Extremes()
            extremes.restore(archive, module)
        except HotlapError:
            return False
        model.extremes = extremes
        return not extremes.add(call) and archive.data["tuned"] and self._load(module, model)

    def _load_or_tune(self, module: nn.Module, model: _Model, backends: Sequence[str] | None) -> None:
        if not self._load(module, model):
            self._tune(module, model, None, backends)

    def _tune_on_extremes(self, module: nn.Module, model: _Model) -> None:
        self._tune(module, model, model.extremes.calls(), self.backends and [n for n in self.backends if n != "fused"])
        model.unsaved_calls = None
        if calls := _archive_of(module, model, tuned=True):
            self._save(model, lambda file: calls.write(file.with_suffix(".calls")))

    def _tune(self, module: nn.Module, model: _Model, calls: list[Call] | None, backends: Sequence[str] | None) -> None:
        self.say(f"tuning {model.name}")
        with _random_state_kept(module):
            api.tune(module, calls, backends=backends, time_budget=self.time_budget)
        model.report = api.report(module)
        if any(graph["busy"] for graph in model.report.to_dict()["graphs"]):
            self.say(f"the next run will tune {model.name} again, because the device was busy while it was timed")
            self._save(model, lambda file: file.unlink(missing_ok=True))
        else:
            self._save(model, lambda file: api.save(module, file))

    def _load(self, module: nn.Module, model: _Model) -> bool:
        if self.retune or model.file is None or not model.file.exists():
            return False
        try:
            saved = Archive.read(model.file).data
            if "no_plan" in saved.get("language_model", {}):  # This run may lack that obstacle, such as FSDP.
                return False
            with _random_state_kept(module):
                api.load(module, model.file)
        except HotlapError as error:
            self.say(f"the last run's result for {model.name} does not fit ({error})")
            return False
        self.say(f"loaded {model.name} from {model.file}")
        model.report = api.report(module)
        if model.report.to_dict()["notes"] != saved.get("report", {}).get("notes"):  # It was built again.
            self._save(model, lambda file: api.save(module, file))
        return True

    def _save(self, model: _Model, write: Callable[[Path], None]) -> None:
        assert model.file is not None
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            write(model.file)
        except (HotlapError, OSError) as error:
            self.say(f"cannot keep {model.name} for the next run: {describe(error)}")

    def _guarded(self, module: nn.Module, model: _Model, action: Callable[[], object]) -> None:
        """Nothing that goes wrong in tuning may stop the script."""
        try:
            action()
        except Exception as error:
            self._leave_alone(module, model, describe(error))

    def _leave_alone(self, module: nn.Module, model: _Model, reason: str) -> None:
        model.left_alone = reason
        if model.report is not None:
            self.say(f"untuned {model.name}: {reason}")
            api.untune(module)

    def _file_for(self, module: nn.Module) -> Path:
        facts = [self.program.key, architecture_digest({"": module}), device_of([module]).type, self.backends]
        if rank() is not None:  # A file holds one process's calls, on its own device.
            facts.append(str(rank()))
        key = hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:20]
        self.twins[key] += 1
        return self.folder / f"{key}-{self.twins[key]}.hotlap"


@contextlib.contextmanager
def _random_state_kept(module: nn.Module) -> Iterator[None]:
    """A script that has set its seeds must draw the same numbers, whatever a compiler draws."""
    gpus = list({weight.device for weight in module.parameters() if weight.is_cuda})
    with torch.random.fork_rng(gpus), contextlib.ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        yield


def _archive_of(module: nn.Module, model: _Model, tuned: bool) -> Archive | None:
    archive = Archive({"tuned": tuned})
    with contextlib.suppress(Unsupported):  # Saving the result has said why.
        model.extremes.dump(archive, module)
        return archive
    return None


def _reason_not_to_tune(module: nn.Module) -> str | None:
    for layer in module.modules():
        if overrides_of(layer):
            return "it is tuned already, or a part of it is"
        if hasattr(layer, "prepare_inputs_for_generation") and hasattr(layer, "generate"):
            return "of a model that generates, only an encoder or the generate() of a causal language model is tuned"
        if hasattr(layer, "_orig_mod") or layer._compiled_call_impl is not None:
            return "the script compiles it"
        if _is_distributed(layer):
            return "its calls involve other ranks, which would wait for each call that tuning makes"
    return "it has a forward hook" if _has_hooks(module) else None


def _is_distributed(layer: nn.Module) -> bool:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    from hotlap.hf.trainers import is_sharded  # It imports transformers, which takes seconds.

    is_engine = type(layer).__module__.startswith("deepspeed.")
    return is_engine or isinstance(layer, nn.parallel.DistributedDataParallel) or is_sharded(layer)


def _has_hooks(module: nn.Module) -> bool:
    """Tuning calls the model many times, which a hook would notice."""
    return has_global_hooks() or any(map(user_hook, module.modules()))
