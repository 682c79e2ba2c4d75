"""What a file is answered with, as plain data."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from hotlap.bench.spec import ModelSpec
from hotlap.serve.recipe import Recipe


@dataclass(frozen=True)
class Settings(Recipe):
    options: dict[str, Any] = field(default_factory=dict)  # of `hotlap.generate`, for rows without their own
    seed: int | None = None
    chat_template: bool = True

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Settings":
        return replace(cls(**data), spec=ModelSpec(**data["spec"]))

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def deciding(self) -> dict[str, Any]:
        """Those that decide the answers, by their flags' names. The device and the backends may change in a run."""
        return {
            "model_id": _located(self.spec.model_id),
            "dtype": self.spec.dtype,
            "random_weights": self.spec.random_weights,
            "adapter": _located(self.spec.adapter),
            "quantize": self.quantize,
            "no_keep_original": None if self.keep_original else True,  # An earlier record may lack it.
            "load": _located(self.load),
            "seed": self.seed,
            "no_chat_template": not self.chat_template,
            **self.options,
        }

    def differences(self, earlier: dict[str, Any]) -> list[str]:
        now = self.deciding()
        names = [name for name in now | earlier if now.get(name) != earlier.get(name)]
        return [f"--{name} was {_shown(earlier.get(name))}, and is {_shown(now.get(name))}" for name in names]


def _located(name: str | None) -> str | None:
    """A path means the same however it is typed. Any other name is the Hub's."""
    if name is None or not (path := Path(name).expanduser()).exists():
        return name
    return str(path.resolve())


def _shown(value: Any) -> str:
    if value is None or value is False:
        return "not given"
    return "given" if value is True else json.dumps(value)
