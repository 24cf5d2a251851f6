"""The stand-in orders streams as a card does, and no further."""

import numpy as np
import pytest

from tests.backends.helpers import stand_in_only
from tests.support import missing_for

pytestmark = [
    pytest.mark.gpu,
    stand_in_only,
    pytest.mark.parametrize("backend", ["cuda"], indirect=True),
]

if not missing_for("gpu"):
    import cupy
    from cupy.cuda import runtime


@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.parametrize("default_writes", [False, True])
def test_only_a_blocking_stream_is_ordered_against_the_default(
    device, default_writes, non_blocking
):
    streams = cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=non_blocking)
    writer, reader = streams if default_writes else reversed(streams)
    block, target, arrived = device.allocate(64), device.pinned(64), []
    for turn in range(1, 41):
        runtime.memsetAsync(block.ptr, turn, 64, writer.ptr)
        device.backend.copy(target.ctypes.data, block.ptr, 64, reader)
        reader.synchronize()
        arrived.append(np.all(target == turn))
        writer.synchronize()
    assert all(arrived) != non_blocking


@pytest.mark.parametrize("call", ["deviceSynchronize", "free", "freeHost"])
def test_calls_that_wait_for_the_device_wait_for_non_blocking_streams(device, call):
    stream, target = cupy.cuda.Stream(non_blocking=True), device.pinned(64)
    for turn in range(1, 11):
        runtime.memsetAsync(target.ctypes.data, turn, 64, stream.ptr)
        if call == "free":
            runtime.free(runtime.malloc(256))
        elif call == "freeHost":
            runtime.freeHost(runtime.hostAlloc(256, 0))
        else:
            runtime.deviceSynchronize()
        assert (target == turn).all()
