"""Setting the plugin up, replacing it and taking it away."""

import asyncio
import copyreg
import os
import subprocess
import sys
import threading

import dask
import distributed
import numpy as np
import pytest
from distributed import Client, Event, LocalCluster, Nanny, Scheduler, Worker, wait
from distributed.core import Status

import dask_devbuf as db
import dask_devbuf.array as dba
from dask_devbuf._backends.simulated.engine import engine
from dask_devbuf._comm.parcel import Parcel
from dask_devbuf._compat.patches import Patch
from dask_devbuf._device.scheduler import current_device, device_of
from dask_devbuf._device.thread import this_thread
from dask_devbuf._worker import agent, hooks
from tests.clusters import NO_DASHBOARD, ON_LOOPBACK, forking_workers, skip_unless_available
from tests.probes import all_match, ask, cancel_everything, fill, on_device, run, status
from tests.support import BACKENDS, DEVICES, MiB, eventually, on_host
from tests.tasks import make, matches


@pytest.fixture(scope="module")
def stock():
    with (
        forking_workers(),
        LocalCluster(
            n_workers=1, threads_per_worker=3, memory_limit="2 GiB", **ON_LOOPBACK
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


@pytest.fixture
def client(stock):
    """A running cluster without the plugin."""
    yield stock
    cancel_everything(stock)
    assert eventually(lambda: not ask(stock, lambda dask_worker: len(dask_worker.data)), 5)
    if ask(stock, lambda dask_worker: "devbuf" in dask_worker.plugins):
        stock.unregister_worker_plugin("devbuf")


def plugin(backend="simulated", **options):
    skip_unless_available(backend)
    return db.DevbufPlugin(backend=backend, **{"pool_limit": "16 MiB", **options})


def everything_that_is_patched(dask_worker):
    """Each row of the table, and whatever else could have been changed beside those."""
    worker, rows = dask_worker, {}
    for patch in Patch:
        if patch.path.startswith("Worker"):
            found = patch.get(worker)
        elif patch.feature.is_undone and patch.path.startswith(("distributed.", "distributed:")):
            found = patch.get()
        else:
            found = getattr(sys.modules.get(patch.path), patch.attribute, None)
            found = found if hasattr(found, "__wrapped__") else None
        # Those of flox and SciPy stay, and then only pass calls on.
        if not patch.path.startswith(("flox", "scipy")):
            rows[patch.name] = id(getattr(found, "__func__", found)), hasattr(found, "__wrapped__")
    owners = (worker, worker.monitor, worker.memory_manager, *worker.executors.values())
    return {
        "rows": rows,
        "own callables": [sorted(k for k, v in vars(o).items() if callable(v)) for o in owners],
        "handlers": {name: id(handler) for name, handler in worker.handlers.items()},
        "cupy pickles": [repr(kind) for kind in copyreg.dispatch_table if "cupy" in repr(kind)],
        "metrics": sorted(worker.metrics),
        "status": worker.status,
    }


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_running_worker_keeps_its_keys_and_teardown_restores_it(client, backend):
    held = [run(client, np.full, 1000, value) for value in range(3)]
    wait(held)
    ask(client, lambda dask_worker: dask_worker.data.evict())
    before = ask(client, everything_that_is_patched)
    client.register_plugin(plugin(backend))
    assert ask(client, everything_that_is_patched) != before
    result = run(client, make, 7)
    assert [array[0] for array in client.gather(held)] == [0, 1, 2]
    wait(result)
    client.unregister_worker_plugin("devbuf")
    assert ask(client, everything_that_is_patched) == before
    assert db.report(client).to_dict() == {}
    assert [array[0] for array in client.gather(held)] == [0, 1, 2]
    assert run(client, lambda array: on_host(array)[0], result).result() == 7


@pytest.mark.parametrize("backend", DEVICES)
def test_device_results_from_before_are_taken_over_even_from_disk(client, backend):
    def make_by_default(seed):
        with dask.config.set({"devbuf.backend": backend}):
            return make(seed, 2)

    held = []
    for seed in range(2):
        wait(held := [*held, run(client, make_by_default, seed)])
    ask(client, lambda dask_worker: dask_worker.data.evict())
    client.register_plugin(plugin(backend))
    assert all_match(client, held)
    assert on_device(client) == {f.key for f in held}


@pytest.mark.parametrize("backend", DEVICES)
def test_spilled_results_outlive_the_plugin(client, backend):
    before = ask(client, everything_that_is_patched)
    client.register_plugin(plugin(backend))
    futures = fill(client, 12)
    client.unregister_worker_plugin("devbuf")
    firsts = [run(client, lambda array: on_host(array)[0], future) for future in futures]
    assert client.gather(firsts) == list(range(12))
    client.cancel([*futures, *firsts])
    assert eventually(lambda: ask(client, everything_that_is_patched) == before)


def test_a_job_on_device_chunks_ends_before_the_plugin_goes(client):
    def pause(chunk, started, go):
        started.set()
        assert go.wait(60)
        return chunk

    before = ask(client, everything_that_is_patched)
    client.register_plugin(plugin())
    values, started, go = np.arange(64.0).reshape(8, 8), Event(), Event()
    x = dba.asarray(values, chunks=4)
    x = x.map_blocks(pause, started, go, meta=x._meta)
    x = dba.stencil(lambda u: np.roll(u, 1, 0), x, depth=1, steps=2, boundary="periodic")
    result = client.compute(dba.to_host(dba.rechunk(x, (8, 2)) + values))
    assert started.wait(20)
    client.unregister_worker_plugin("devbuf")
    go.set()
    np.testing.assert_array_equal(result.result(), np.roll(values, 2, 0) + values)
    assert eventually(lambda: ask(client, everything_that_is_patched) == before)


@pytest.mark.parametrize("backend", DEVICES)
def test_data_that_is_arriving_when_the_plugin_goes_is_loaded_for_its_reader(client, backend):
    async def arrive(dask_worker):
        # It would fill the pool, so it waits on the host.
        device = current_device()
        data = {"late": Parcel.pack(make(3, 15), device).to_host(device)}
        await hooks.receivers[dask_worker.address].settle_scattered(data)
        was_left_packed = type(data["late"]) is Parcel
        await dask_worker.plugin_remove("devbuf")
        dask_worker.data.update(data)
        del data
        return was_left_packed, on_host(dask_worker.data.pop("late"))[0]

    before = ask(client, everything_that_is_patched)
    client.register_plugin(plugin(backend))
    try:
        assert ask(client, arrive) == (True, 3)
        assert eventually(lambda: ask(client, everything_that_is_patched) == before)
    finally:
        client.register_plugin(plugin(backend))


@pytest.mark.parametrize("backend", BACKENDS)
def test_registering_again_keeps_the_results_and_applies_a_lower_limit(client, backend):
    client.register_plugin(plugin(backend))
    futures = fill(client, 12)
    client.register_plugin(plugin(backend, pool_limit="6 MiB"))
    assert all_match(client, futures)
    pool = status(client)["pool"]
    assert pool["peak"] <= pool["limit"] == 6 * MiB


def test_tasks_go_on_while_the_plugin_is_replaced(client):
    client.register_plugin(plugin())
    futures = [run(client, make, seed, 2) for seed in range(24)]
    checks = [run(client, matches, future, seed, 2) for seed, future in enumerate(futures)]
    for _ in range(6):
        client.register_plugin(plugin())
    assert all(client.gather(checks))


def has_a_scheduler():
    return this_thread.scheduler is not None


def test_a_task_that_starts_just_as_the_plugin_is_replaced_runs_under_a_plugin(client):
    def replace_before_the_next_task(replacement, dask_worker):
        def start(*args, **kwargs):
            del dask_worker._start_async_instruction
            dask_worker.replacing = asyncio.create_task(dask_worker.plugin_add(replacement))
            dask_worker._start_async_instruction(*args, **kwargs)

        dask_worker._start_async_instruction = start

    async def finish_replacing(dask_worker):
        return await vars(dask_worker).pop("replacing")

    client.register_plugin(plugin())
    client.run(replace_before_the_next_task, plugin())
    assert run(client, has_a_scheduler).result()
    assert ask(client, finish_replacing) == {"status": "OK"}


def test_the_metrics_that_a_heartbeat_is_reading_are_not_changed(client):
    async def interleave(replacement, dask_worker):
        unchanged = []
        for change in (dask_worker.plugin_add(replacement), dask_worker.plugin_remove("devbuf")):
            names = list(metrics := dask_worker.metrics)
            await change
            unchanged.append(list(metrics) == names)
        return unchanged

    assert ask(client, interleave, plugin()) == [True, True]


def test_overlapping_registrations_leave_one_plugin(client):
    async def overlap(plugins, dask_worker):
        async def slowly(*args):
            await asyncio.sleep(0.02)
            return await original(*args)

        original, agent.choose_route = agent.choose_route, slowly
        await asyncio.gather(*map(dask_worker.plugin_add, plugins))
        agent.choose_route = original
        limit = db.get_device_scheduler().pool.limit
        await dask_worker.plugin_remove("devbuf")
        return limit

    before = ask(client, everything_that_is_patched)
    plugins = [plugin(pool_limit=n * MiB) for n in (1, 2, 2)]
    assert ask(client, overlap, plugins) == 2 * MiB
    assert ask(client, everything_that_is_patched) == before


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"pool_limit": "3 GiB"}, r"pool_limit is 3\.00 GiB, above the worker's memory limit"),
        ({"staging_limit": "3 GiB"}, r"staging_limit is 3\.00 GiB"),
        ({"route": "direct"}, "route='direct' cannot work: tcp cannot carry device memory"),
    ],
)
def test_a_bad_option_fails_at_the_client_with_the_worker_named(client, options, named):
    before = ask(client, everything_that_is_patched)
    with pytest.raises(ValueError, match=rf"worker 0 at tcp://127\.0\.0\.1:\d+: {named}"):
        client.register_plugin(plugin(**options))
    client.unregister_worker_plugin("devbuf")
    assert run(client, abs, -1).result(timeout=20) == 1
    assert ask(client, everything_that_is_patched) == before


def test_an_unknown_backend_fails_before_it_is_sent():
    with pytest.raises(ValueError, match="backend='opencl' is not one of"):
        db.DevbufPlugin(backend="opencl")


def test_a_worker_whose_set_up_failed_takes_no_tasks_until_it_succeeds(client):
    def executed():
        return ask(client, lambda dask_worker: dask_worker.state.executed_count)

    client.register_plugin(plugin())
    go, before = Event(client=client), executed()
    blockers = [run(client, Event.wait, go, on=0) for _ in range(3)]
    queued = run(client, lambda: db.get_device_scheduler().context.backend, on=0, priority=-1)
    assert eventually(lambda: ask(client, lambda dask_worker: len(dask_worker.state.ready)) == 1)
    for _ in range(2):
        with pytest.raises(ValueError, match="takes no tasks"):
            client.register_plugin(plugin(route="direct"))
        go.set()
        wait(blockers)
    # Long enough for Dask's memory monitor, which resumes paused workers.
    assert not eventually(lambda: executed() > before + 3, 0.4)
    client.register_plugin(plugin())
    assert queued.result(timeout=20) == "simulated"


def where(name):
    barriers = vars(distributed.get_worker()).setdefault("barriers", {})
    barriers.setdefault(name, threading.Barrier(3)).wait(20)
    scheduler = db.get_device_scheduler()
    assert device_of(scheduler).current_queue() is this_thread.queue
    return threading.get_ident(), this_thread.queue.name


@pytest.mark.parametrize("backend", DEVICES)
def test_each_thread_keeps_a_queue_of_its_own(client, backend):
    client.register_plugin(plugin(backend))
    first, second = (set(client.gather([run(client, where, n) for _ in range(3)])) for n in "ab")
    assert first == second
    assert sorted(name for _, name in first) == ["task-0", "task-1", "task-2"]


def queue_a_fault(queue):
    def fault():
        engine.enqueue(engine.current, lambda: 1 / 0)

    array = make(0)
    if queue is None:
        fault()
    else:
        db.get_device_scheduler().submit(fault, queue=queue)
    return array


@pytest.mark.parametrize("queue", [None, 0, 2])
def test_an_error_in_queued_work_is_the_error_of_its_task(client, queue):
    client.register_plugin(plugin())
    failed = run(client, queue_a_fault, queue)
    assert isinstance(failed.exception(timeout=20), ZeroDivisionError)
    assert eventually(lambda: status(client)["pool"]["in_use"] == 0, 5)
    assert all_match(client, fill(client, 6))


def test_an_error_in_the_queued_work_of_an_async_task_is_its_error(client):
    async def task():
        return queue_a_fault(None)

    client.register_plugin(plugin())
    assert isinstance(run(client, task).exception(timeout=20), ZeroDivisionError)
    assert all_match(client, fill(client, 2))


def test_config_keys_at_the_client_reach_the_workers(client):
    with dask.config.set({"devbuf.backend": "simulated", "devbuf.pool-limit": "25%"}):
        client.register_plugin(db.DevbufPlugin(route="staged"))
    found = status(client)
    assert (found["backend"], found["pool"]["limit"]) == ("simulated", 512 * MiB)


@pytest.mark.parametrize("backend", BACKENDS)
def test_workers_in_one_process_share_one_budget(backend, monkeypatch):
    # Dask would look up the route to a public address, to name this process.
    monkeypatch.setattr("distributed.comm.inproc.get_ip", lambda: "127.0.0.1")
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, processes=False, **NO_DASHBOARD) as cluster,
        Client(cluster) as client,
    ):
        client.register_plugin(plugin(backend))
        futures = [run(client, make, seed, 2, on=seed % 2) for seed in range(16)]
        checks = [run(client, matches, f, i, 2, on=1 - i % 2) for i, f in enumerate(futures)]
        assert all(client.gather(checks))
        assert on_host(futures[0].result())[1] == 7
        assert status(client)["pool"]["peak"] <= 16 * MiB
        cluster.scale(1)
        assert eventually(lambda: len(db.report(client).to_dict()) == 1)
        assert run(client, matches, run(client, make, 1), 1).result()
    assert not hasattr(Patch.FETCH.get(), "__wrapped__")


def test_late_joiners_get_the_plugin_and_close_if_it_fails():
    async def scenario():
        async with (
            Scheduler(
                dashboard=False, dashboard_address="127.0.0.1:0", host="127.0.0.1"
            ) as scheduler,
            Client(scheduler.address, asynchronous=True) as client,
        ):
            await client.register_plugin(plugin(pool_limit="2 GiB"))
            task = client.submit(lambda: db.get_device_scheduler().pool.limit)
            small = await Worker(scheduler.address, memory_limit="1.9 GiB")
            await asyncio.wait_for(small.finished(), 20)
            assert (small.status, small.state.executed_count) == (Status.closed, 0)
            async with Nanny(scheduler.address, memory_limit="3 GiB"):
                assert await task == 2 * 2**30

    asyncio.run(scenario())


@pytest.fixture
def scheduler_only():
    with LocalCluster(n_workers=0, **ON_LOOPBACK) as cluster, Client(cluster) as client:
        yield client


def start_worker(client, tmp_path, **environment):
    command = [sys.executable, "-m", "dask", "worker", client.scheduler.address, "--name", "0"]
    command += ["--preload", "dask_devbuf.preload", "--no-nanny", "--no-dashboard"]
    command += ["--host", "127.0.0.1", "--local-directory", str(tmp_path)]
    return subprocess.Popen(
        command, env=os.environ | environment, stderr=subprocess.PIPE, text=True
    )


def test_the_preload_reads_yaml_and_the_environment(scheduler_only, tmp_path):
    client, config = scheduler_only, tmp_path / "devbuf.yaml"
    config.write_text("devbuf:\n  backend: simulated\n  pool-limit: 1 GiB\n")
    settings = {"DASK_CONFIG": str(config), "DASK_DEVBUF__POOL_LIMIT": "24 MiB"}
    with start_worker(client, tmp_path, **settings) as worker:
        try:
            client.wait_for_workers(1, timeout=60)
            found = status(client)
            assert (found["backend"], found["pool"]["limit"]) == ("simulated", 24 * MiB)
            client.register_plugin(plugin("host"))
            assert status(client)["backend"] == "host"
        finally:
            worker.terminate()
            worker.communicate(timeout=30)


def test_a_preload_that_fails_stops_the_worker(scheduler_only, tmp_path):
    settings = {"DASK_DEVBUF__BACKEND": "simulated", "DASK_DEVBUF__ROUTE": "direct"}
    with start_worker(scheduler_only, tmp_path, **settings) as worker:
        try:
            _, errors = worker.communicate(timeout=60)
        finally:
            worker.kill()
    assert worker.returncode != 0
    assert "route='direct' cannot work" in errors
    assert not scheduler_only.nthreads()
