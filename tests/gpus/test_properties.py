"""The parsers and the allotment, on generated input."""

import json
from contextlib import suppress
from dataclasses import fields

from hypothesis import given, settings
from hypothesis import strategies as st

from hotlap.errors import HotlapError
from hotlap.gpus.nvml import Card
from hotlap.gpus.plan import allot
from hotlap.gpus.queue import Entry
from hotlap.gpus.record import Phase, Record, dump, parse
from hotlap.gpus.scene import Scene
from hotlap.gpus.text import parse_duration, parse_size, plain

quick = settings(derandomize=True, deadline=None, database=None, max_examples=150)

CARDS = [Card(index, str(index), total=2**36) for index in range(8)]
RECORD = Record(1, 2.0, 3, 4, "train", 2, ("0", "1"), 100, 0.5, Phase.READY, ("1",))
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=4,
)


def entry(place, count, eligible=range(8), phase=Phase.WAITING, suspended=False):
    record = Record(place, 0, 1, 0, "", count, tuple(map(str, eligible)), 100, 0.5, phase)
    return Entry(str(place), 0, record, suspended)


def due_to(waiters, free):
    due = allot(Scene([CARDS[index] for index in sorted(free)], waiters, {}, {}), lambda one, other: abs(one - other))
    return [{card.index for card in due.get(waiter.name, [])} for waiter in waiters]


@quick
@given(st.integers(0, 10**6))
def test_units_mean_what_they_say(number):
    assert parse_size("size", f"{number}MiB") == number * 2**20
    assert parse_size("size", f" {number}.5 gb") == number * 10**9 + 5 * 10**8
    assert parse_duration("time", f"{number}h") == parse_duration("time", str(number * 3600)) == number * 3600


@quick
@given(st.text() | st.text("0123456789.-e mGiBhs") | st.floats() | st.integers(-(10**9), 10**9) | st.none())
def test_any_amount_is_refused_clearly_or_is_finite_and_not_negative(value):
    for parser in (parse_size, parse_duration):
        with suppress(HotlapError):
            assert 0 <= parser("option", value) < float("inf")


@quick
@given(st.text(st.characters()), st.integers(4, 60))
def test_plain_text_is_short_and_printable(text, limit):
    shown = plain(text, limit)
    assert shown.isprintable()
    assert len(shown) <= limit
    assert shown == text or not text.isprintable() or len(text) > limit


@quick
@given(st.sampled_from(["version", *(field.name for field in fields(Record))]), json_values)
def test_a_damaged_record_is_ignored_or_has_sound_types(key, value):
    assert parse(dump(RECORD)) == RECORD
    record = parse(json.dumps(json.loads(dump(RECORD)) | {key: value}).encode())
    if record is not None:
        assert record.count + record.pid + record.arrived + record.born + record.since + record.interval > 0
        assert "".join([record.command, *record.cards, *record.eligible]) != ""
        assert parse(dump(record)) == record


@quick
@given(st.binary() | json_values.map(lambda value: json.dumps(value).encode()))
def test_junk_is_no_record(content):
    assert parse(content) is None


@quick
@given(
    st.sets(st.integers(0, 7)),
    st.lists(st.tuples(st.integers(1, 5), st.sets(st.integers(0, 7)), st.booleans()), max_size=6),
)
def test_each_waiter_gets_all_that_it_can_use_of_what_the_earlier_ones_left(free, wishes):
    waiters = [entry(place, count, cards, suspended=stopped) for place, (count, cards, stopped) in enumerate(wishes)]
    left = set(free)
    for share, (count, cards, stopped) in zip(due_to(waiters, free), wishes, strict=True):
        assert share <= left & cards
        assert len(share) == (0 if stopped else min(count, len(left & cards)))
        left -= share


def test_what_a_paused_waiter_let_go_is_only_for_requests_that_can_start():
    waiters = [entry(0, 4, phase=Phase.PAUSED), entry(1, 4), entry(2, 2)]
    assert due_to(waiters, free={0, 1, 2}) == [set(), set(), {0, 1}]
    assert due_to(waiters, free={0, 1, 2, 3}) == [{0, 1, 2, 3}, set(), set()]
