"""Of all the calls that a model has had, the few that span their shapes."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from hotlap.graphs.calls import Form, Tensors, copies, flatten, form_from_json, form_to_json, unflatten
from hotlap.modules.record import MOST_GRAPHS, key_of
from hotlap.modules.saving import dump_tensors, restore_tensors
from hotlap.modules.workload import Call, device_of
from hotlap.tuning.saved import Archive


class Extremes:
    def __init__(self) -> None:
        self.kept: dict[Hashable, tuple[Form, list[Tensors]]] = {}
        self.spans: dict[Hashable, list[tuple[int, int]]] = {}

    def add(self, call: Call) -> bool:
        """Whether the call is of a new kind, or has a new smallest or largest size. May raise `Unsupported`."""
        tensors: list[torch.Tensor] = []
        return self._add(flatten((call.args, call.kwargs), tensors), tuple(tensors))

    def calls(self) -> list[Call]:
        return [Call(*unflatten(form, iter(tensors))) for form, each in self.kept.values() for tensors in each]

    def dump(self, archive: Archive, module: nn.Module) -> None:
        archive.data["device"] = device_of([module]).type
        archive.data["calls"] = [
            {"form": form_to_json(form), "tensors": dump_tensors(tensors, archive)}
            for form, each in self.kept.values()
            for tensors in each
        ]

    def restore(self, archive: Archive, module: nn.Module) -> None:
        entry: Any
        for entry in archive.data["calls"]:
            tensors = restore_tensors(entry["tensors"], archive, module, archive.data["device"])
            self._add(form_from_json(entry["form"]), tensors)

    def _add(self, form: Form, tensors: Tensors) -> bool:
        key, sizes = key_of(form, tensors), _sizes(tensors)
        if key not in self.kept:
            if len(self.kept) >= MOST_GRAPHS:
                return False
            self.kept[key], self.spans[key] = (form, [copies(tensors)]), [(size, size) for size in sizes]
            return True
        spans = [(min(low, size), max(high, size)) for (low, high), size in zip(self.spans[key], sizes, strict=True)]
        if spans == self.spans[key]:
            return False
        every = [*self.kept[key][1], copies(tensors)]
        ends = {[_sizes(each)[axis] for each in every].index(end) for axis, span in enumerate(spans) for end in span}
        self.kept[key], self.spans[key] = (form, [every[index] for index in sorted(ends)]), spans
        return True


def _sizes(tensors: Tensors) -> list[int]:
    return [size for tensor in tensors for size in tensor.shape]
