"""The stand-in's counting mode. Each scenario runs in a process of its own."""

import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from distributed import wait

from tests.backends import stand_in
from tests.backends.helpers import Device
from tests.backends.stand_in import calls
from tests.clusters import cluster_client
from tests.support import MiB, need

pytestmark = pytest.mark.slow

GiB = 2**30
CHUNK = 128 * MiB


def taken(*fields):
    return [tuple(getattr(call, field) for field in fields) for call in calls.take()]


def large_work_is_logged_and_not_done():
    import cupy
    from cupy.cuda import runtime

    assert runtime.memGetInfo() == (80 * GiB, 80 * GiB)
    before = psutil.Process().memory_info().rss
    device, pinned = runtime.malloc(70 * GiB), runtime.hostAlloc(8 * GiB, 0)
    assert runtime.memGetInfo()[0] == 10 * GiB
    assert taken("name", "nbytes") == [("malloc", 70 * GiB), ("pin", 8 * GiB)]

    stream, pageable, kind = cupy.cuda.Stream(), np.empty(CHUNK, "u1"), runtime.memcpyDefault
    runtime.memsetAsync(device, 1, GiB, stream.ptr)
    runtime.memcpyAsync(pinned, device, GiB, kind, stream.ptr)
    runtime.memcpyAsync(pageable.ctypes.data, device, CHUNK, kind, stream.ptr)
    runtime.memcpy2DAsync(device, 2 * MiB, pinned, MiB, MiB, 128, kind, stream.ptr)
    runtime.memcpy(device, pinned, CHUNK, kind)
    assert taken("name", "nbytes", "source", "target", "blocking", "stream") == [
        ("memset", GiB, None, "device", False, stream.ptr),
        ("copy", GiB, "device", "pinned", False, stream.ptr),
        ("copy", CHUNK, "device", "pageable", True, stream.ptr),
        ("copy", CHUNK, "pinned", "device", False, stream.ptr),
        ("copy", CHUNK, "pinned", "device", True, 0),
    ]

    array = cupy.empty(GiB, "f4")
    cupy.add(array, array, out=array)
    made, launch = calls.take()
    assert (made.name, made.nbytes) == ("malloc", 4 * GiB)
    assert launch.name == "launch" and launch.kernel.startswith("cupy_add")

    runtime.deviceSynchronize()
    assert psutil.Process().memory_info().rss - before < CHUNK / 2
    runtime.free(device)
    runtime.freeHost(pinned)
    assert taken("name", "nbytes") == [("device_sync", 0), ("free", 70 * GiB), ("unpin", 8 * GiB)]
    assert calls.take() == []


def small_copies_arrive_and_waits_name_their_thread():
    import cupy
    from cuda.core import Device as CoreDevice

    device, values = Device("cuda"), np.arange(MiB // 8)
    assert np.array_equal(device.upload(values).get(), values)
    assert taken("name", "nbytes").count(("copy", MiB)) == 2

    async def on_loop():
        CoreDevice(0).sync()

    asyncio.run(on_loop())
    cupy.cuda.Stream.null.synchronize()
    with ThreadPoolExecutor(1, "other") as other:
        other.submit(device.finish).result()
        there = other.submit(threading.get_ident).result()
    here = threading.get_ident()
    assert taken("name", "thread", "thread_name", "on_loop", "blocking") == [
        ("device_sync", here, "MainThread", True, True),
        ("stream_sync", here, "MainThread", False, True),
        ("event_sync", there, "other_0", False, True),
    ]


def chunk():
    import cupy

    return cupy.ones(CHUNK, "u1")


def workers_inherit_it_and_ucx_moves_no_large_frame():
    options = {"CUDA_VISIBLE_DEVICES": "0", "pool_limit": "30 GiB"}
    with cluster_client("cuda", protocol="ucx", route="direct", **options) as client:
        first, second = sorted(client.nthreads())
        assert all(any(call.caller for call in made) for made in client.run(calls.take).values())
        source = client.submit(chunk, workers=[first])
        wait(source)
        before = client.run(lambda: psutil.Process().memory_info().rss)
        assert client.submit(len, source, workers=[second]).result() == CHUNK
        after = client.run(lambda: psutil.Process().memory_info().rss)
        made = client.run(calls.take)
    assert after[second] - before[second] < CHUNK / 2
    assert [call.on_loop for call in made[first] if call.name == "launch"] == [False]
    for worker, name in (first, "send"), (second, "receive"):
        assert sum(call.nbytes for call in made[worker] if call.name == name) == CHUNK


def a_pack_takes_one_launch_to_make_and_one_to_take_apart():
    import cupy

    from dask_devbuf.array._pieces import assemble, pack_pieces

    rows = [((start, start + 100), (0, 9000)) for start in range(0, 4000, 100)]
    chunks, dtype = [cupy.empty((100, 9000)) for _ in rows], np.dtype(float)
    calls.take()
    pack = pack_pieces(dtype, [(box, (box[0], (3000, 6000))) for box in rows], *chunks)
    assemble(((0, 4000), (4000, 5000)), dtype, (), pack)
    made = calls.take()
    assert [call.kernel for call in made if call.name == "launch"] == ["devbuf_kernel"] * 2
    # These are the two tables.
    assert [call.nbytes < 2**13 for call in made if call.name == "copy"] == [True] * 2


@pytest.mark.parametrize(
    "scenario",
    [
        large_work_is_logged_and_not_done,
        small_copies_arrive_and_waits_name_their_thread,
        a_pack_takes_one_launch_to_make_and_one_to_take_apart,
        pytest.param(workers_inherit_it_and_ucx_moves_no_large_frame, marks=pytest.mark.ucx),
    ],
)
def test_counting_mode(scenario):
    need("rapids", stand_in.problem())
    script = f"import {__name__} as scenarios; scenarios.{scenario.__name__}()"
    options = ["--counting", "--device-size=80GiB"]
    done = subprocess.run(
        [sys.executable, "-m", stand_in.__name__, *options, "-c", script],
        cwd=stand_in.HERE.parents[2],
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_there_is_no_empty_log_to_pass_on_outside_counting_mode(monkeypatch):
    monkeypatch.delenv(stand_in.COUNTING_VARIABLE, raising=False)
    with pytest.raises(RuntimeError, match="counting mode"):
        calls.take()
