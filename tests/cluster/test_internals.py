"""Pins each private name of Dask's and UCXX's that the plugin relies on."""

import asyncio
import importlib
import inspect
import os
import re
import subprocess
import sys
from contextlib import ExitStack

import distributed.comm.tcp
import distributed.utils_comm
import distributed.worker
import pytest
from dask._task_spec import Task, TaskRef, fuse_linear_task_spec
from distributed import Client, Scheduler, Worker, WorkerPlugin, get_worker
from distributed.core import Status
from distributed.spill import SpillBuffer

from dask_devbuf._compat import distributed as internals
from dask_devbuf._compat import ucxx as ucxx_internals

LOCAL = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def with_workers(scenario, **options):
    """Run ``scenario(undo, client, one, other)`` on stock workers in this process."""

    async def main():
        async with (
            Scheduler(dashboard=False, **LOCAL) as scheduler,
            Worker(scheduler.address, nthreads=1, name=0, **LOCAL, **options) as one,
            Worker(scheduler.address, nthreads=1, name=1, **LOCAL) as other,
            Client(scheduler.address, asynchronous=True) as client,
        ):
            client.server = scheduler
            with ExitStack() as undo:
                return await asyncio.wait_for(scenario(undo, client, one, other), 30)

    return asyncio.run(main())


def recorder(calls):
    def record(original, *args, **kwargs):
        calls.append((args, kwargs))
        return original(*args, **kwargs)

    return record


def test_fetches_and_tcp_frames_go_through_the_wrapped_names():
    fetches, frames = [], []

    async def scenario(undo, client, one, other):
        internals.wrap_fetch(undo, recorder(fetches))
        internals.wrap_tcp_allocator(undo, recorder(frames))
        source = client.submit(bytearray, 2**20, workers=[0])
        await client.submit(len, source, workers=[1])
        await distributed.utils_comm.gather_from_workers({source.key: [one.address]}, other.rpc)
        return other.address

    receiver = with_workers(scenario)
    assert set(fetches[0][1]) == {"rpc", "keys", "worker", "who"}
    assert fetches[0][1]["who"] == receiver
    assert len(fetches) >= 2
    assert any(args[0] >= 2**20 for args, _ in frames)


def test_tasks_go_through_execute_and_the_executor_and_give_a_message():
    executed, messages = [], []

    def submit(original, func):
        return original(lambda: messages.append(func()) or messages[-1])

    async def scenario(undo, client, one, other):
        internals.wrap(undo, one, "execute", recorder(executed))
        internals.wrap(undo, one.executor, "submit", submit)
        source = client.submit(abs, -1, workers=[0])
        await client.submit(lambda n: n / 0, source, workers=[0]).exception()
        assert internals.task_executors(one) >= {one.executor, one.executors["actor"]}
        assert one.executors["offload"] not in internals.task_executors(one)

    with_workers(scenario)
    assert [list(kwargs) for _, kwargs in executed] == [["stimulus_id"]] * 2
    assert (messages[0]["op"], messages[0]["result"]) == ("task-finished", 1)
    assert messages[1]["op"] == "task-erred"
    assert {"start", "stop", "thread"} <= set(messages[0])
    frames = messages[1]["actual_exception"].__traceback__
    assert list(frames.tb_frame.f_locals["data"].values()) == [1]
    internals.forget_inputs(frames)
    assert not frames.tb_frame.f_locals["data"]


def test_async_tasks_go_through_the_wrapped_name():
    calls = []

    async def scenario(undo, client, one, other):
        internals.wrap_async_tasks(undo, recorder(calls))
        await client.submit(asyncio.sleep, 0)

    with_workers(scenario)
    assert [kwargs for _, kwargs in calls] == [{}]


def test_a_replaced_mapping_is_the_one_that_the_worker_uses():
    async def scenario(undo, client, one, other):
        internals.replace_data(one, data := {})
        await (future := client.submit(abs, -2, workers=[0]))
        assert one.data is data
        return data[future.key]

    assert with_workers(scenario) == 2


def test_one_chosen_key_can_be_evicted_and_then_looked_at_in_place(tmp_path):
    data = SpillBuffer(str(tmp_path), target=2**20)
    data.update(old=b"1", new=b"2", stuck=(n for n in ()))
    assert internals.evict_to_disk(data, "new")
    assert not internals.evict_to_disk(data, "stuck")
    assert data.logged_pickle_errors == {"stuck"}
    assert [internals.peek(data, key) for key in ("old", "new", "none")] == [b"1", b"2", None]
    assert list(data.fast.order) == list(data.fast.d) == list(data.fast.weights) == ["old", "stuck"]


class Witness(WorkerPlugin):
    def setup(self, worker):
        worker.witnessed = [*getattr(worker, "witnessed", ()), internals.is_starting(worker)]


def test_a_start_up_plugin_is_set_up_while_the_worker_is_starting():
    async def scenario(undo, client, one, other):
        await client.register_plugin(Witness(), name="running")
        late = Worker(client.scheduler.address, **LOCAL)
        internals.add_startup_plugin(late, Witness())
        async with late:
            return one.witnessed, late.witnessed

    assert with_workers(scenario) == ([False], [True, True])


def test_the_memory_monitor_does_not_resume_a_held_worker():
    measured = []

    async def scenario(undo, client, one, other):
        internals.wrap(undo, one.monitor, "get_process_memory", recorder(measured))
        with ExitStack() as hold:
            internals.hold_paused(hold, one)
            await one.memory_manager.memory_monitor(one)
            held = one.status
        return held, one.status

    assert with_workers(scenario, memory_limit=1.0) == (Status.paused, Status.running)
    assert measured


def test_a_metric_reaches_the_heartbeat_and_get_worker_can_be_steered():
    async def scenario(undo, client, one, other):
        with ExitStack() as metric:
            internals.put_metric(metric, one, "answer", lambda worker: 42)
            assert (await one.get_metrics())["answer"] == 42
        assert "answer" not in await one.get_metrics()
        with internals.as_worker(other):
            return get_worker() is other

    assert with_workers(scenario)


def test_a_task_can_be_taken_off_the_list_for_stealing():
    async def scenario(undo, client, one, other):
        scheduler = client.server
        stealing = scheduler.extensions["stealing"]
        await stealing.stop()
        future = client.submit(lambda: distributed.Event("go").wait())
        while not stealing.key_stealable:
            await asyncio.sleep(0.01)
        internals.forbid_stealing(scheduler, scheduler.tasks[future.key])
        left = len(stealing.key_stealable) + sum(map(len, stealing.unknown_durations.values()))
        await distributed.Event("go").set()
        await future
        return left

    assert with_workers(scenario) == 0


@pytest.mark.parametrize(("kind", "kept"), [(Task, False), (internals.UnfusedTask, True)])
def test_an_unfused_task_keeps_its_key(kind, kept):
    graph = {"a": kind("a", abs, -1), "b": Task("b", abs, TaskRef("a"))}
    assert ("a" in fuse_linear_task_spec(graph, {"b"})) == kept


def test_p2p_measures_shards_through_the_wrapped_name():
    core, shards = distributed.shuffle._core, [(0, object())]
    assert "_mean_shard_size(shards)" in inspect.getsource(core.ShuffleRun.send)
    with ExitStack() as undo:
        internals.let_p2p_measure_device_shards(undo)
        assert core._mean_shard_size(shards) > 0


def test_every_blocking_call_of_a_client_goes_through_sync():
    for method in (Client.gather, distributed.Future.result):
        assert ".sync(" in inspect.getsource(method)
    with ExitStack() as undo:
        internals.wrap_client_calls(undo, lambda original, client: client)
        assert Client.sync("client") == "client"
    assert "sync" not in vars(Client)


@pytest.mark.ucx
def test_ucx_allocates_frames_through_the_wrapped_names():
    module = importlib.import_module("distributed_ucxx.ucxx")
    read = inspect.getsource(module.UCXX.read)
    assert re.search(r"device_array\(each_size\) if is_cuda else host_array\(each_size\)", read)
    assert {"host_array", "device_array", "multi_buffer", "ucxx"} <= set(vars(module))
    assert "self.ucxx_server = " in inspect.getsource(module.UCXXListener.start)
    assert hasattr(importlib.import_module("ucxx._lib_async.listener").Listener, "active_clients")


@pytest.mark.ucx
def test_ucx_says_whether_it_can_carry_device_memory():
    # In a process of its own, because UCX starts once and stays tied to one event loop.
    script = """if True:
        import os
        from distributed_ucxx import ucxx as module
        from dask_devbuf._compat.ucxx import direct_problem
        module.init_once()
        supported = module.ucxx.core._get_ctx().context.cuda_support
        assert (direct_problem(needs_cuda=True) is None) == supported
        assert direct_problem(needs_cuda=False) is None
        module.multi_buffer = True
        print(direct_problem(needs_cuda=False), flush=True)
        os._exit(0)  # UCX's progress thread can hang a normal exit.
    """
    environment = {**os.environ, **ucxx_internals.TUNING, "UCX_NET_DEVICES": "lo"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=60
    )
    assert "multi-buffer" in done.stdout, done.stderr
