"""Each kind of slot notices each kind of change, and nothing else."""

from collections import UserDict
from types import ModuleType

import pytest

from hotlap.guard.slots import Entry, Slot, SlotCheck


class Registry(UserDict):
    __setattr__ = UserDict.__setitem__
    __delattr__ = UserDict.__delitem__

    def __init__(self):
        vars(self)["data"] = {}


@pytest.mark.parametrize("make", [lambda: ModuleType("module"), lambda: type("Kind", (), {}), Registry])
@pytest.mark.parametrize(
    "change",
    [
        lambda holder: setattr(holder, "present", [1]),  # equal, but another object
        lambda holder: setattr(holder, "absent", None),
        lambda holder: delattr(holder, "present"),
    ],
)
def test_only_a_change_of_a_watched_name_counts(make, change):
    holder = make()
    holder.present = [1]
    namespace = holder if isinstance(holder, Registry) else vars(holder)
    entries = [Entry(namespace, name) for name in ("present", "absent")]
    slots = [Slot(entry.name, entry, entry(), True) for entry in entries]
    check = SlotCheck(slots)
    assert check.holds()
    holder.other = 1
    assert check.holds()
    change(holder)
    assert not check.holds()
    assert not check.holds()  # A failed check does not make the change the new normal.
    assert not SlotCheck(slots).holds()  # Nor does a change between reading a slot and building the check.
