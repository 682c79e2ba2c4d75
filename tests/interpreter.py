"""Cuts the time that Triton's interpreter takes, by leaving out work that has no effect or was done before."""

import dataclasses
import functools
import inspect

import triton.language as tl
from triton.runtime import interpreter

from tests.interpreter_replay import REPLAYED, replayed


def speed_up():
    builder, patch_language = interpreter.interpreter_builder, interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    patched = {}

    def patch_once(function):
        """Triton does this again for every call of a helper, although it holds until the launch ends."""
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
        return patched[function.__module__]

    def launch_afresh(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
    interpreter._patch_builtin = _patch_builtins
    _remember_types()
    # Outside debug mode, the results of these checks are thrown away.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_builtins(package, builder, scope):
    for name, builtin in _interpreted_builtins(package):
        scope.set_attr(package, name, builtin)


@functools.cache
def _interpreted_builtins(package):
    """Triton searches the package for them at every launch."""

    def plain(builtin):
        return lambda *args, **kwargs: builtin(*args, **kwargs | {"_semantic": interpreter.interpreter_semantic})

    found = inspect.getmembers(package, tl.core.is_builtin)
    return [(name, (replayed if name in REPLAYED else plain)(builtin)) for name, builtin in found]


def _remember_types():
    """Every operation describes its result's type and shape anew."""
    make_type, make_tensor, numpy_type = tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype
    types, tensors, numpy_types = {}, {}, {}

    def block_type(self, element_ty, shape):
        key = element_ty.name, *(getattr(size, "value", size) for size in getattr(shape, "values", shape))
        if key not in types:
            make_type(self, element_ty, shape)
            types[key] = dict(vars(self))
        vars(self).update(types[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle)

    def get_np_dtype(dtype):
        if dtype.name not in numpy_types:
            numpy_types[dtype.name] = numpy_type(dtype)
        return numpy_types[dtype.name]

    tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype = block_type, tensor, get_np_dtype
