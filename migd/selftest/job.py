"""A program that holds a CUDA context until its input ends.

It is run from its text and imports nothing of migd's, since the packaged migd is not on Python's search path.
"""

import ctypes
import sys

READY = "ready"


def open_context() -> str:
    """With the driver's own libcuda, so that no toolkit is needed. Gives the line to answer with."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "libcuda.so.1 is not installed"
    device, context = ctypes.c_int(), ctypes.c_void_p()
    status = (
        cuda.cuInit(0)
        or cuda.cuDeviceGet(ctypes.byref(device), 0)
        or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
    )
    return f"CUDA answered with error {status}" if status else READY


if __name__ == "__main__":
    print(READY if "--without-cuda" in sys.argv else open_context(), flush=True)
    sys.stdin.read()
