"""Builds and verifies the runners for calls whose rows have different adapters."""

import logging
from collections.abc import Callable

from hotlap.engine.runner import ModelRunner, Runners
from hotlap.errors import Unsupported
from hotlap.hf.adapters import MixedAdaptersRunner, adapters_of, check_mixable
from hotlap.llm.backends import Source
from hotlap.llm.late_checks import LateChecks, ShortOfMemory
from hotlap.llm.parts import Parts

log = logging.getLogger("hotlap")


def mixed_checks(parts: Parts, is_fused: bool, has_foreign_code: bool) -> LateChecks:
    """With the runners, which have passed the first of them."""
    check_mixable(parts.model)
    names = adapters_of(parts.model)

    def verified(build: Callable[[Source, list[str]], ModelRunner]) -> LateChecks:
        prefill = build(parts.for_prefill, names)
        decode = prefill if parts.for_decode is parts.for_prefill else build(parts.for_decode, names)
        checks = LateChecks(parts, Runners(prefill, decode), has_foreign_code, names)
        checks.check_adapters()
        return checks

    reason = "only fused can mix them"
    if is_fused:
        try:
            return verified(_fused)
        except ShortOfMemory:
            raise
        except Unsupported as error:
            reason = f"of fused: {error}"
    note = f"Calls that choose adapters by row run in eager, because {reason}."
    if note not in parts.executor.notes:
        parts.executor.notes.append(note)
        log.info("%s", note)
    return verified(lambda source, _: MixedAdaptersRunner(source.model, source.spec, source.may_pad))


def _fused(source: Source, names: list[str]) -> ModelRunner:
    from hotlap.llm.kernel_search import fused_runner

    return fused_runner(source.model, source.spec, names)
