"""Queries NVIDIA's driver. This file also runs as a script, so it imports only ctypes."""

import ctypes


def ask() -> tuple[int, ...]:
    """The driver's version and the number of GPUs; an empty tuple if there is no driver."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return ()
    version, count = ctypes.c_int(), ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    if library.cuInit(0) == 0:
        library.cuDeviceGetCount(ctypes.byref(count))
    return version.value, count.value


if __name__ == "__main__":
    print(*ask())
