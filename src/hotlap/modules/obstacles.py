"""What only a module's original code can run correctly."""

from torch import nn

from hotlap.errors import Unsupported
from hotlap.guard.guard import Guard
from hotlap.tuning.attach import is_replaced
from hotlap.tuning.hooks import has_global_hooks, user_hook


def guard_of(module: nn.Module) -> Guard:
    """Raises `Unsupported` if no runner can stand in for the module as it is now."""
    guard = Guard(module)  # It comes first, so that it notices what another thread does during the checks.
    if has_global_hooks():
        raise Unsupported("forward hooks are registered for all modules")
    if any(layer.training for layer in module.modules()):
        raise Unsupported("the model is in training mode: call model.eval()")
    for path, layer in guard.layers.items():
        if is_replaced(layer, "forward"):
            raise Unsupported(f"the forward of {path or 'the model'} was replaced, as happens with offloading")
        if path and (hook := user_hook(layer)):  # The module's own hooks run around its forward, tuned or not.
            raise Unsupported(f"{path} has the forward hook {hook}: remove it to take the fast path")
    if guard.has_odd_weights:
        raise Unsupported("it has weights that are sparse, offloaded or quantised by another library")
    return guard
