"""Host operands are uploaded, and a library's step that the device refuses runs on the host."""

import importlib.util
import logging
import operator
import sys
import weakref
from functools import partial

import cloudpickle
import dask
import dask.array as da
import numpy as np
import pytest
from dask.array import concatenate, stack
from dask.task_spec import Task, TaskRef
from dask.utils import M
from tlz import compose

import dask_devbuf as db
import dask_devbuf.array as dba
from dask_devbuf._device.scheduler import device_of
from dask_devbuf._fallback.retries import ADVICE, Fallback
from dask_devbuf._fusion.fuser import Fuser
from tests.fusion.rig import fusing, make_fuser
from tests.support import DEVICES, values

pytestmark = pytest.mark.parametrize("backend", DEVICES, indirect=True)

VALUES = np.arange(12.0).reshape(3, 4) ** 2
#: CuPy has no function of this name.
REFUSED = np.nanpercentile


@pytest.fixture
def chunk(backend):
    return device_of(db.get_device_scheduler()).upload(VALUES)


@pytest.fixture(params=["always", False])
def fuser(request, backend):
    return make_fuser(request.param, db.get_device_scheduler())


def run(fuser, func, chunk, *args, **kwargs):
    return fuser.run(Task("key", func, TaskRef("x"), *args, **kwargs), {"x": chunk})


def test_a_host_operand_is_uploaded_and_the_step_stays_on_the_device(fuser, chunk):
    for func in (np.multiply, np.append, np.maximum):
        result = run(fuser, func, chunk, VALUES[0])
        np.testing.assert_array_equal(result.get(), func(VALUES, VALUES[0]))
    assert fuser.host_steps() == {}


def test_a_refused_step_runs_on_the_host_and_is_counted_and_logged_once(fuser, chunk, caplog):
    with caplog.at_level(logging.WARNING):
        results = [run(fuser, REFUSED, chunk, 30, axis=axis) for axis in (0, None)]
    for result, axis in zip(results, (0, None), strict=True):
        assert type(result) is type(chunk)
        np.testing.assert_array_equal(result.get(), REFUSED(VALUES, 30, axis=axis))
    assert fuser.host_steps() == {"nanpercentile": 2}
    assert caplog.text.count("The step nanpercentile runs on the host") == 1


def test_without_the_fallback_the_error_names_the_step(chunk):
    fuser = Fuser([], False, Fallback(allowed=False))
    with pytest.raises(TypeError, match=r"step nanpercentile .* host_fallback is off"):
        run(fuser, REFUSED, chunk, 30)
    np.testing.assert_array_equal(run(fuser, np.add, chunk, VALUES).get(), 2 * VALUES)


@pytest.mark.parametrize(
    ("func", "argument", "message"),
    [(REFUSED, 130, "in the range"), (np.add, np.ones(5), "broadcast"), (np.reshape, 5, "reshape")],
)
def test_a_real_error_is_numpys_own_and_is_not_counted(fuser, chunk, func, argument, message):
    with pytest.raises(ValueError, match=message):
        run(fuser, func, chunk, argument)
    assert fuser.host_steps() == {}


calls = []


def needs_numpy(values):
    calls.append(type(values))
    return np.asarray(values)


@pytest.mark.parametrize(
    "step",
    [
        needs_numpy,
        partial(needs_numpy),
        lambda x: needs_numpy(x),
        partial(map, needs_numpy),
        weakref.proxy(needs_numpy),
    ],
    ids=["plain", "partial", "lambda", "inside a library's", "proxy"],
)
@pytest.mark.filterwarnings("ignore:__array__ implementation")
def test_a_users_function_gets_the_device_chunk_once_and_the_error_has_advice(fuser, chunk, step):
    calls.clear()
    with pytest.raises(TypeError) as raised:
        run(fuser, compose(list, step), chunk)
    assert calls == [type(chunk)]
    assert raised.value.__notes__ == [ADVICE]


def test_a_lack_of_memory_does_not_send_a_step_to_the_host(backend, scheduler):
    fuser, chunk = make_fuser(False, scheduler), device_of(scheduler).upload(VALUES)
    with pytest.raises(MemoryError):
        run(fuser, np.empty_like, chunk, shape=2**45)
    assert fuser.host_steps() == {}


ASSIGNMENTS = {
    "a number": (0, 2.5),
    "a list": (slice(2, 5), [7, 8, 9]),
    "an array": (slice(None, None, 2), np.arange(4)),
    "a mask": (np.arange(8) % 3 == 0, -1),
    "indices": (np.array([6, 1]), np.array([-1, -2])),
    "repeated indices": (np.array([1, 6, 1, 1]), np.array([-1, -2, -3, -4])),
}


@pytest.mark.parametrize("place", [np.asarray, da.from_array, dba.asarray])
@pytest.mark.parametrize(("index", "value"), ASSIGNMENTS.values(), ids=ASSIGNMENTS)
def test_assignment_is_numpys(fuser, index, value, place):
    expected, x = np.arange(8.0), dba.asarray(np.arange(8.0), chunks=4)
    expected[index] = value
    x[place(index) if isinstance(index, np.ndarray) else index] = value
    with fusing(fuser):
        np.testing.assert_array_equal(dba.to_host(x).compute(scheduler="sync"), expected)


def test_the_threaded_scheduler_has_the_fallback_too(backend):
    x = dba.asarray(VALUES, chunks=(3, 2))
    result = (x * VALUES[0]).map_blocks(REFUSED, 30, axis=0, keepdims=True, chunks=(1, 2))
    expected = REFUSED(VALUES * VALUES[0], 30, axis=0, keepdims=True)
    np.testing.assert_array_equal(values(result), expected)


def test_a_mask_is_not_dropped_in_an_assignment(backend):
    x = dba.asarray(VALUES)
    with pytest.raises(TypeError, match="cannot hold a mask"):
        x[0] = np.ma.masked_less(VALUES[0], 2)


@pytest.mark.parametrize(
    "value", [np.ma.masked, np.ma.masked_less(VALUES[0], 2)], ids=["0-d", "row"]
)
def test_a_mask_is_kept_where_the_client_has_numpy_metas(fuser, value):
    x = dba.asarray(VALUES, chunks=2)
    x, expected = (
        da.Array(x.dask, x.name, x.chunks, meta=VALUES[:0, :0]),
        np.ma.array(VALUES.copy()),
    )
    x[0] = expected[0] = value
    with fusing(fuser):
        assert dba.to_host(x + 1).compute(scheduler="sync").tolist() == (expected + 1).tolist()
    assert fuser.host_steps() == {"setitem": 2}


def test_a_function_that_the_plugin_has_wrapped_falls_back_too(fuser, chunk):
    ndimage = pytest.importorskip("scipy.ndimage")
    run(fuser, abs, chunk)  # A worker puts its patches in place with a task.
    labels, count = run(fuser, ndimage.label, chunk)
    assert (labels.get().tolist(), count) == (ndimage.label(VALUES)[0].tolist(), 1)
    assert fuser.host_steps() == {"label": 1}


WRITES = {
    "setitem": lambda host, chunk: Task("key", operator.setitem, host, ..., chunk),
    "copyto": lambda host, chunk: Task("key", np.copyto, host, chunk),
    "iadd": lambda host, chunk: Task("key", operator.iadd, host, chunk),
    "out": lambda host, chunk: Task("key", np.add, chunk, 0, out=host),
    "out by position": lambda host, chunk: Task("key", np.add, chunk, 0, host),
    "out of a partial": lambda host, chunk: Task("key", partial(np.add, out=host), chunk, 0),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_into_a_host_array_reaches_that_array(fuser, chunk, write):
    host = np.zeros_like(VALUES)
    fuser.run(write(host, TaskRef("x")), {"x": chunk})
    np.testing.assert_array_equal(host, VALUES)


def test_a_refused_write_into_a_device_array_is_not_made_on_a_copy(fuser, chunk):
    with pytest.raises(TypeError):
        run(fuser, REFUSED, chunk, 30, axis=1, out=chunk[:, 0].copy())


def test_a_step_that_has_taken_from_an_iterator_is_not_tried_again(fuser, chunk):
    with pytest.raises(TypeError) as raised:
        fuser.run(Task("key", sum, iter([VALUES] * 3), TaskRef("x")), {"x": chunk})
    assert raised.value.__notes__ == [ADVICE]


def test_a_refused_method_that_writes_into_its_array_is_not_called_on_a_copy(fuser, chunk):
    with pytest.raises((TypeError, AttributeError)):
        run(fuser, M.resize, chunk, 12, refcheck=False)


APPENDS = {
    "bound": lambda store: Task("key", store.append, TaskRef("x")),
    "by name": lambda store: Task("key", M.append, store, TaskRef("x")),
    "unbound": lambda store: Task("key", type(store).append, store, TaskRef("x")),
    "partial": lambda store: Task("key", partial(store.append, axis=0), data=TaskRef("x")),
}


@pytest.mark.parametrize("append", APPENDS.values(), ids=APPENDS)
def test_a_store_grows_by_one_chunk(fuser, chunk, append):
    store = pytest.importorskip("zarr").zeros((0, 4), chunks=(3, 4))
    fuser.run(append(store), {"x": chunk})
    np.testing.assert_array_equal(store[:], VALUES)
    assert fuser.host_steps() == {"append": 1}


def test_a_store_inside_another_step_is_not_written_a_second_time(fuser, chunk):
    store = pytest.importorskip("zarr").zeros((0, 4), chunks=(3, 4))
    with pytest.raises(TypeError) as raised:
        run(fuser, compose(store.append, abs), chunk)
    assert (raised.value.__notes__, store.shape[0] <= 3) == ([ADVICE], True)


def test_the_writers_of_the_libraries_are_given_numpy_arrays(fuser, chunk, tmp_path):
    zarr, h5py, io = map(pytest.importorskip, ["zarr", "h5py", "scipy.io"])

    def write(func, *args, **kwargs):
        fuser.run(Task("key", func, *args, **kwargs), {})

    write(zarr.save_array, tmp_path / "a.zarr", chunk)
    write(np.save, tmp_path / "a.npy", chunk)
    write(io.savemat, tmp_path / "a.mat", {"a": chunk})
    write(M.tofile, chunk, tmp_path / "a.bin")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        write(file.create_dataset, "a", data=chunk)
        write(operator.setitem, file, "b", chunk)
        found = [file["a"][:], file["b"][:]]
        with pytest.raises((TypeError, ValueError)):
            write(file["a"].read_direct, chunk)
    found += [
        zarr.load(tmp_path / "a.zarr"),
        np.load(tmp_path / "a.npy"),
        io.loadmat(tmp_path / "a.mat")["a"],
        np.fromfile(tmp_path / "a.bin").reshape(3, 4),
    ]
    np.testing.assert_array_equal(found, [VALUES] * 6)


def test_without_the_fallback_nothing_runs_on_the_host(chunk, tmp_path):
    fuser, host = Fuser([], False, Fallback(allowed=False)), np.zeros_like(VALUES)
    savemat = pytest.importorskip("scipy.io").savemat
    for task in (WRITES["copyto"](host, chunk), Task("k", savemat, tmp_path / "a", {"a": chunk})):
        with pytest.raises(TypeError, match="host_fallback is off"):
            fuser.run(task, {"x": chunk})
    assert not host.any() and not list(tmp_path.iterdir())
    fuser.run(Task("key", np.save, tmp_path / "a.npy", chunk), {})


SCRIPT = """
import numpy

def step(chunk):
    return numpy.asarray(chunk)

class Step:
    def __call__(self, chunk):
        return numpy.asarray(chunk)
"""


@pytest.mark.parametrize("name", ["statistics", "bottleneck", "scipy", "__main__"])
@pytest.mark.parametrize("folder", ["project", "site-packages"])
def test_a_users_module_with_a_librarys_name_is_the_users(chunk, tmp_path, name, folder):
    (path := tmp_path / folder / f"{name}.py").parent.mkdir()
    path.write_text(SCRIPT)
    spec = importlib.util.spec_from_file_location(name, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    fuser, steps = Fuser([], False, Fallback(allowed=True)), [module.step, module.Step()]

    def assert_not_retried(steps):
        for step in steps:
            with pytest.raises(TypeError) as raised:
                run(fuser, step, chunk)
            assert raised.value.__notes__ == [ADVICE]

    assert_not_retried([*steps, cloudpickle.loads(cloudpickle.dumps(module.step))])
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, name, module)
        assert_not_retried(steps)


def test_a_librarys_closure_is_still_the_librarys_when_it_has_been_pickled(fuser, chunk):
    step = da.chunk.keepdims_wrapper(partial(REFUSED, q=30))
    result = run(fuser, cloudpickle.loads(cloudpickle.dumps(step)), chunk, axis=0)
    np.testing.assert_array_equal(result.get(), REFUSED(VALUES, 30, axis=0))


def test_a_mistake_in_the_config_does_not_fail_a_task_without_device_arrays(backend):
    dba.asarray(VALUES)
    with dask.config.set({"devbuf.rerum": False}):
        assert da.ones(4, chunks=2).sum().compute(scheduler="threads") == 4


def test_joins_take_mixed_arrays_through_names_that_were_imported_early(backend):
    mixed = [dba.asarray(VALUES), da.from_array(VALUES)]
    np.testing.assert_array_equal(values(concatenate(mixed)), np.concatenate([VALUES] * 2))
    np.testing.assert_array_equal(values(stack(mixed)), [VALUES] * 2)


@pytest.mark.parametrize("func", ["cumsum", "nancumsum", "ffill", "bfill"])
@pytest.mark.parametrize("labels", [np.arange(12) % 3, np.arange(12) // 4], ids=["mixed", "sorted"])
def test_a_grouped_scan_has_floxs_values_on_the_device(chunk, func, labels):
    scan = partial(pytest.importorskip("flox").groupby_scan, func=func)
    series = np.where(VALUES % 5 == 1, np.nan, VALUES).ravel()
    result = scan(dba.asarray(series, chunks=4), labels)
    assert type(result._meta) is type(result.compute(scheduler="sync")) is type(chunk)
    np.testing.assert_array_equal(values(result), scan(series, labels))
