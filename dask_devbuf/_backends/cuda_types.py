"""The types of the GPU libraries that need serializers, imported only when asked for."""

from __future__ import annotations

from typing import Any


def cupy_array_type() -> type:
    import cupy

    kind: type = cupy.ndarray
    return kind


def cupy_ufunc_type() -> type:
    import cupy

    kind: type = cupy.ufunc
    return kind


def cupy_sparse_types() -> tuple[type, ...]:
    from cupyx.scipy.sparse import sparray, spmatrix

    return spmatrix, sparray


def rmm_buffer_type() -> type:
    import rmm

    return rmm.DeviceBuffer


def as_rmm_buffer(frame: Any) -> Any:
    """Convert *frame* to an RMM buffer. It may be host bytes, a CuPy array or an RMM buffer."""
    import rmm

    if isinstance(frame, rmm.DeviceBuffer):
        return frame
    if isinstance(frame, bytes | bytearray | memoryview):
        return rmm.DeviceBuffer.to_device(memoryview(frame).cast("B"))
    # The copy is on the default stream, so whatever reuses the frame is ordered after it.
    return rmm.DeviceBuffer(ptr=frame.data.ptr, size=frame.nbytes)
