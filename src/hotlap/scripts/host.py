"""Tells a listener before each outermost call of a module or of `generate`."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import nn

from hotlap.modules.workload import Call
from hotlap.tuning.attach import this_thread

GENERATING_METHODS = ("generate", "generate_batch")


class Listener(Protocol):
    def before_call(self, module: nn.Module, call: Call) -> None: ...

    def before_generate(self, model: Any, method: str, call: Call) -> Callable[..., Any] | None:
        """May return what to call instead."""


class _Depth(threading.local):
    in_module = False
    in_generate = False


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    depth, stack, patched = _Depth(), contextlib.ExitStack(), set()
    call_module = nn.Module.__call__

    def patch(owner: type, name: str, replacement: Callable[..., Any]) -> None:
        stack.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, replacement)

    def module_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or depth.in_module or this_thread.tuning:
            return call_module(module, *args, **kwargs)
        depth.in_module = True
        try:
            if not depth.in_generate:
                listener.before_call(module, Call(args, kwargs))
            return call_module(module, *args, **kwargs)
        finally:
            depth.in_module = False

    def announced(stock: Callable[..., Any], method: str) -> Callable[..., Any]:
        @functools.wraps(stock)
        def generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            if depth.in_generate or this_thread.tuning or model.config.is_encoder_decoder:
                return stock(model, *args, **kwargs)
            depth.in_generate = True
            try:
                instead = listener.before_generate(model, method, Call(args, kwargs))
                return instead(*args, **kwargs) if instead else stock(model, *args, **kwargs)
            finally:
                depth.in_generate = False

        return generate

    def patch_generate(*_: object) -> None:
        """Runs whenever a model is put together. transformers is the script's to import, after it has set it up."""
        mixin = getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", None)
        if mixin is None or mixin in patched:
            return
        patched.add(mixin)
        for method in GENERATING_METHODS:
            owner = next(base for base in mixin.__mro__ if method in vars(base))
            patch(owner, method, announced(getattr(owner, method), method))

    with stack, nn.modules.module.register_module_module_registration_hook(patch_generate):
        patch(nn.Module, "__call__", module_call)
        patch_generate()
        yield
