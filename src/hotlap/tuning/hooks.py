"""Forward hooks, which only the original code runs."""

from collections.abc import Callable

from torch import nn

from hotlap.torch_compat import GLOBAL_HOOKS, hooks_of


def user_hook(module: nn.Module, unless: Callable[[object], bool] = lambda _: False) -> str | None:
    """The name of one. transformers leaves idle hooks of its own behind once hidden states have been asked for."""
    for hooks in hooks_of(module):
        for hook in hooks.values():
            if getattr(hook, "__module__", None) != "transformers.utils.output_capturing" and not unless(hook):
                return str(getattr(hook, "__name__", type(hook).__name__))
    return None


def has_global_hooks() -> bool:
    return any(GLOBAL_HOOKS)
