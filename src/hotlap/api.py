"""`tune`, `generate`, `report`, `untune`, `inspect`, `save`, `load` and `from_pretrained`."""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from torch import nn

from hotlap.backends import Backend
from hotlap.errors import HotlapError, describe
from hotlap.files import SAVED_START, check_replaceable
from hotlap.modules import saving
from hotlap.modules.inspection import Inspection, inspect_workload
from hotlap.modules.route import TunedForward
from hotlap.modules.tune import Request, tune_modules
from hotlap.modules.workload import Workload, roots_of
from hotlap.tuning import saved
from hotlap.tuning.attach import Override, overrides_of, this_thread
from hotlap.tuning.memory import release_memory
from hotlap.tuning.report import Findings, Report
from hotlap.tuning.strategy import LOWEST_LATENCY, Strategies

if TYPE_CHECKING:
    from hotlap.hf.requests import Completion

log = logging.getLogger("hotlap")

Target = TypeVar("Target")

UNUSED_SAMPLES = "The samples were not used: generate() is tuned for all prompts, and forward() is left as it is."


def tune(
    target: Target,
    samples: Iterable[Any] | None = None,
    *,
    call: Callable[..., Any] | None = None,
    cache: str = "static",
    batch_sizes: Sequence[int] | None = None,
    dynamic: Mapping[str, Mapping[int, tuple[int, int]]] | None = None,
    backends: Sequence[str | Backend] | None = None,
    strategy: str | Mapping[str, str] = LOWEST_LATENCY,
    latency_budget: float | None = None,
    time_budget: float | None = None,
    quantize: str | None = None,
    keep_original: bool = True,
) -> Target:
    """Tune `target` in place and return it. Tuning again replaces the earlier result.

    Args:
        target: An `nn.Module`, or an object that holds modules, such as a pipeline.
        samples: Calls like the real ones, in a list, a Dataset or a DataLoader. Each is one argument, a tuple of
            positional arguments or a mapping of keyword arguments. A causal language model needs none.
        call: What to call with each sample, if not `target` itself: `model.encode`, say.
        cache: For a causal language model. "static" is the fast one. "dynamic" and "no_cache" are there for
            comparison, and use `eager`.
        batch_sizes: The sizes to verify and time; those between them are tuned too. By default, the samples' own.
            For a causal language model the default is 1 and 2, and any size above 1 stands for all of them.
        dynamic: Ranges beyond the samples', by argument and axis: `{"input_ids": {1: (1, 512)}}`.
        backends: Names or backend objects to try beside "eager". By default, all that keep the results the same.
        strategy: "latency", "throughput", "first" (the first backend that beats eager), or a backend's name, which
            takes that backend and raises if it fails. A mapping gives these by module or graph, "*" for the rest.
        latency_budget: With "throughput", the most seconds that one call may take.
        time_budget: Seconds after which no further candidate is started.
        quantize: For a causal language model, a format such as "int8": each new token is computed from a copy of the
            linear layers' weights in that format. It changes the results, and the report says by how much.
        keep_original: With False, the quantised weights replace the model's own, which are freed. Prompts and
            `forward` then use them too, and `untune` cannot bring the originals back.
    """
    if batch_sizes is not None and (
        not isinstance(batch_sizes, Sequence)
        or not batch_sizes
        or any(type(size) is not int or size < 1 for size in batch_sizes)
    ):
        raise HotlapError(f"batch_sizes={batch_sizes!r}: expected a list of positive whole numbers, like [1, 8]")
    if backends is not None and (isinstance(backends, str) or not isinstance(backends, Iterable)):
        backends = [backends]
    names = None if backends is None else list(backends)
    strategies = Strategies.of(strategy, latency_budget, time_budget)

    with _replacing(target) as tuned:
        model = _causal_lm(target)
        wrapper = isinstance(target, nn.Module) and not hasattr(target, "generate") and samples is not None
        if model is not None and not wrapper:
            from hotlap.llm.batching import overrides
            from hotlap.llm.tune import tune_language_model

            if dynamic is not None:
                raise HotlapError("a causal language model is tuned for every length: leave `dynamic` out")
            options: dict[str, Any] = {"cache": cache, "batch_sizes": batch_sizes}
            options |= {"quantize": quantize, "keep_original": keep_original}
            tuned += overrides(tune_language_model(model, backends=names, strategies=strategies, **options))
            if samples is not None or call is not None:
                tuned[0].findings.notes.append(UNUSED_SAMPLES)
        else:
            if quantize is not None or keep_original is not True:
                raise HotlapError('quantize is for causal language models: for this one, try backends=["torchao"]')
            request = Request.of(batch_sizes, dynamic, names, strategies)
            tuned += tune_modules(Workload.of(target, samples, call), request)
    if not keep_original:
        release_memory()
    return target


def generate(
    model: Any, requests: Iterable[Any], *, tokenizer: Any = None, progress: bool | None = None, **options: Any
) -> "list[Completion]":
    """Answer many prompts with a tuned language model, by continuous batching. It is one call in the report.

    Each result has `tokens`, `finish_reason`, and with the options below `logprobs` and `text`.

    Args:
        requests: Each is a list of token ids, or a mapping with `input_ids` and options of its own.
        tokenizer: With it, a request may also be a text or chat messages, and the results have their text.
        progress: Whether to show a bar on standard error. By default, if that is a terminal.
        options: For the requests that do not have their own: those of `GenerationConfig` for sampling, length and
            EOS, `seed`, `logprobs` and `adapter`. The model's generation config gives the rest.
    """
    inner = _causal_lm(model)
    if inner is None:
        raise HotlapError(f"hotlap.generate needs a causal language model, and got a {type(model).__name__}")
    from hotlap.llm import batching
    from hotlap.llm.routing import TunedGenerate

    tuned = next((override for override in overrides_of(inner) if isinstance(override, TunedGenerate)), None)
    if tuned is None:
        raise HotlapError(f"this {type(model).__name__} is not tuned: call hotlap.tune on it first")
    target = model if hasattr(model, "generate") else model.model
    return batching.generate(target, tuned, requests, tokenizer, progress, options)


def from_pretrained(name: str | os.PathLike[str], **options: Any) -> Any:
    """`AutoModelForCausalLM.from_pretrained`, except that a quantised checkpoint's weights stay packed for `tune`.

    transformers unpacks or rearranges those of MXFP4, GPTQ, AWQ, compressed-tensors and, without FP8 units, of FP8.
    A vision-language model is loaded whole, by `AutoModelForImageTextToText`.
    """
    from hotlap.hf.checkpoints import loading

    return loading.from_pretrained(None, name, **options)


def report(target: Any) -> Report:
    """What tuning found, and which path the calls since then have taken."""
    return Report(_tuned(target)[0].findings)


def untune(target: Target) -> Target:
    """Restore the original code, and free what tuning allocated. An untuned target is left as it is.

    After `keep_original=False`, the model keeps its quantised weights.
    """
    for override in _overrides(target):
        override.uninstall()
        override.close()
    return target


def inspect(target: Any, samples: Iterable[Any], *, call: Callable[..., Any] | None = None) -> Inspection:
    """Where the original code's time goes, module by module, and what is worth tuning. Arguments are as for `tune`."""
    with _set_aside(target):
        return inspect_workload(Workload.of(target, samples, call))


def save(target: Any, path: str | os.PathLike[str]) -> None:
    """Write the tuning result to one file, from which `load` starts another process tuned."""
    overrides, file = _tuned(target), _path(path)
    check_replaceable(file, SAVED_START)
    first, archive = overrides[0], saved.Archive()
    if any(override.findings is not first.findings for override in overrides):
        raise HotlapError(f"the parts of this {type(target).__name__} were tuned one by one: save them one by one")
    if isinstance(first, TunedForward):
        roots = roots_of(target)
        archive.data["modules"] = saving.dump(roots, archive)
        archive.version = saving.version_for(archive.data["modules"])
        architecture = saved.architecture_digest(roots)
    else:
        from hotlap.llm import saving as llm_saving

        roots = {"": first.owner}
        choices = archive.data["language_model"] = llm_saving.dump(first)  # type: ignore[arg-type]
        archive.version = llm_saving.version_for(first.owner, choices)
        architecture = llm_saving.architecture_of(first.owner, choices)
    archive.data |= {
        "architecture": architecture,
        "environment": saved.environment(roots.values()),
        "report": Report(first.findings).to_dict(),
    }
    archive.write(file)


def load(target: Target, path: str | os.PathLike[str], *, backends: Sequence[Backend] = ()) -> Target:
    """Tune `target` from a file that `save` wrote, and return it. The file holds native code: trust it like a program.

    Args:
        backends: Your own backend objects, if one of them won.
    """
    start, archive = time.perf_counter(), saved.Archive.read(_path(path))
    data = archive.data
    try:
        findings, architecture, environment = (
            Findings.from_dict(data["report"]),
            data["architecture"],
            data["environment"],
        )
    except (KeyError, TypeError) as error:
        raise HotlapError(f"{path} holds no tuning result ({describe(error)}): tune and save again") from None
    model = _causal_lm(target) if "language_model" in data else None
    roots = roots_of(target) if model is None else {"": model}
    if model is None:
        found = saved.architecture_digest(roots)
    else:
        from hotlap.llm import saving as llm_saving

        found = llm_saving.architecture_of(model, data["language_model"])
    if architecture != found:
        raise HotlapError(
            f"{path} was made for another model: a {findings.target} with other layers, sizes or dtypes than this "
            f"{type(target).__name__}. Tune this one, and save it"
        )
    changes = saved.differences(environment, saved.environment(roots.values()))
    known = set(findings.notes)
    with _replacing(target) as tuned:
        if model is None:
            tuned += saving.restore(roots, archive, findings, changes, backends)
        else:
            from hotlap.llm.batching import overrides

            tuned += overrides(llm_saving.restore(model, data["language_model"], findings, changes))
    if model is not None and not data["language_model"].get("keep_original", True):
        release_memory()
    for note in tuned[0].findings.notes:
        if note not in known:
            log.warning("hotlap loaded %s. %s", path, note)
    tuned[0].findings.load_seconds = time.perf_counter() - start
    return target


def _causal_lm(target: Any) -> Any:
    model = target if callable(getattr(target, "generate", None)) else getattr(target, "model", None)
    if not hasattr(model, "generate") or "transformers" not in sys.modules:  # Importing it takes seconds.
        return None
    from hotlap.llm.tune import is_causal_lm

    if hasattr(type(model), "get_base_model"):  # PEFT's generate() ends in that of the model that it wraps.
        model = model.get_base_model()  # type: ignore[union-attr]
    return model if is_causal_lm(model) else None


def _overrides(target: Any) -> list[Override]:
    modules = dict.fromkeys(module for root in roots_of(target).values() for module in root.modules())
    return [override for module in modules for override in overrides_of(module)]


def _tuned(target: Any) -> list[Override]:
    if not (overrides := _overrides(target)):
        raise HotlapError(f"this {type(target).__name__} is not tuned: call hotlap.tune on it first")
    return overrides


@contextlib.contextmanager
def _set_aside(target: Any) -> Iterator[None]:
    earlier = _overrides(target)
    for override in earlier:
        override.uninstall()
    was_tuning, this_thread.tuning = this_thread.tuning, True
    try:
        yield
    finally:
        this_thread.tuning = was_tuning
        for override in earlier:
            override.install()


@contextlib.contextmanager
def _replacing(target: Any) -> Iterator[list[Override]]:
    """Install what the block adds to the list. If it fails, the earlier result stays."""
    tuned: list[Override] = []
    with _set_aside(target):
        yield tuned
    untune(target)
    for override in tuned:
        override.install()


def _path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise HotlapError(f"expected a file name, and got a {type(path).__name__}")
    return Path(path).expanduser()
