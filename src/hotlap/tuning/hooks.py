"""Forward hooks, which only the original code runs."""

from torch import nn

GLOBAL_HOOKS = (nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks)


def has_user_hooks(module: nn.Module) -> bool:
    """transformers leaves idle hooks of its own behind once hidden states or attentions have been asked for."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return any(getattr(hook, "__module__", None) != "transformers.utils.output_capturing" for hook in hooks)


def has_global_hooks() -> bool:
    return any(GLOBAL_HOOKS)
