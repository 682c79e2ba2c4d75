"""The program that holds one card: `holder.py BYTES WAITER_PID`, with that card alone visible.

It runs as a bare script, to start quickly. It prints "held", or why not, and ends when its waiter
dies or is suspended. Ending is how it lets go, of the memory and of the card's lock that it inherited.
"""

import ctypes
import os
import select
import sys

_INTEGRATED = 18  # CU_DEVICE_ATTRIBUTE_INTEGRATED


def allocate(amount: int) -> None:
    cuda = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if code := getattr(cuda, name)(*arguments):
            text = ctypes.c_char_p()
            cuda.cuGetErrorName(code, ctypes.byref(text))
            raise OSError(f"{name} gave {text.value.decode() if text.value else code}")

    device, integrated, context, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p(), ctypes.c_uint64()
    call("cuInit", 0)
    call("cuDeviceGet", ctypes.byref(device), 0)
    call("cuDeviceGetAttribute", ctypes.byref(integrated), _INTEGRATED, device)
    if integrated.value:
        raise OSError("its memory is the machine's own (unified memory)")
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    call("cuCtxSetCurrent", context)
    call("cuMemAlloc_v2", ctypes.byref(memory), ctypes.c_size_t(amount))


def is_awake(waiter: int) -> bool:
    try:
        with open(f"/proc/{waiter}/stat", "rb") as file:  # noqa: PTH123 (pathlib would double the start-up)
            return os.getppid() == waiter and file.read().rpartition(b")")[2].split()[0] not in b"Tt"
    except (OSError, IndexError):
        return False


def main(amount: int, waiter: int) -> None:
    ctypes.CDLL(None).prctl(15, sys.orig_argv[0].encode(), 0, 0, 0)  # PR_SET_NAME, for top
    try:
        allocate(amount)
    except OSError as error:
        print(error, flush=True)
        return
    print("held", flush=True)
    # Nothing is ever written to standard input: it becomes readable when the waiter's end closes.
    while is_awake(waiter) and not select.select([sys.stdin], [], [], 0.5)[0]:
        pass


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
