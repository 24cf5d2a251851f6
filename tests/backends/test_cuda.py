"""The CUDA backend in one process: RMM's budget, CuPy's allocator and the serializers."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import dask
import numpy as np
import pytest
from distributed.protocol import deserialize, serialize

import dask_devbuf as db
from dask_devbuf._backends import cuda_rules
from dask_devbuf._comm.parcel import Parcel
from dask_devbuf._device.scheduler import device_of
from dask_devbuf._device.thread import Effort, thread_state
from dask_devbuf._kernels.errors import CannotFuse
from dask_devbuf._kernels.launch import Runner
from dask_devbuf._worker.hooks import cupy_patches
from dask_devbuf._worker.memory.arbiter import Arbiter
from dask_devbuf._worker.memory.libraries import GpuLibraries
from tests.backends.helpers import card_only, stand_in_only
from tests.kernels.cuda.harness import Case
from tests.support import MiB, missing_for

pytestmark = pytest.mark.gpu

if not missing_for("gpu"):
    import cupy
    import rmm

    from dask_devbuf._backends.cuda_kernels import CudaTarget

LIMIT = 32 * MiB
INVALID_ARGUMENT = 1


@pytest.fixture
def scheduler():
    resource = rmm.mr.get_current_device_resource()
    with dask.config.set({"devbuf.pool-limit": LIMIT}):
        scheduler = db.DeviceScheduler(db.DeviceContext("cuda"))
    yield scheduler
    rmm.mr.set_current_device_resource(resource)
    scheduler.pool.trim()


@pytest.fixture
def install(scheduler):
    """Installs the budget, and gives what undoes that."""
    with ExitStack() as undo:

        def install(limit=LIMIT):
            device_of(scheduler).backend.install(limit)
            undo.callback(device_of(scheduler).backend.uninstall)
            undo.callback(scheduler.pool.trim)
            return undo.close

        yield install


def counted():
    """Put a resource in place that counts what is taken from the driver."""
    driver = rmm.mr.StatisticsResourceAdaptor(rmm.mr.CudaMemoryResource())
    rmm.mr.set_current_device_resource(driver)
    return lambda: driver.allocation_counts.current_bytes


def test_cupy_and_rmm_draw_on_one_budget(scheduler, install):
    install()
    held = [cupy.empty(8 * MiB, "u1"), rmm.DeviceBuffer(size=16 * MiB), cupy.empty(0)]
    assert scheduler.pool.stats().in_use == 24 * MiB
    with pytest.raises(db.OutOfDeviceMemory, match="pool_limit"):
        cupy.empty(12 * MiB, "u1")
    with pytest.raises(MemoryError):
        rmm.DeviceBuffer(size=12 * MiB)
    held.clear()
    assert scheduler.pool.stats().in_use == 0


def test_what_fits_the_limit_is_served_even_if_live_blocks_split_the_slab(scheduler, install):
    taken = counted()
    install()
    blocks = [cupy.empty(nbytes * MiB, "u1") for nbytes in (14, 4)]
    del blocks[0]
    blocks.append(cupy.empty(24 * MiB, "u1"))
    with pytest.raises(db.OutOfDeviceMemory):
        cupy.empty(8 * MiB, "u1")
    blocks.clear()
    scheduler.pool.trim()
    assert taken() == LIMIT


def test_cupys_temporaries_are_recycled(scheduler, install):
    install()
    addresses = {cupy.empty(MiB).data.ptr for _ in range(10)}
    assert (len(addresses), scheduler.pool.stats().recycled) == (1, 9)


def test_a_library_that_runs_out_gets_cached_blocks_and_then_a_spill(scheduler, install):
    install()
    results = [cupy.empty(12 * MiB, "u1") for _ in range(2)]
    pool = device_of(scheduler).pool
    pool.arbiter = arbiter = Arbiter(pool)

    def spill_one():
        return bool(results) and results.pop() is not None

    arbiter.spillers.append(SimpleNamespace(spill_one=spill_one, obstacle=None))
    results.pop()
    first = rmm.DeviceBuffer(size=16 * MiB)
    assert len(results) == 1
    second = rmm.DeviceBuffer(size=12 * MiB)
    assert not results
    assert scheduler.pool.stats().in_use == first.size + second.size


@pytest.mark.parametrize("tracked", [False, True])
def test_a_pool_that_is_there_already_is_adopted(scheduler, install, tracked):
    taken = counted()
    pool = rmm.mr.PoolMemoryResource(rmm.mr.get_current_device_resource(), 2 * LIMIT)
    rmm.mr.set_current_device_resource(rmm.mr.TrackingResourceAdaptor(pool) if tracked else pool)
    install()
    held = cupy.empty(LIMIT, "u1")
    assert taken() == 2 * held.nbytes
    with pytest.raises(MemoryError):
        rmm.DeviceBuffer(size=MiB)


def test_uninstalling_restores_both_libraries_and_gives_the_memory_back(install):
    taken = counted()
    before = cupy.cuda.get_allocator(), rmm.mr.get_current_device_resource()
    uninstall = install()
    cupy.empty(MiB)
    assert taken() == LIMIT
    uninstall()
    assert (cupy.cuda.get_allocator(), rmm.mr.get_current_device_resource()) == before
    assert taken() == 0


@pytest.mark.parametrize("library", ["cupy", "rmm"])
def test_a_pool_that_results_keep_alive_serves_the_next_plugin(scheduler, install, library):
    taken = counted()
    uninstall = install()
    result = cupy.empty(MiB, "u1") if library == "cupy" else rmm.DeviceBuffer(size=MiB)
    uninstall()
    assert device_of(scheduler).backend._budget.pooled_bytes() == LIMIT
    install()
    assert taken() == LIMIT
    del result
    uninstall()
    assert taken() == 0


@stand_in_only
def test_polling_raises_after_a_cuda_error_rather_than_spin(scheduler, monkeypatch):
    event = scheduler.submit(lambda: None)
    monkeypatch.setattr("stand_in_runtime.sticky_error", 700)
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="IllegalAddress"):
        _ = event.done


def test_a_kernels_fault_is_an_exception_and_not_an_abort():
    script = """if True:
        import cupy, pytest, dask_devbuf as db
        scheduler = db.DeviceScheduler(db.DeviceContext("cuda"))
        kernel = cupy.RawKernel('extern "C" __global__ void k() { __trap(); }', "k")
        with pytest.raises(RuntimeError):
            scheduler.submit(kernel, (1,), (1,), ()).wait()
        with pytest.raises((RuntimeError, MemoryError)):
            db.DeviceBuffer(1024, scheduler=scheduler)
        print("raised", flush=True)"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "raised" in done.stdout, done.stderr


def test_a_small_pool_that_peers_have_mapped_is_no_ceiling_afterwards(scheduler, install):
    uninstall = install()
    device_of(scheduler).backend.note_exported()
    uninstall()
    assert rmm.DeviceBuffer(size=2 * LIMIT).size == cupy.empty(2 * LIMIT, "u1").size


def test_a_large_pool_that_peers_have_mapped_serves_from_then_on(scheduler, install, caplog):
    taken, allocator = counted(), cupy.cuda.get_allocator()
    uninstall = install()
    device_of(scheduler).backend._total_bytes = LIMIT
    device_of(scheduler).backend.note_exported()
    uninstall()
    try:
        held = [cupy.empty(MiB, "u1"), rmm.DeviceBuffer(size=MiB)]
        assert taken() == LIMIT
        install(2 * LIMIT)
        assert "Restart the workers to raise pool_limit" in caplog.text
        held.append(cupy.empty(MiB, "u1"))
        assert taken() == LIMIT
        uninstall()
    finally:
        cupy.cuda.set_allocator(allocator)


def test_our_pool_is_not_put_over_another_librarys_failure_callback(scheduler, install):
    asked = []
    small = rmm.mr.LimitingResourceAdaptor(rmm.mr.CudaMemoryResource(), LIMIT // 2)
    rmm.mr.set_current_device_resource(rmm.mr.FailureCallbackResourceAdaptor(small, asked.append))
    with pytest.raises((MemoryError, RuntimeError)):
        install()
    assert not asked


def test_cupys_uploads_are_staged_within_the_staging_limit(scheduler, install):
    device = device_of(scheduler)
    device.set_limits(LIMIT, 16 * MiB)
    uninstall = install()
    for mib in (3, 5, 7, 20):
        values = np.arange(mib * MiB // 8)
        assert np.array_equal(cupy.asarray(values).get(), values)
    assert device.staging.stats().requests == 3
    assert cupy.get_default_pinned_memory_pool().n_free_blocks() == 0
    uninstall()
    assert device.staging.stats().in_use == 0


def test_pageable_memory_serves_whatever_the_driver_says_against_pinning(scheduler, monkeypatch):
    def refuse(*args):
        raise cupy.cuda.runtime.CUDARuntimeError(INVALID_ARGUMENT)

    monkeypatch.setattr(cupy.cuda.runtime, "hostAlloc", refuse)
    device, values = device_of(scheduler), np.arange(MiB)
    _, data = device.download(device.upload(values))
    assert data.tobytes() == values.tobytes() and not device.is_pinned(data)


def cache_a_plan(nbytes):
    """The stand-in has no cuFFT, and CuPy's cache needs only these two fields of a plan."""
    plan = SimpleNamespace(work_area=cupy.cuda.alloc(nbytes), gpus=None)
    cupy.fft.config.get_plan_cache()[("plan", nbytes)] = plan


def transform(nbytes):
    """A length with a large prime factor needs a work area several times its size."""
    cupy.fft.fft(cupy.ones(2**17 - 1, "c8"))


@pytest.mark.parametrize("make_plan", [cache_a_plan, pytest.param(transform, marks=card_only)])
def test_fft_plans_give_way_but_not_under_a_task_that_runs(scheduler, install, make_plan):
    install()
    libraries, pool = GpuLibraries(), device_of(scheduler).pool
    pool.arbiter = Arbiter(pool)
    pool.arbiter.last_resort = libraries.spill_one
    with ThreadPoolExecutor(1) as other, thread_state(effort=Effort.SPILL):
        other.submit(make_plan, 8 * MiB).result()
        other.submit(libraries.leave_task).result()
        other.submit(libraries.enter_task).result()
        with pytest.raises(db.OutOfDeviceMemory):
            cupy.empty(LIMIT, "u1")
        other.submit(libraries.leave_task).result()
        make_plan(4 * MiB)
        assert cupy.empty(LIMIT, "u1").nbytes == LIMIT


def test_a_kernel_that_found_no_memory_to_load_in_is_tried_again(monkeypatch):
    class Refusing:
        def load(self, binary):
            error = cupy.cuda.driver.CUDADriverError.__new__(cupy.cuda.driver.CUDADriverError)
            error.status = cuda_rules.OUT_OF_MEMORY
            raise error

    runner, x = Runner(CudaTarget(0), cupy.empty), cupy.asarray(np.arange(3.0))
    with monkeypatch.context() as patch, pytest.raises(CannotFuse, match="no memory to load"):
        patch.setattr(cupy.cuda, "Module", Refusing)
        Case(np.negative, (x,)).run(runner, cupy.asarray)
    assert Case(np.negative, (x,)).run(runner, cupy.asarray)[0].tolist() == [0, -1, -2]


def test_a_ufunc_that_has_run_works_in_another_process(scheduler):
    cupy.add(cupy.empty(1), 1)
    with ExitStack() as undo:
        cupy_patches.use(undo)
        sent = pickle.dumps(cupy.add)
    script = "import cupy, pickle, sys; print(pickle.load(sys.stdin.buffer)(cupy.zeros(1), 1))"
    assert subprocess.check_output([sys.executable, "-c", script], input=sent) == b"[1.]\n"


def test_other_libraries_see_a_buffer_after_its_pending_work(scheduler):
    buffer = db.DeviceBuffer(8, "f8", scheduler=scheduler)
    scheduler.submit(lambda: buffer.array().fill(7), writes=[buffer])
    array = cupy.asarray(buffer)
    assert (array.data.ptr, array.get().tolist()) == (buffer.ptr, [7] * 8)


def test_an_rmm_buffer_is_a_device_frame_that_stays_alive(scheduler, install):
    install()
    frame = rmm.DeviceBuffer(size=256)
    ptr, array = frame.ptr, device_of(scheduler).backend.import_frame(frame)
    del frame
    assert (array.data.ptr, array.nbytes, scheduler.pool.stats().in_use) == (ptr, 256, 256)


VIEWS = {
    "C": lambda x: x,
    "Fortran": lambda x: x.T,
    "offset": lambda x: x[1:],
    "strided": lambda x: x[::-1, ::2],
    "0-d": lambda x: x[1, 1, ...],
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("family", ["dask", "cuda", "pickle"])
def test_cupy_arrays_are_serialized_without_numba(monkeypatch, family, view):
    monkeypatch.setitem(sys.modules, "numba", None)
    values = np.arange(12.0).reshape(3, 4)
    with dask.config.set({"devbuf.route": "direct" if family == "cuda" else "staged"}):
        header, frames = serialize(view(cupy.asarray(values)), [family], on_error="raise")
        found = deserialize(header, frames)
    assert type(found) is cupy.ndarray
    assert np.array_equal(found.get(), view(values))
    on_device = any(hasattr(frame, "__cuda_array_interface__") for frame in frames)
    assert on_device == bool(family == "cuda" and found.size)


def test_the_wire_format_is_that_of_dasks_own_serializer():
    array = cupy.asarray(np.arange(6.0).reshape(2, 3)).T
    header, (frame,) = serialize(array, ["dask"], on_error="raise")
    ours, interface = header["sub-header"], array.__cuda_array_interface__
    assert ours == {key: interface[key] for key in ("shape", "typestr", "strides")}
    assert bytes(frame) == np.arange(6.0).tobytes()


def test_a_subclass_of_cupys_array_travels_as_a_plain_one():
    class Labelled(cupy.ndarray):
        pass

    array = cupy.asarray(np.arange(3.0)).view(type=Labelled)
    assert deserialize(*serialize(array, ["dask"], on_error="raise")).tolist() == [0, 1, 2]


@pytest.mark.parametrize("dtype", ["M8[s]", "S3", "i4,f8"])
def test_strided_views_travel_in_dtypes_that_cupy_has_no_kernels_for(scheduler, dtype):
    values = np.arange(6 * np.dtype(dtype).itemsize, dtype="u1").view(dtype)
    array = db.DeviceBuffer.from_host(values, scheduler=scheduler).array()[::2]
    assert deserialize(*serialize(array, on_error="raise")).get().tobytes() == values[::2].tobytes()
    with ExitStack() as undo:
        cupy_patches.use(undo)
        assert pickle.loads(pickle.dumps(array)).get().tobytes() == values[::2].tobytes()


@pytest.mark.parametrize(
    "kind", ["coo_matrix", "coo_array", pytest.param("csr_matrix", marks=card_only)]
)
def test_sparse_matrices_are_measured_serialized_and_spilled(scheduler, install, kind):
    scipy = pytest.importorskip("scipy.sparse")
    import cupyx.scipy.sparse

    install()
    values = scipy.random(50, 50, 0.2, format=kind[:3], random_state=0)
    matrix = getattr(cupyx.scipy.sparse, kind)(values)
    assert dask.sizeof.sizeof(matrix) >= values.data.nbytes
    message = serialize(matrix, on_error="raise")

    parcel = Parcel.pack(matrix, device_of(scheduler)).to_host(device_of(scheduler))
    del matrix
    assert scheduler.pool.stats().in_use == 0
    for found in (parcel.unpack(device_of(scheduler)), deserialize(*message)):
        assert (found.get() != values).nnz == 0


@pytest.mark.parametrize("family", ["dask", "cuda"])
def test_rmm_buffers_are_serialized_and_spilled(scheduler, family):
    buffer = rmm.DeviceBuffer.to_device(b"abc")
    assert deserialize(*serialize(buffer, [family], on_error="raise")).tobytes() == b"abc"
    device = device_of(scheduler)
    assert Parcel.pack(buffer, device).to_host(device).unpack(device).tobytes() == b"abc"
