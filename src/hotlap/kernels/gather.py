"""Turns pages into a rectangle, for an attention that cannot read them."""

import torch
import triton
import triton.language as tl

from hotlap.kernels.paged import cache_pointers

COLUMNS = 16


@triton.jit
def _append_and_gather(
    NEW, POOL, OUT, slot, column, columns, HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_D: tl.constexpr,
    PAGE: tl.constexpr,
):  # fmt: skip
    unit = tl.program_id(0).to(tl.int64)
    d = tl.arange(0, BLOCK_D)[None, :]
    at = ((slot // PAGE * HEADS + unit % HEADS) * PAGE + slot % PAGE) * SIZE + d
    is_new = (column == columns - 1) & (d < SIZE)
    old = tl.load(POOL + at, (column < columns - 1) & (d < SIZE), 0.0)
    entry = tl.where(is_new, tl.load(NEW + unit * SIZE + d, d < SIZE, 0.0), old)
    tl.store(POOL + at, entry, is_new & (slot >= PAGE))
    tl.store(OUT + (unit * columns + column) * SIZE + d, entry, (column < columns) & (d < SIZE))


@triton.jit(do_not_specialize=["columns"])
def _gather(
    NEW_KEYS, NEW_VALUES, ADDRESSES, SLOTS, KEYS, VALUES, columns,
    HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, KEY_BLOCK: tl.constexpr, VALUE_SIZE: tl.constexpr,
    VALUE_BLOCK: tl.constexpr, PAGE: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    slot = tl.load(SLOTS + tl.program_id(0) // HEADS * columns + column, column < columns, 0)
    key_pool, value_pool = cache_pointers(ADDRESSES, NEW_KEYS)
    _append_and_gather(NEW_KEYS, key_pool, KEYS, slot, column, columns, HEADS, KEY_SIZE, KEY_BLOCK, PAGE)
    _append_and_gather(NEW_VALUES, value_pool, VALUES, slot, column, columns, HEADS, VALUE_SIZE, VALUE_BLOCK, PAGE)


@torch.library.custom_op("hotlap::append_and_gather", mutates_args=())
def append_and_gather(
    new_keys: torch.Tensor, new_values: torch.Tensor, addresses: torch.Tensor, slots: torch.Tensor, page_size: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the entries [rows, heads, columns, size] in `slots` [rows, columns], and store the last column's.

    Those are the new ones [rows, heads, 1, size]. Nothing is stored in the null page. A compiler sees no write here,
    because the cache is reached by its `addresses`; that is safe, since nothing else in a step reads this layer's.
    """
    keys, values = _rectangles(new_keys, new_values, addresses, slots, page_size)
    rows, heads, columns, key_size = keys.shape
    value_size = values.shape[3]
    assert new_keys.shape[:3] == new_values.shape[:3] == (rows, heads, 1) and new_keys.dtype == new_values.dtype
    _gather[rows * heads, triton.cdiv(columns, COLUMNS)](
        new_keys.contiguous(), new_values.contiguous(), addresses, slots.contiguous(), keys, values, columns,
        heads, key_size, triton.next_power_of_2(key_size), value_size, triton.next_power_of_2(value_size),
        page_size, COLUMNS,
    )  # fmt: skip
    return keys, values


@append_and_gather.register_fake
def _rectangles(
    new_keys: torch.Tensor, new_values: torch.Tensor, addresses: torch.Tensor, slots: torch.Tensor, page_size: int
) -> tuple[torch.Tensor, torch.Tensor]:
    keys, values = (new.new_empty(*new.shape[:2], slots.shape[1], new.shape[3]) for new in (new_keys, new_values))
    return keys, values
