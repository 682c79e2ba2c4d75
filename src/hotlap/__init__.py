"""Tunes PyTorch inference to the hardware's limit, and proves that the answers did not change."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hotlap.errors import HotlapError

if TYPE_CHECKING:
    from hotlap.api import from_pretrained, generate, inspect, load, report, save, tune, untune
    from hotlap.gpus.claim import claim

__all__ = ["HotlapError", "claim", "from_pretrained", "generate", "inspect", "load", "report", "save", "tune", "untune"]

# Loaded on first use, so that the commands that need no torch never import it.
_HOMES = dict.fromkeys(__all__, "hotlap.api") | {"claim": "hotlap.gpus.claim"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hotlap' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
