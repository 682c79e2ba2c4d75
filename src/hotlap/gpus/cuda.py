"""This process's own use of CUDA: whether it has begun, and the variables that steer it."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager


def is_initialised() -> bool:
    """Whether anything here (torch, JAX, CuPy) has started CUDA, which reads its variables only once."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return cuda.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0  # else CUDA_ERROR_NOT_INITIALIZED


@contextmanager
def exported(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
