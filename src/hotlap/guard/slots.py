"""Names in classes, modules, registries and closures, and whether they still have their values."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

from hotlap.torch_compat import dict_version

ABSENT = object()


@dataclass(frozen=True, slots=True)
class Entry:
    """Reads one name of a namespace."""

    namespace: Mapping[str, Any]
    name: str

    def __call__(self) -> Any:
        return self.namespace.get(self.name, ABSENT)


class Slot(NamedTuple):
    label: str
    read: Callable[[], Any]
    value: Any
    is_code: bool

    def holds(self) -> bool:
        return self.read() is self.value


class SlotCheck:
    """It runs in every call, with cold caches, so it touches as few objects as it can."""

    def __init__(self, slots: Iterable[Slot]) -> None:
        dicts: dict[int, Any] = {}
        in_dicts: dict[int, list[Slot]] = defaultdict(list)
        absent: list[Entry] = []
        present: list[Entry] = []
        self._members: list[Any] = []
        others: list[Slot] = []
        for slot in slots:
            entry = slot.read
            if not isinstance(entry, Entry) or type(entry.namespace) not in (dict, MappingProxyType):
                others.append(slot)
            elif type(entry.namespace) is dict:
                dicts[id(entry.namespace)] = entry.namespace
                in_dicts[id(entry.namespace)].append(slot)
            elif slot.value is ABSENT:  # A class's namespace has no version number.
                absent.append(entry)
            else:
                present.append(entry)
                self._members.append(slot.value)
        self._dicts = list(dicts.values())
        self._in_dicts = list(in_dicts.values())
        self._versions: Sequence[int | None] = [None] * len(dicts)  # at which their slots were last seen to hold
        self._absent = _columns(absent)
        self._present = _columns(present)
        self._readers = [slot.read for slot in others]
        self._values = [slot.value for slot in others]

    def holds(self) -> bool:
        return (
            self._dicts_hold()
            and not any(map(operator.contains, *self._absent))
            and self._members_hold()
            and all(map(operator.is_, map(operator.call, self._readers), self._values))
        )

    def _dicts_hold(self) -> bool:
        """A module's version also moves when one of its other names is assigned."""
        versions = list(map(dict_version, self._dicts))
        if versions == self._versions:
            return True
        for slots, now, before in zip(self._in_dicts, versions, self._versions, strict=True):
            if now != before and not all(map(Slot.holds, slots)):
                return False
        self._versions = versions
        return True

    def _members_hold(self) -> bool:
        try:
            return all(map(operator.is_, map(operator.getitem, *self._present), self._members))
        except KeyError:
            return False


def _columns(entries: list[Entry]) -> tuple[list[Any], list[str]]:
    return [entry.namespace for entry in entries], [entry.name for entry in entries]
