"""Runs steps on the device. It owns all that lasts from call to call: the cache, the input buffers and the graphs."""

import functools
import logging
from collections.abc import Iterable
from itertools import islice
from weakref import WeakKeyDictionary

import torch

from hotlap.backends.capture import Captured, capture
from hotlap.engine.batch import InputBuffers, Shape, has_embeds, has_own_prefill
from hotlap.engine.kv_cache import KEPT_BYTES, CacheSpec, KVCache
from hotlap.engine.mode import without_autocast
from hotlap.engine.runner import ModelRunner
from hotlap.engine.sequence import Span
from hotlap.engine.threads import thread_that_may_use_the_gpu
from hotlap.errors import Unsupported, describe
from hotlap.tuning.attach import this_thread

log = logging.getLogger("hotlap")

CAPTURES_ON = ("cuda",)
# Rows. A small model's step takes less time than the host does, so it saves a launch; but each graph keeps its logits.
MOST_REPLAYED_LOGITS = 16


def can_capture(spec: CacheSpec) -> bool:
    return spec.device.type in CAPTURES_ON


def _replays_logits(bucket: Shape) -> bool:
    return bucket.max_query_len == 1 and bucket.num_logits <= MOST_REPLAYED_LOGITS


class Executor:
    def __init__(self, spec: CacheSpec) -> None:
        self.cache = KVCache(spec)
        self.inputs = InputBuffers(self.cache.num_groups, spec.device)
        self.notes: list[str] = []  # why steps ran without their CUDA graphs
        self.graphs: WeakKeyDictionary[ModelRunner, dict[Shape, Captured | None]] = WeakKeyDictionary()
        # All graphs share this one's memory pool. PyTorch would keep a dead graph's own pool reserved.
        self.first: Captured | None = None
        self.intruder: str | None = None  # a thread that has ruled out capturing for the rest of this call
        self.num_steps = 0

    def report_to(self, notes: list[str]) -> None:
        notes += [note for note in self.notes if note not in notes]
        self.notes = notes

    def note_once(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def run(self, runner: ModelRunner, spans: list[Span]) -> torch.Tensor | None:
        """The logits that `spans` ask for, in their order, if any. The next run may overwrite them."""
        if any(map(has_own_prefill, spans)):
            return self._run_apart(runner, spans)
        shape = Shape.of(spans)
        bucket = None
        if can_capture(self.cache.spec) and not has_embeds(spans[0]):
            bucket = runner.bucket(shape, spans)
        graph = bucket and self._graph(runner, bucket)
        packed = self.inputs.send(spans, bucket if bucket and graph else shape)
        if bucket and graph and _replays_logits(bucket):
            return graph()[: shape.num_logits] if shape.num_logits else None
        with without_autocast(self.cache.spec.device):
            output = graph() if graph else runner(self.inputs.batch(packed, shape), self.cache)
            return runner.logits(output[: shape.num_logits]) if shape.num_logits else None

    def capture_ahead(self, runner: ModelRunner, buckets: Iterable[Shape]) -> None:
        """The largest goes first, so that the others fit in its memory."""
        if can_capture(self.cache.spec):
            for bucket in sorted(buckets, reverse=True):
                self._graph(runner, bucket)

    def drop_graphs(self) -> None:
        self.graphs.clear()

    def end_call(self, free_cache: bool) -> None:
        self.intruder = None
        if free_cache or self.cache.nbytes > KEPT_BYTES:
            self.cache.release()
        if self.cache.spec.device.type == "cuda":
            torch.cuda.current_stream(self.cache.spec.device).synchronize()  # The next call may be on another stream.

    def _run_apart(self, runner: ModelRunner, spans: list[Span]) -> torch.Tensor | None:
        """A prompt with a prefill of its own is computed whole at its last chunk, by when it has its pages."""
        others = [span for span in spans if not has_own_prefill(span)]
        logits = self.run(runner, others) if others else None
        of_others = iter(() if logits is None else logits.float().split([span.num_logits for span in others]))
        found: list[torch.Tensor] = []
        for span in spans:
            sequence = span.sequence
            if not has_own_prefill(span):
                found += islice(of_others, 1)
            elif sequence.own_prefill and span.end == sequence.prompt_len:
                found.append(sequence.own_prefill(sequence, self.cache)[: span.num_logits])
        return torch.cat(found) if any(span.num_logits for span in spans) else None

    def _graph(self, runner: ModelRunner, bucket: Shape) -> Captured | None:
        graphs = self.graphs.setdefault(runner, {})
        if bucket in graphs:
            return graphs[bucket]
        if not this_thread.tuning:
            self.intruder = self.intruder or thread_that_may_use_the_gpu()
            if self.intruder:
                self._note(
                    "Some steps ran without a CUDA graph, which is slower, because a capture can break other threads' "
                    "work on the GPU. Call hotlap.tune again while they pause, or make such a call before they start.",
                    f" The thread {self.intruder!r} was running.",
                )
                return None
        try:
            self.inputs.send([], bucket)
            with without_autocast(self.cache.spec.device):
                graphs[bucket] = capture(functools.partial(self._step, runner, bucket), share_with=self.first)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self.first = None  # A capture that broke off may have left their pool open.
            if this_thread.tuning and runner.needs_graphs:
                raise Unsupported(f"its step cannot be captured ({describe(error)})") from error
            graphs[bucket] = None
            self._note("Some steps run without a CUDA graph, which is slower.", f" Its capture gave {describe(error)}")
        self.first = self.first or graphs[bucket]
        runner.cuda_graph |= graphs[bucket] is not None
        return graphs[bucket]

    def _step(self, runner: ModelRunner, bucket: Shape) -> torch.Tensor:
        output = runner(self.inputs.batch([], bucket), self.cache)
        return runner.logits(output) if _replays_logits(bucket) else output

    def _note(self, text: str, detail: str) -> None:
        if not any(note.startswith(text) for note in self.notes):
            self.notes.append(text + detail)
            log.warning("hotlap: %s", text + detail)
