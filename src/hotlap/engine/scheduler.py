"""Decides what each step computes: it admits sequences, cuts prompts into chunks, shares prefixes and preempts."""

import bisect
import operator
from collections import deque
from dataclasses import dataclass
from itertools import islice

import torch

from hotlap.engine.batch import MAX_ROWS, MAX_TABLE_ENTRIES, MAX_TOKENS
from hotlap.engine.block_manager import BlockManager, PagePool, block_hashes
from hotlap.engine.kv_cache import PAGE_SIZE, KVCache, pages_for
from hotlap.engine.sequence import Sequence, Span
from hotlap.errors import HotlapError

# The pool grows ahead of each sequence by this many tokens, by as many as it has generated, or by these bytes in all.
LOOKAHEAD_TOKENS = 256
LOOKAHEAD_BYTES = 2**30

_by_index = operator.attrgetter("index")


class CacheTooSmall(HotlapError, torch.OutOfMemoryError):
    """Also PyTorch's own error, in its words, because tools that search for a batch size catch that."""

    def __init__(self, device: torch.device, cause: str) -> None:
        super().__init__(f"{device.type.upper()} out of memory. {cause}")


@dataclass(frozen=True)
class Policy:
    max_rows: int = MAX_ROWS
    max_tokens: int = MAX_TOKENS
    lockstep: bool = False  # All sequences must be in the cache at once, so none can be preempted.
    rope_switch: int | None = None  # A sequence that gets longer than this is computed again, with other frequencies.
    use_cache: bool = True  # Without, every step computes the whole text: it is there for comparison.
    isolates_failures: bool = False  # A sequence that fails ends alone. Otherwise its error is raised.


class Scheduler:
    def __init__(self, cache: KVCache, policy: Policy, cut_after_prompt: bool) -> None:
        """With `cut_after_prompt`, no span holds both a prompt's tokens and generated ones."""
        self.cache = cache
        self.policy = policy
        self.cut_after_prompt = cut_after_prompt
        self.blocks = BlockManager(cache, self._forecast)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # by index
        self.failures: list[tuple[Sequence, HotlapError]] = []  # for the caller to take
        self.num_preemptions = 0

    def check_fits(self, sequence: Sequence, name: str | None = None) -> None:
        """Raise if it could not reach its greatest length even with the cache to itself."""
        blocks = self.blocks
        pages = [
            1 + blocks.most_pages(pool, sequence, sequence.max_len, self.policy.max_tokens) for pool in blocks.pools
        ]
        needed = sum(map(operator.mul, pages, self.cache.page_bytes))
        if needed > self.cache.nbytes and needed > blocks.most_bytes:
            raise CacheTooSmall(
                self.cache.spec.device,
                f"{name or f'Request {sequence.index}'} needs {needed / 1e9:.3g} GB of KV cache for its "
                f"{sequence.max_len} tokens, and {blocks.most_bytes / 1e9:.3g} GB can be had: "
                "shorten it, or lower max_new_tokens",
            )

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def start_at(self, sequence: Sequence, num_computed: int) -> None:
        """Run a waiting sequence from this token on. The caller fills its pages up to there."""
        self.waiting.remove(sequence)
        if not (self.blocks.admit(sequence, 0, num_computed, 0) and self.blocks.reserve(sequence, num_computed)):
            raise self._too_small(sequence)
        sequence.num_computed = num_computed
        bisect.insort(self.running, sequence, key=_by_index)

    def finish(self, sequences: list[Sequence]) -> None:
        if not all(sequence.block_tables for sequence in sequences):  # One ended while it was preempted.
            self.waiting = deque(sequence for sequence in self.waiting if not sequence.finished)
        self.running = [sequence for sequence in self.running if not sequence.finished]
        for sequence in sequences:
            if not sequence.keeps_cache:
                self.blocks.free(sequence)

    def cancel(self, sequence: Sequence) -> None:
        sequence.finished = True
        self.finish([sequence])

    def fail(self, sequence: Sequence, error: HotlapError) -> None:
        if not self.policy.isolates_failures:
            raise error
        self.cancel(sequence)
        self.failures.append((sequence, error))

    def forget_cache(self) -> None:
        """For when the pages' content is lost. The running sequences compute theirs again."""
        for sequence in self.running[::-1]:
            self._preempt(sequence)
        self.blocks.start_afresh()

    def schedule(self) -> list[Span]:
        """Count the spans as computed. There are none if every sequence waits for its last token to reach the host."""
        self._restart_outdated()
        preemptions = self.num_preemptions
        step = _Step(self.policy)
        self._continue_running(step)
        if self.waiting and self.num_preemptions == preemptions:
            self._admit_waiting(step)
        self.blocks.flush_copies()
        for sequence, start, end, _, _, _ in step.spans:
            sequence.num_computed = end
            if start < sequence.prompt_len:
                self.blocks.publish(sequence, start, end)
        if self.cache.spec.recurrent:
            for span in step.spans:
                span.sequence.block_tables[-1].reverse()  # This step reads the state that the last one wrote.
        return step.spans

    def with_drafts(self, span: Span, drafts: tuple[int, ...]) -> Span:
        """For a span that was just scheduled. Nothing is preempted for drafts: without room, they are left out."""
        sequence, end = span.sequence, span.end + len(drafts)
        sequence.num_computed = span.start  # Its window must not move on before the step has run.
        has_room = self.blocks.reserve(sequence, end)
        sequence.num_computed = span.end
        return span._replace(end=end, num_logits=1 + len(drafts), drafts=drafts) if has_room else span

    def _restart_outdated(self) -> None:
        switch = self.policy.rope_switch
        if switch is None and self.policy.use_cache:
            return
        for sequence in self.running[::-1]:
            has_grown = sequence.admitted_len < len(sequence.tokens) < sequence.max_len
            if has_grown and (not self.policy.use_cache or sequence.rope_len - 1 == switch):
                self._preempt(sequence)

    def _continue_running(self, step: "_Step") -> None:
        for sequence in self.running:  # Preemption takes from the end of this list.
            length = len(sequence.tokens)
            if sequence.num_computed == length or length == sequence.max_len:
                continue
            if not step.has_room_for(sequence):
                continue
            span = self._next_span(sequence, step)
            while sequence.block_tables and not self.blocks.reserve(sequence, span.end):
                if self.policy.lockstep:
                    raise self._too_small(sequence)
                self._preempt(self.running[-1])
                self.num_preemptions += 1
            if sequence.block_tables:
                step.add(span)

    def _admit_waiting(self, step: "_Step") -> None:
        policy = self.policy
        coming = {_next_hash(sequence) for sequence in self.running if sequence.num_computed < sequence.prompt_len}
        postponed: list[Sequence] = []
        while self.waiting and step.tokens_left > 0 and len(postponed) < policy.max_rows:
            sequence = self.waiting[0]
            if not step.has_room_for(sequence) or (len(self.running) >= policy.max_rows and not policy.lockstep):
                break
            hashes = self._hashes(sequence)
            cached = self.blocks.cached_pages(sequence)
            awaits_last_token = len(sequence.tokens) == sequence.max_len
            if awaits_last_token or (cached < len(hashes) and hashes[cached] in coming):
                postponed.append(self.waiting.popleft())
                continue
            if not self._admit(sequence, cached):
                break
            bisect.insort(self.running, self.waiting.popleft(), key=_by_index)
            sequence.admitted_len = len(sequence.tokens)
            span = self._next_span(sequence, step)
            reserved = self.blocks.reserve(sequence, span.end)
            assert reserved
            step.add(span)
            coming.add(_next_hash(sequence))
        self.waiting.extendleft(reversed(postponed))

    def _admit(self, sequence: Sequence, cached_pages: int) -> bool:
        # A page for each running sequence keeps the newcomer from being preempted at once.
        spare_pages = 0 if self.policy.lockstep else len(self.running)
        if self.blocks.admit(sequence, cached_pages, self.policy.max_tokens, spare_pages):
            return True
        if not self.blocks.pages_in_use:
            self.blocks.start_afresh()
            if self.blocks.admit(sequence, 0, self.policy.max_tokens, 0):
                return True
        if self.policy.lockstep or not self.running:
            self.fail(sequence, self._too_small(sequence))
        return False

    def _next_span(self, sequence: Sequence, step: "_Step") -> Span:
        start = sequence.num_computed
        length = len(sequence.tokens)
        if start == length - 1:
            return Span(sequence, start, length, 1, sequence.rope_len)
        end = min(length, start + step.tokens_left)
        if (self.cut_after_prompt or sequence.own_prefill) and start < sequence.prompt_len:
            end = min(end, sequence.prompt_len)
        return Span(sequence, start, end, int(end == length), sequence.rope_len)

    def _preempt(self, sequence: Sequence) -> None:
        """It keeps its tokens, and computes them again when its turn comes."""
        self.running.remove(sequence)
        self.blocks.free(sequence)
        sequence.block_hashes = None
        self.waiting.appendleft(sequence)

    def _hashes(self, sequence: Sequence) -> tuple[bytes, ...]:
        if sequence.block_hashes is None:
            switch = self.policy.rope_switch
            salt = b"long" if switch is not None and sequence.rope_len > switch else b""
            salt += b" adapter %d" % sequence.adapter
            # A recurrent state is kept only for a sequence's last token, so none could start from a prefix.
            shares = sequence.shares_prefix and self.policy.use_cache and not self.cache.spec.recurrent
            prompt = sequence.tokens[: sequence.prompt_len].tobytes()
            sequence.block_hashes = block_hashes(prompt, salt) if shares else ()
        return sequence.block_hashes

    def _forecast(self, pool: PagePool) -> int:
        """The pages that the running sequences, and those that may run beside them, will take before long."""
        seats = None if self.policy.lockstep else max(1, self.policy.max_rows - len(self.running))
        sequences = [*self.running, *islice(self.waiting, seats)]
        evenly = LOOKAHEAD_BYTES // self.cache.spec.bytes_held(len(sequences) or 1)
        counted: set[bytes] = set()
        pages = 0 if pool.window is None else pages_for(min(self.policy.max_tokens, sum(map(_uncomputed, sequences))))
        for sequence in sequences:
            length = len(sequence.tokens)
            soon = min(sequence.max_len, length + max(LOOKAHEAD_TOKENS, length - sequence.prompt_len, evenly))
            whole_pages = set(self._hashes(sequence)[: (sequence.prompt_len - 1) // PAGE_SIZE])
            held = len(sequence.block_tables[0]) if sequence.block_tables else len(whole_pages & counted)
            counted |= whole_pages
            pages += max(0, self.blocks.most_pages(pool, sequence, soon, PAGE_SIZE, held))
        return pages

    def _too_small(self, sequence: Sequence) -> CacheTooSmall:
        what = "this batch" if self.policy.lockstep else f"request {sequence.index}"
        mend = "use fewer rows, or hotlap.generate, which takes turns" if self.policy.lockstep else "shorten it"
        room = f"{self.blocks.most_bytes / 1e9:.3g} GB"
        return CacheTooSmall(self.cache.spec.device, f"The KV cache of {what} does not fit in {room}: {mend}")


class _Step:
    """The spans so far, and the room that is left. A single token always fits, so no prompt holds up decoding."""

    def __init__(self, policy: Policy) -> None:
        self.spans: list[Span] = []
        self.max_rows = policy.max_rows
        self.tokens_left = policy.max_tokens
        self.entries_left = MAX_TABLE_ENTRIES

    def has_room_for(self, sequence: Sequence) -> bool:
        if len(self.spans) == self.max_rows or (self.spans and self.entries_left < len(sequence.tokens)):
            return False
        return self.tokens_left > 0 or sequence.num_computed == len(sequence.tokens) - 1

    def add(self, span: Span) -> None:
        self.spans.append(span)
        self.entries_left -= sum(map(len, span.sequence.block_tables))
        if span.end - span.start > 1:
            self.tokens_left -= span.end - span.start


def _uncomputed(sequence: Sequence) -> int:
    return len(sequence.tokens) - sequence.num_computed


def _next_hash(sequence: Sequence) -> bytes | None:
    """Of the page that it computes next. Another sequence with the same page waits for it."""
    hashes = sequence.block_hashes or ()
    index = sequence.num_computed // PAGE_SIZE
    return hashes[index] if index < len(hashes) else None
