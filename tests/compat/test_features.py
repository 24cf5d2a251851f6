"""A feature whose target has moved turns itself off with one message, and jobs stay right."""

import asyncio
import functools
import importlib.util
import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from types import ModuleType

import dask
import distributed
import numpy as np
import pytest
from distributed import Client, LocalCluster, wait

import dask_devbuf as db
import dask_devbuf.array as dba
from dask_devbuf._compat import cudf, patches, takeovers
from dask_devbuf._compat.patches import Feature, Patch
from dask_devbuf._monitor.heartbeats import read_heartbeats
from tests.clusters import ON_LOOPBACK, forking_workers
from tests.compat import moved, page
from tests.probes import ask, cancel_everything, run, status
from tests.support import eventually, on_host, values
from tests.tasks import make

ON_WORKERS = ["WORKER", "TRANSFERS", "ACTORS", "TRIMMING", "P2P"]


def library_of(feature):
    path = next((patch.path for patch in feature.patches()), None) or feature.needs[-1]
    return "distributed" if path[0].isupper() else path.replace(":", ".").partition(".")[0]


def assert_one_message(messages, feature):
    (message,) = messages
    library = library_of(feature)
    assert f"'{feature.words}' is off: {library} " in message
    assert "_moved. Without it" in message
    assert "version unknown" not in message


@pytest.fixture(scope="module")
def fresh_process(tmp_path_factory):
    """Gives a function that has `moved` answer for one feature, or for "" with all the problems."""
    command, pipe = [sys.executable, "-m", moved.__name__], subprocess.PIPE
    environment = os.environ | {"DASK_TEMPORARY_DIRECTORY": str(tmp_path_factory.mktemp("dask"))}
    with subprocess.Popen(
        command, cwd=page.PAGE.parents[1], env=environment, stdin=pipe, stdout=pipe, text=True
    ) as server:

        def answer(name):
            print(name, file=server.stdin, flush=True)
            found = json.loads(server.stdout.readline())
            assert isinstance(found, dict), found
            return found

        yield answer


def test_every_target_exists_in_the_installed_libraries(fresh_process):
    libraries = {feature.name: library_of(feature) for feature in Feature}
    missing = {name for name, library in libraries.items() if not importlib.util.find_spec(library)}
    problems = {name: problem for name, problem in fresh_process("").items() if problem}
    assert problems.keys() == missing
    assert all(problem.endswith(" is not installed") for problem in problems.values())


def test_every_feature_is_tested_below():
    assert {*ON_WORKERS, *moved.JOBS, "CUDF"} == {feature.name for feature in Feature}


def with_marks(name):
    marks = {"UCX": pytest.mark.ucx, "CUPY": pytest.mark.gpu}
    return pytest.param(name, marks=marks.get(name.partition("_")[0], ()))


@pytest.mark.parametrize("name", [with_marks(name) for name in moved.JOBS])
def test_a_moved_target_turns_its_whole_feature_off(fresh_process, name):
    if not importlib.util.find_spec(library := library_of(Feature[name])):
        pytest.skip(f"needs {library}")
    outcome = fresh_process(name)
    assert_one_message(outcome["messages"], Feature[name])
    assert outcome["applied"] == []


@pytest.fixture(scope="module")
def stock():
    options = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": "2 GiB", **ON_LOOPBACK}
    with (
        forking_workers(),
        LocalCluster(**options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def client(stock):
    with stock.as_current():
        yield stock
    cancel_everything(stock)
    assert eventually(
        lambda: not any(stock.run(lambda dask_worker: len(dask_worker.data)).values())
    )
    stock.unregister_worker_plugin("devbuf")
    stock.run(moved.move_back)


def lacking_the_plugin(dask_scheduler):
    return read_heartbeats(dask_scheduler, time.time()).without_plugin


def applied_on_worker(name, dask_worker):
    return [patch.name for patch in Feature[name].patches() if moved.is_applied(patch, dask_worker)]


@pytest.mark.parametrize(
    ("name", "backend"), [*((name, "simulated") for name in ON_WORKERS), ("TRANSFERS", "host")]
)
def test_a_worker_with_a_feature_off_works_beside_one_with_it_on(client, name, backend):
    ask(client, moved.move, name, on=0)
    # A worker without the plugin takes the backend from its own config.
    client.run(lambda: dask.config.set({"devbuf.backend": backend}) and None)
    # The second registration must add no message.
    for _ in range(2):
        client.register_plugin(db.DevbufPlugin(backend=backend, pool_limit="8 MiB"))
    assert ask(client, applied_on_worker, name, on=0) == []
    assert ask(client, applied_on_worker, name, on=1) != []
    assert len(db.report(client).to_dict()) == (1 if name == "WORKER" else 2)
    if name == "WORKER":
        assert eventually(lambda: client.run_on_scheduler(lacking_the_plugin) == 1)
    if name == "TRANSFERS":
        assert status(client, 0)["route"] == "staged"
        assert "'direct transfers' is off" in status(client, 0)["route_reason"]
        with db.StretchedBuffer(2**15, "f8", client=client) as vector:
            vector.run(lambda array, start, stop: array[start:stop].fill(start + 1))
            vector.allgather()
            expected = np.repeat([1, 2**14 + 1], 2**14)
            for copy in vector.run(lambda array, start, stop: on_host(array).copy()).values():
                np.testing.assert_array_equal(copy, expected)

    # Each worker reads all that the other has made. 24 results overfill both pools.
    count = 24 if name in ("WORKER", "TRANSFERS") else 2
    made = [run(client, make, seed, on=seed % 2) for seed in range(count)]
    wait(made)
    checks = [run(client, moved.holds, each, i, on=1 - i % 2) for i, each in enumerate(made)]
    assert all(client.gather(checks))

    actor = client.submit(list, [7], actor=True, workers=[0]).result()
    assert actor.count(7).result() == 1
    x = dba.rechunk(dba.asarray(moved.VALUES, chunks=(2, 8)), (8, 2))
    np.testing.assert_array_equal(values(x + x.T), moved.VALUES + moved.VALUES.T)
    assert_one_message(ask(client, lambda: moved.messages, on=0), Feature[name])


@pytest.fixture
def unchecked(monkeypatch):
    """Has this process check each feature anew."""
    monkeypatch.setattr(patches, "_problems", {})


def fake_library(monkeypatch, *names, **attributes):
    for name in names:
        monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
        vars(module).update(__path__=["nowhere"], __version__="9.9", **attributes)


def test_cudf_is_still_measured_if_its_spilling_has_moved(unchecked, monkeypatch, caplog):
    kinds = {name: type(name, (), {"memory_usage": lambda self: 5}) for name in ("Series", "Index")}
    names = "cudf", "cudf.comm.serialize", Patch.CUDF_SPILL_ON_DEMAND.path
    fake_library(monkeypatch, *names, DataFrame=type("DataFrame", (), {}), **kinds)
    patches._problems[Feature.CUPY] = None
    with ExitStack() as undo:
        cudf._adapt(undo, sys.modules["cudf"])
    assert cudf.sizeof(kinds["Series"]()) == 5
    (message,) = caplog.messages
    assert " has no cudf.core.buffer.spill_manager.set_spill_on_demand_globally" in message


@pytest.mark.parametrize(
    ("field", "value", "named"),
    [
        ("path", "distributed.gone", "distributed.gone._mean_shard_size"),
        ("path", "distributed:Gone", "distributed.Gone._mean_shard_size"),
        ("parameters", "shards, more", "distributed.shuffle._core._mean_shard_size(shards, more)"),
    ],
)
def test_a_module_an_owner_and_a_signature_are_checked(
    unchecked, monkeypatch, caplog, field, value, named
):
    monkeypatch.setattr(Patch.P2P_SHARD_SIZE, field, value)
    assert (Feature.P2P.is_on(), Feature.P2P.is_on()) == (False, False)
    (message,) = caplog.messages
    assert f"distributed {distributed.__version__} has no {named}. " in message


def test_another_plugins_wrapper_is_not_taken_for_a_new_signature(unchecked, monkeypatch):
    monkeypatch.setattr("distributed.shuffle._core._mean_shard_size", lambda *args, **kwargs: 0)
    assert Feature.P2P.is_on()


def test_a_subclass_that_passes_arguments_on_keeps_the_plugin(unchecked):
    class Logged(distributed.Worker):
        async def execute(self, key, **kwargs):
            return await super().execute(key, **kwargs)

        async def get_data(self, comm, *args, **kwargs):
            return await super().get_data(comm, *args, **kwargs)

    options = {"n_workers": 1, "processes": False, "protocol": "tcp", **ON_LOOPBACK}
    with LocalCluster(worker_class=Logged, **options) as cluster, Client(cluster) as client:
        client.register_plugin(db.DevbufPlugin(backend="host", pool_limit="8 MiB"))
        assert len(db.report(client).to_dict()) == 1


def test_a_function_is_patched_beneath_another_tools_wrapper(monkeypatch):
    original = Patch.MESSAGES.get()
    wrapper = functools.wraps(original)(lambda *args, **kwargs: original(*args, **kwargs))
    monkeypatch.setattr("distributed.comm.utils.from_frames", wrapper)

    async def answer(stock, frames):
        return frames

    with ExitStack() as undo:
        Patch.MESSAGES.wrap_everywhere(undo, answer)
        for func in (distributed.comm.tcp.from_frames, wrapper):
            assert asyncio.run(func("patched")) == "patched"


def test_a_feature_goes_off_with_one_that_it_needs_and_adds_no_message(
    unchecked, monkeypatch, caplog
):
    monkeypatch.setattr(Patch.TCP_FRAMES, "attribute", "host_array_moved")
    assert Feature.UCX_TRANSFERS.problem() == Feature.TRANSFERS.problem() is not None
    assert_one_message(caplog.messages, Feature.TRANSFERS)


@pytest.mark.parametrize("module", [None, ModuleType("dask_image")], ids=["absent", "a user's own"])
def test_a_library_that_is_not_installed_gives_no_message(unchecked, monkeypatch, caplog, module):
    monkeypatch.setitem(sys.modules, "dask_image", module)
    assert (Feature.DASK_IMAGE.is_on(), caplog.messages) == (False, [])


def test_a_library_is_not_checked_while_it_is_being_imported(unchecked, monkeypatch, tmp_path):
    (tmp_path / "halfway.py").write_text(
        "from dask_devbuf._compat import takeovers\n"
        "takeovers.patch_imported_libraries()\n"
        "was_waiting = bool(takeovers._WAITING)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(takeovers, "_WAITING", {Feature.BALANCE: "halfway"})
    assert importlib.import_module("halfway").was_waiting
    takeovers.patch_imported_libraries()
    assert not takeovers._WAITING


def test_the_package_imports_without_dasks_private_names_and_checking_imports_no_library():
    program = """
import asyncio, sys
import dask._task_spec, distributed.scheduler, distributed.shuffle._disk, distributed.protocol

serialize = sys.modules["distributed.protocol.serialize"]
hidden = [
    (module, name, vars(module).pop(name))
    for module, name in [
        (dask._task_spec, "Dict"),
        (dask._task_spec, "NestedContainer"),
        (distributed.scheduler, "heartbeat_interval"),
        (distributed.shuffle._disk, "DiskShardsBuffer"),
        (distributed.protocol.utils, "host_array"),
        (serialize, "merge_and_deserialize"),
    ]
]
import dask_devbuf.preload
for each in hidden:
    setattr(*each)

async def main():
    quiet = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    async with distributed.Scheduler(port=0, **quiet) as scheduler:
        async with distributed.Worker(scheduler.address, **quiet) as worker:
            before = set(sys.modules)
            await worker.plugin_add(dask_devbuf.DevbufPlugin(backend="host"), catch_errors=False)
            heavy = {"dask.array", "dask.dataframe", "cupy", "xarray", "scipy", "flox"}
            print("devbuf" in worker.metrics, *heavy & sys.modules.keys() - before)

asyncio.run(main())
"""
    assert subprocess.check_output([sys.executable, "-c", program], timeout=90) == b"True\n"


def test_the_page_is_up_to_date_and_short():
    text = page.render()
    assert page.PAGE.read_text() == text, "stale: run `python -m tests.compat.page`"
    assert len(text.split()) <= 750
