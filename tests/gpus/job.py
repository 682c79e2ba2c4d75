"""A CUDA program for the simulated driver: `job.py MIB`.

It takes that much of every visible card, prints one line of JSON, and stays until its input closes.
"""

import ctypes
import json
import os
import sys


def use_cards(mib):
    """The indices, as nvidia-smi has them, of the cards that it really got."""
    cuda = ctypes.CDLL("libcuda.so.1")
    count, device, context, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p(), ctypes.c_uint64()
    assert cuda.cuInit(0) == 0
    assert cuda.cuDeviceGetCount(ctypes.byref(count)) == 0
    cards = []
    for ordinal in range(count.value):
        assert cuda.cuDeviceGet(ctypes.byref(device), ordinal) == 0
        assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device) == 0
        assert cuda.cuCtxSetCurrent(context) == 0
        assert cuda.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(mib * 2**20)) == 0
        cards.append(device.value)
    return cards


if __name__ == "__main__":
    print(json.dumps({"cards": use_cards(int(sys.argv[1])), "visible": os.environ["CUDA_VISIBLE_DEVICES"]}), flush=True)
    sys.stdin.read()
