"""Pins each private name of Dask's and UCXX's that the plugin relies on."""

import asyncio
import inspect
import os
import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import distributed.comm.ws
import distributed.utils_comm
import distributed.worker
import pytest
from dask._task_spec import Dict, NestedContainer, Task, TaskRef, fuse_linear_task_spec
from distributed import Client, Scheduler, Worker, WorkerPlugin, get_client, get_worker
from distributed.core import Status
from distributed.protocol import dumps, to_serialize
from distributed.protocol.serialize import ToPickle
from distributed.scheduler import heartbeat_interval
from distributed.shuffle._core import SchedulerShuffleState
from distributed.shuffle._scheduler_plugin import ShuffleSchedulerPlugin
from distributed.spill import SpillBuffer

from dask_devbuf._compat import distributed as internals
from dask_devbuf._compat import ucxx as ucxx_internals
from dask_devbuf._compat.patches import Patch
from dask_devbuf._compat.wrapping import unpatched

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
        Patch.FETCH.wrap(undo, recorder(fetches))
        Patch.TCP_FRAMES.wrap(undo, recorder(frames))
        source = client.submit(bytearray, 2**20, workers=[0])
        await client.submit(len, source, workers=[1])
        await distributed.utils_comm.gather_from_workers({source.key: [one.address]}, other.rpc)
        return other.address

    receiver = with_workers(scenario)
    assert set(fetches[0][1]) == {"rpc", "keys", "worker", "who"}
    assert fetches[0][1]["who"] == receiver
    assert len(fetches) >= 2
    assert any(args[0] >= 2**20 for args, _ in frames)


def test_a_task_goes_through_execute_which_calls_its_run_spec_with_its_inputs():
    seen = []

    class Spy:
        is_coro = False

        def __call__(self, data):
            seen.append(list(data.values()))
            return "replaced"

    async def scenario(undo, client, one, other):
        def execute(original, key, *, stimulus_id):
            one.state.tasks[key].run_spec = Spy()
            return original(key, stimulus_id=stimulus_id)

        Patch.EXECUTE.wrap(undo, execute, one)
        assert internals.runs_in_a_thread(one.executor)
        assert not internals.runs_in_a_thread(one.executors["offload"])
        return await client.submit(abs, client.submit(abs, -1, workers=[1]), workers=[0])

    assert (with_workers(scenario), seen) == ("replaced", [[1]])


def test_a_method_of_an_actor_goes_through_the_handler_and_its_executor():
    calls = []

    async def scenario(undo, client, one, other):
        async def handler(**message):
            calls.append(message["function"])
            return await one.actor_execute(**message)

        Patch.ACTOR_CALLS.replace(undo, handler, one)
        Patch.ACTOR_THREAD.wrap(undo, recorder(calls), one)
        actor = await client.submit(list, actor=True, workers=[0])
        return await actor.count(1)

    assert with_workers(scenario) == 0
    assert (calls[0], len(calls)) == ("count", 2)


def test_a_method_of_the_client_is_wrapped_for_every_client_and_then_restored():
    calls, stock = [], Client.scatter

    async def scenario(undo, client, one, other):
        Patch.CLIENT_SCATTER.wrap(undo, recorder(calls))
        return await (await client.scatter(7))

    assert (with_workers(scenario), len(calls), Client.scatter) == (7, 1, stock)


def test_a_gather_in_a_task_is_told_of_the_worker_and_only_looks_into_its_data():
    def gather(original, *args, local_worker=None, **kwargs):
        if local_worker:
            local_worker = SimpleNamespace(data={"asked": "lent"})
        return original(*args, local_worker=local_worker, **kwargs)

    def task():
        client = get_client()
        return client.gather(client.submit(abs, -1, key="asked", workers=[1]))

    async def scenario(undo, client, one, other):
        Patch.CLIENT_GATHER.wrap(undo, gather)
        return await client.submit(task, workers=[0])

    assert with_workers(scenario) == "lent"


def test_each_part_of_a_message_is_loaded_through_the_wrapped_names():
    message = {"task": ToPickle(abs), "data": to_serialize(bytearray(b"x"))}
    with ExitStack() as undo:
        Patch.PICKLED_PARTS.wrap(undo, lambda load, data, buffers: "pickled")
        Patch.SERIALIZED_PARTS.wrap(undo, lambda load, header, frames, deserializers: "serialized")
        found = asyncio.run(Patch.MESSAGES.get()(dumps(message)))
    assert found == {"task": "pickled", "data": "serialized"}


def test_a_comm_reads_its_messages_through_the_wrapped_name():
    calls = []

    async def scenario(undo, client, one, other):
        Patch.MESSAGES.wrap_everywhere(undo, recorder(calls))
        return await client.submit(abs, -1)

    assert with_workers(scenario) == 1
    assert calls
    assert distributed.comm.ws.from_frames is Patch.MESSAGES.get()


@pytest.mark.ucx
def test_the_names_that_are_patched_in_ucxx_exist():
    # What they do is tested by the transfers over UCX, and by the counts on the stand-in.
    patches = [patch for patch in Patch if patch.path.startswith("distributed_ucxx")]
    assert patches
    assert all(hasattr(patch.owner(), patch.attribute) for patch in patches)
    assert Patch.UCX_SYNC.owner().from_frames is Patch.MESSAGES.get()


def test_the_names_that_a_pod_relies_on_exist(tmp_path):
    # What they do is tested with the chart's commands, on one version of Dask.
    assert list(inspect.signature(Patch.P2P_WRITE.get()).parameters)[1] == "frames"
    assert inspect.iscoroutinefunction(Patch.P2P_CLOSE.get())
    assert SpillBuffer(tmp_path, target=1, max_spill=5)._slow_uncached.max_weight == 5
    assert "close_gracefully" in inspect.getsource(Worker.close)
    assert "active_shuffles" in ShuffleSchedulerPlugin.__annotations__
    assert "participating_workers" in SchedulerShuffleState.__annotations__
    assert "handle_worker_status_change(" in inspect.getsource(Scheduler.retire_workers)


def test_the_names_that_have_a_default_are_found():
    assert (internals.DictNode, internals.NestedContainer) == (Dict, NestedContainer)
    assert internals.heartbeat_seconds(2) == heartbeat_interval(2) != 5


def test_a_wrapper_that_another_plugin_adds_later_outlives_ours():
    calls = []
    with ExitStack() as theirs, ExitStack() as ours:
        theirs.callback(Patch.TCP_FRAMES.set, Patch.TCP_FRAMES.get())
        Patch.TCP_FRAMES.wrap(ours, lambda original, nbytes: "ours")
        Patch.TCP_FRAMES.wrap(theirs, recorder(calls))
        ours.close()
        assert (Patch.TCP_FRAMES.get()(8).nbytes, len(calls)) == (8, 1)


def test_a_function_is_wrapped_for_whoever_has_imported_it_and_then_restored():
    early, calls = Patch.P2P_SHARD_SIZE.get(), []
    before = inspect.signature(early), early.__code__, dict(vars(early))
    with ExitStack() as undo:
        Patch.P2P_SHARD_SIZE.wrap_everywhere(undo, lambda original, shards: calls.append(original))
        early([])
        assert calls == [unpatched(early)] != [early]
        assert inspect.signature(early) == before[0]
    assert (inspect.signature(early), early.__code__, vars(early)) == before


def test_a_replaced_mapping_is_the_one_that_the_worker_uses():
    async def scenario(undo, client, one, other):
        internals.replace_data(one, data := {})
        await (future := client.submit(abs, -2, workers=[0]))
        assert one.data is data
        return data[future.key]

    assert with_workers(scenario) == 2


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
        Patch.PROCESS_MEMORY.wrap(undo, recorder(measured), one)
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


@pytest.mark.ucx
def test_ucx_says_whether_it_can_carry_device_memory():
    # In a process of its own, because UCX starts once and stays tied to one event loop.
    script = """if True:
        import os
        from distributed_ucxx import ucxx as module
        from dask_devbuf._backends.discovery import cuda_problem
        from dask_devbuf._compat.ucxx import direct_problem, has_transport
        module.init_once()
        assert has_transport("tcp") and not has_transport("tc")
        assert (direct_problem(needs_cuda=True) is None) == (cuda_problem() is None)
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
