"""The one line, on real workers."""

import operator
import pickle
from concurrent.futures import Executor, Future

import dask
import dask.array as da
import numpy as np
import pytest

import dask_devbuf as db
import dask_devbuf.array as dba
from tests.clusters import on_clusters
from tests.support import BACKENDS, total, values

pytestmark = on_clusters(*BACKENDS, threads_per_worker=2)

DATA = np.random.default_rng(0).random((1024, 512))


def register(client, **options):
    client.register_plugin(db.DevbufPlugin(backend=client.backend, pool_limit="256 MiB", **options))


def unfused(client):
    return {r for w in db.report(client).to_dict().values() for r in w["kernels"]["unfused"]}


@pytest.mark.parametrize("place", [da.from_array, dba.asarray], ids=["NumPy's", "the device's"])
def test_unchanged_code_runs_as_kernels_unless_fuse_is_off(client, place):
    for fuse, tasks in [("always", 4 + 1 + 4), (False, 0)]:
        register(client, fuse=fuse)
        x = place(DATA, (256, 512))
        found = values(da.exp(x - x.mean(0)))
        np.testing.assert_allclose(found, np.exp(DATA - DATA.mean(0)), rtol=1e-13)
        assert total(client, "kernels", "tasks") == tasks
        assert unfused(client) == set()


def test_by_default_large_chunks_are_compiled_once_for_any_shape_and_scalar(client):
    register(client)
    for factor, rows in [(2.5, 256), (-7.0, 300)]:
        x = da.from_array(DATA[: 2 * rows], (rows, 512))
        found = (da.floor(x * factor) - x).compute()
        np.testing.assert_array_equal(found, np.floor(DATA * factor)[: 2 * rows] - DATA[: 2 * rows])
    for worker in db.report(client).to_dict().values():
        assert worker["kernels"]["compiled"] == min(worker["kernels"]["tasks"], 1)
    assert total(client, "kernels", "tasks") == 4
    assert total(client, "kernels", "compile_seconds") > 0


def test_steps_that_are_pickled_by_value_are_still_known(client):
    register(client, fuse="always")
    x = da.from_array(DATA, (512, 512))
    np.testing.assert_array_equal(x.argmax(0).compute(), DATA.argmax(0))
    assert (total(client, "kernels", "tasks"), unfused(client)) == (2, set())
    np.testing.assert_array_equal(da.stack([x, x * 2]).max(0).compute(), DATA * 2)
    assert total(client, "kernels", "tasks") == 2 + 4 + 2


def test_elementwise_is_compiled_and_counted_even_with_fuse_off(client):
    register(client, fuse=False)
    found = values(dba.elementwise(np.sqrt, dba.asarray(DATA, (256, 512)), reduce="var", axis=1))
    np.testing.assert_allclose(found, np.sqrt(DATA).var(1), rtol=1e-13)
    assert total(client, "kernels", "tasks") == 4


def test_an_error_is_the_steps_own(client):
    register(client)
    with pytest.raises(ValueError, match="could not be broadcast together"):
        client.submit(operator.add, DATA, DATA.T).result()
    with pytest.raises(OverflowError, match="300 out of bounds for uint8"):
        client.submit(operator.add, DATA.astype("u1"), 300).result()


class Elsewhere(Executor):
    """Pickles what it is given, as a pool of processes does."""

    def submit(self, func, *args):
        future = Future()
        future.set_result(func(*pickle.loads(pickle.dumps(args))))
        return future


def test_a_task_for_another_process_is_sent_as_it_is(client):
    register(client)
    client.run(lambda dask_worker: dask_worker.executors.update(elsewhere=Elsewhere()))
    with dask.annotate(executor="elsewhere"):
        found = client.submit(operator.neg, DATA).result()
    np.testing.assert_array_equal(found, -DATA)
    assert total(client, "kernels", "tasks") == 0
