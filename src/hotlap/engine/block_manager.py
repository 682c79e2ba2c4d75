"""Gives pages to sequences, shares those of a common prefix, and takes back those that a window has passed."""

import functools
import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Callable

import torch

from hotlap.engine.kv_cache import NULL_PAGE, PAGE_SIZE, KVCache, pages_for
from hotlap.engine.sequence import Sequence

LEAST_GROWTH = 1.125


@functools.lru_cache(maxsize=1)  # The samples of one prompt come in a row.
def block_hashes(prompt: bytes, salt: bytes) -> tuple[bytes, ...]:
    """One for each page, of all the tokens up to its end. The last page may be partly filled."""
    hashes = [salt]
    for start in range(0, len(prompt), 4 * PAGE_SIZE):
        hashes.append(hashlib.blake2b(hashes[-1] + prompt[start : start + 4 * PAGE_SIZE], digest_size=20).digest())
    return tuple(hashes[1:])


class PagePool:
    """The pages of one group of layers. A page of a prompt that nobody uses is kept until its room is needed."""

    grows_with_text = True

    def __init__(self, window: int | None) -> None:
        self.window = window
        self.refs: dict[int, int] = {}  # of the pages in use
        self.free: list[int] = []
        self.untouched = NULL_PAGE + 1  # From here on no page has been given out.
        self.by_hash: dict[bytes, int] = {}
        self.hash_of: dict[int, bytes] = {}
        self.evictable: OrderedDict[int, None] = OrderedDict()  # the one that was let go first comes first
        self.copies: list[tuple[int, int]] = []

    def missing(self, tokens: int, held: int) -> int:
        """The pages that a sequence of this length needs beside the `held` ones."""
        return pages_for(tokens) - held

    def first_needed(self, sequence: Sequence, position: int) -> int:
        """The first of its pages that the token at `position` reads."""
        if self.window is None or sequence.keeps_cache:
            return 0
        return max(0, position + 1 - self.window) // PAGE_SIZE

    def take(self, num_pages: int) -> int:
        if self.free:
            page = self.free.pop()
        elif self.untouched < num_pages:
            page = self.untouched
            self.untouched += 1
        else:
            page = self.evictable.popitem(last=False)[0]
            del self.by_hash[self.hash_of.pop(page)]
        self.refs[page] = 1
        return page

    def share(self, page: int) -> int:
        self.evictable.pop(page, None)
        self.refs[page] = self.refs.get(page, 0) + 1
        return page

    def let_go(self, table: "array[int]", end: int) -> None:
        """Of the pages before `end`. It goes backwards, so that the start of a prompt is evicted last."""
        for index in reversed(range(end)):
            page = table[index]
            if page == NULL_PAGE:
                return
            table[index] = NULL_PAGE
            self.refs[page] -= 1
            if not self.refs[page]:
                del self.refs[page]
                if page in self.hash_of:
                    self.evictable[page] = None
                else:
                    self.free.append(page)


class StatePool(PagePool):
    """The recurrent layers' pages, of which a sequence takes two at once."""

    grows_with_text = False

    def missing(self, tokens: int, held: int) -> int:
        return 0 if held else 2


class BlockManager:
    """It lasts for one call, and so does what it knows about prefixes: the weights may change between calls."""

    def __init__(self, cache: KVCache, forecast: Callable[[PagePool], int]) -> None:
        """`forecast` tells how many more pages a group will soon need, so that the pool seldom has to move."""
        self.cache = cache
        self.forecast = forecast
        self.pools = self._empty_pools()

    @functools.cached_property
    def most_bytes(self) -> int:
        return self.cache.most_bytes()

    @property
    def pages_in_use(self) -> int:
        return sum(len(pool.refs) for pool in self.pools)

    def cached_pages(self, sequence: Sequence) -> int:
        """How many of its prompt's pages need not be computed again."""
        hashes = sequence.block_hashes or ()
        for count in range(len(hashes), 0, -1):
            position = self._resumes_at(sequence, count)
            needed = ((pool, range(count - 1, pool.first_needed(sequence, position) - 1, -1)) for pool in self.pools)
            if all(hashes[index] in pool.by_hash for pool, indices in needed for index in indices):
                return count
        return 0

    def admit(self, sequence: Sequence, cached_pages: int, chunk: int, spare_pages: int) -> bool:
        """Start it on the cached pages, if there is room for the rest of its tokens and `spare_pages` more."""
        hashes = sequence.block_hashes or ()
        start = self._resumes_at(sequence, cached_pages)
        whole = start // PAGE_SIZE
        for pool in self.pools:
            first = pool.first_needed(sequence, start)
            shared = [pool.share(pool.by_hash[key]) for key in hashes[first:whole]]
            sequence.block_tables.append(array("i", [NULL_PAGE] * first + shared))
        length = len(sequence.tokens)
        needs = [
            self.most_pages(pool, sequence, length, chunk, whole) + spare_pages * pool.grows_with_text
            for pool in self.pools
        ]
        if not self._make_room(needs):
            self.free(sequence)
            return False
        if start % PAGE_SIZE:  # It will write to this page, so it needs its own copy.
            for group, pool in enumerate(self.pools):
                source = pool.by_hash[hashes[whole]]
                sequence.block_tables[group].append(pool.take(self.cache.num_pages[group]))
                pool.copies.append((source, sequence.block_tables[group][-1]))
        sequence.num_computed = start
        return True

    @staticmethod
    def most_pages(pool: PagePool, sequence: Sequence, length: int, chunk: int, held: int = 0) -> int:
        """That it takes at once, beside the `held` ones, on its way to `length` in steps of `chunk` tokens."""
        pages = pool.missing(length, held)
        if pool.window is None or sequence.keeps_cache:
            return pages
        return min(pages, pages_for(pool.window + chunk) + 1)

    def reserve(self, sequence: Sequence, end: int) -> bool:
        """Give it pages for its tokens up to `end`, if there is room."""
        if pages_for(end) <= len(sequence.block_tables[0]):
            return True
        needs = []
        for pool, table in zip(self.pools, sequence.block_tables, strict=True):
            pool.let_go(table, pool.first_needed(sequence, sequence.num_computed))
            needs.append(pool.missing(end, len(table)))
        if not self._make_room(needs):
            return False
        for group, (pool, table) in enumerate(zip(self.pools, sequence.block_tables, strict=True)):
            table.extend([pool.take(self.cache.num_pages[group]) for _ in range(needs[group])])
        return True

    def publish(self, sequence: Sequence, start: int, end: int) -> None:
        """Offer to later steps the pages of its prompt that the tokens from `start` to `end` complete."""
        hashes = sequence.block_hashes or ()
        last = len(hashes) if end >= sequence.prompt_len else min(len(hashes), end // PAGE_SIZE)
        for pool, table in zip(self.pools, sequence.block_tables, strict=True):
            for index in range(start // PAGE_SIZE, last):
                if hashes[index] not in pool.by_hash:
                    pool.by_hash[hashes[index]] = table[index]
                    pool.hash_of[table[index]] = hashes[index]

    def free(self, sequence: Sequence) -> None:
        for pool, table in zip(self.pools, sequence.block_tables, strict=False):
            pool.let_go(table, len(table))
        sequence.block_tables = []
        sequence.num_computed = 0

    def flush_copies(self) -> None:
        for group, pool in enumerate(self.pools):
            if pool.copies:
                self.cache.copy_pages(group, pool.copies)
                pool.copies = []

    def start_afresh(self) -> None:
        """With no page in use, give the memory back: it may be in a group that needs it less than another."""
        assert not self.pages_in_use
        self.cache.release()
        self.pools = self._empty_pools()

    def _empty_pools(self) -> list[PagePool]:
        pools = [PagePool(window) for window in self.cache.windows]
        return [*pools, StatePool(None)] if self.cache.spec.recurrent else pools

    @staticmethod
    def _resumes_at(sequence: Sequence, cached_pages: int) -> int:
        """Its last token is always computed, for the logits."""
        return min(cached_pages * PAGE_SIZE, sequence.prompt_len, len(sequence.tokens) - 1)

    def _make_room(self, needs: list[int]) -> bool:
        cache = self.cache
        least = [1 + len(pool.refs) + need for pool, need in zip(self.pools, needs, strict=True)]
        if all(need <= pages for need, pages in zip(least, cache.num_pages, strict=True)):
            return True
        least = list(map(max, least, cache.num_pages))
        spare = self.most_bytes - self._bytes(least)
        if spare < 0:
            return False
        wishes = [
            self._wanted(pool, pages, need) - need
            for pool, pages, need in zip(self.pools, cache.num_pages, least, strict=True)
        ]
        granted = min(1.0, spare / max(1, self._bytes(wishes)))
        try:
            for group, (need, wish) in enumerate(zip(least, wishes, strict=True)):
                if (pages := need + int(wish * granted)) > cache.num_pages[group]:
                    cache.grow(group, pages)
        except torch.OutOfMemoryError:  # Someone else took the memory, or it is in pieces. Ask for half as much.
            self.most_bytes = (cache.nbytes + self._bytes(least) + int(self._bytes(wishes) * granted)) // 2
        else:
            return True
        return self._make_room(needs)

    def _wanted(self, pool: PagePool, pages: int, need: int) -> int:
        growth = LEAST_GROWTH if pool.grows_with_text or need > pages else 1
        return max(1 + len(pool.refs) + self.forecast(pool), int(pages * growth), need)

    def _bytes(self, num_pages: list[int]) -> int:
        return sum(pages * size for pages, size in zip(num_pages, self.cache.page_bytes, strict=True))
