"""Whose code a function or a class is."""

import functools
import sys
import sysconfig
import types
from pathlib import Path

USERS = "the user's files"
_INSTALLED = {"site-packages", "dist-packages"}
_STANDARD = sysconfig.get_path("stdlib")


def package_of(module_name: object) -> str:
    """All code that is not installed counts as one package."""
    module = sys.modules.get(str(module_name))
    return _package_of(str(module_name), getattr(module, "__file__", None) or "")


@functools.cache
def _package_of(module_name: str, file_name: str) -> str:
    package = module_name.partition(".")[0]
    file = Path(file_name)
    is_standard = package in sys.stdlib_module_names and (not file.name or file.is_relative_to(_STANDARD))
    is_installed = package in ("torch", "transformers", "hotlap") or _INSTALLED.intersection(file.parts)
    return package if is_standard or is_installed else USERS


def module_of(value: object) -> str:
    """Where it was written. A function's own `__module__` may be that of another, which it wraps."""
    if isinstance(value, types.FunctionType):
        return str(value.__globals__.get("__name__"))
    if isinstance(value, types.ModuleType):
        return value.__name__
    return str((value if isinstance(value, type) else type(value)).__module__)


def is_users(value: object) -> bool:
    return package_of(module_of(value)) == USERS
