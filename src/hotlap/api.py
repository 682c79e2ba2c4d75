"""`tune`, `report` and `untune`."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from hotlap.errors import HotlapError
from hotlap.llm.tune import is_causal_lm, tune_language_model
from hotlap.tuning.attach import overrides_of
from hotlap.tuning.report import Report
from hotlap.tuning.search import LOWEST_LATENCY

Target = TypeVar("Target")


def tune(
    target: Target,
    samples: Iterable[Any] | None = None,
    *,
    cache: str = "static",
    batch_sizes: Sequence[int] | None = None,
    backends: Sequence[str] | None = None,
    strategy: str = LOWEST_LATENCY,
) -> Target:
    """Tune `target` in place and return it. Tuning again replaces the earlier result.

    Args:
        target: A transformers causal language model, a PEFT model around one, or a pipeline that holds one.
        samples: Not needed for a language model, and ignored.
        cache: "static" is the fast one. "dynamic" and "no_cache" are there for comparison, and use `eager`.
        batch_sizes: The sizes to verify, by default 1 and 2; candidates are timed at the first. Any size above 1
            stands for all of them.
        backends: Which of "fused" and "inductor" to try beside "eager". By default, all.
        strategy: "latency" takes the fastest verified candidate. A backend's name takes that backend, and raises
            if it fails.
    """
    model = language_model(target)
    sizes = (1, 2) if batch_sizes is None else batch_sizes
    if not isinstance(sizes, Sequence) or not sizes or any(type(size) is not int or size < 1 for size in sizes):
        raise HotlapError(f"batch_sizes={batch_sizes!r}: expected a list of positive whole numbers, like [1, 8]")
    names = [backends] if isinstance(backends, str) else backends

    earlier = overrides_of(model)
    for override in earlier:
        override.uninstall()
    try:
        tuned = tune_language_model(model, cache=cache, batch_sizes=sizes, backends=names, strategy=strategy)
    except BaseException:
        for override in earlier:
            override.install()
        raise
    for override in earlier:
        override.close()
    tuned.install()
    return target


def report(target: Any) -> Report:
    """What tuning found, and which path the calls since then have taken."""
    for override in overrides_of(language_model(target)):
        return Report(override.findings)
    raise HotlapError(f"this {type(target).__name__} is not tuned: call hotlap.tune on it first")


def untune(target: Target) -> Target:
    """Restore the original behaviour, and free what tuning allocated. An untuned target is left as it is."""
    for override in overrides_of(language_model(target)):
        override.uninstall()
        override.close()
    return target


def language_model(target: Any) -> Any:
    model = target if callable(getattr(target, "generate", None)) else getattr(target, "model", None)
    if hasattr(type(model), "get_base_model"):  # PEFT's generate() ends in that of the model that it wraps.
        model = model.get_base_model()  # type: ignore[union-attr]
    if not is_causal_lm(model):
        raise HotlapError(
            f"a {type(target).__name__} is not a causal language model: load one with AutoModelForCausalLM"
        )
    return model
