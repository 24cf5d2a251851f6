"""Which tasks may run again, judged by what they can reach beside their data."""

import contextlib
import io
import itertools
import logging
import queue
import socket
import sqlite3
import threading
from functools import partial

import cloudpickle
import dask.array as da
import distributed
import numpy as np
import pandas as pd
import pytest
from dask.array.core import getter, load_store_chunk
from dask.task_spec import DataNode, Task, TaskRef
from dask.utils import SerializableLock

import dask_devbuf as db
from dask_devbuf._device.scheduler import device_of
from dask_devbuf._worker.memory.rerun import CHANGED, InputWatch

zarr = pytest.importorskip("zarr")

TICKETS = itertools.count()
JOBS = queue.Queue()
BACKLOG = [1, 2]
TABLE = {"scale": np.arange(3)}
logger = logging.getLogger(__name__)
runs = 0


def obstacle(task, data=None, *, meanwhile=lambda: None):
    device = device_of(db.DeviceScheduler(db.DeviceContext("host")))
    with contextlib.closing(InputWatch(task, data or {}, device, now=True)) as watch:
        meanwhile()
        return watch.obstacle()


def use(*values):
    pass


class Box:
    def __init__(self, value):
        self.value = value

    def use(self):
        pass


class Session:
    def close(self):
        pass


def unconnected(kind):
    """Dask's handles need no cluster to be told by their type."""
    return lambda: object.__new__(kind)


HANDLES = {
    **{
        name: unconnected(getattr(distributed, name))
        for name in ("Queue", "Variable", "Lock", "MultiLock")
    },
    "a thread's lock": threading.Lock,
    "a lock that pickles": SerializableLock,
    "a local queue": queue.Queue,
    "an open file": io.BytesIO,
    "an iterator": lambda: iter([1]),
    "a generator": lambda: (n for n in [1]),
    "a store": lambda: zarr.zeros(2),
    "a connection": Session,
}
WAYS = {
    "argument": lambda handle: (Task("key", use, handle), {}),
    "keyword": lambda handle: (Task("key", partial(use), DataNode(None, {"a": [handle]})), {}),
    "input": lambda handle: (Task("key", use, TaskRef("x")), {"x": Box(handle)}),
    "closure": lambda handle: (Task("key", lambda: handle), {}),
    "default": lambda handle: (Task("key", lambda *, given=handle: given), {}),
    "global": lambda handle: (Task("key", eval("lambda: given", {"given": handle})), {}),
    "partial": lambda handle: (Task("key", partial(use, handle)), {}),
    "method": lambda handle: (Task("key", Box(handle).use), {}),
}


@pytest.mark.parametrize("make", HANDLES.values(), ids=HANDLES)
def test_a_task_that_can_reach_a_handle_does_not_run_again(make):
    found = {name: obstacle(*way(make())) for name, way in WAYS.items()}
    assert found == dict.fromkeys(
        WAYS, f"it may have used an object of type {type(make()).__name__}"
    )


def test_a_socket_and_a_database_are_handles():
    one, other = socket.socketpair()
    with one, other, contextlib.closing(sqlite3.connect(":memory:")) as database:
        assert "type socket" in obstacle(Task("key", one.send, b"x"))
        assert "type Connection" in obstacle(Task("key", database.commit))


def takes_a_ticket():
    return next(TICKETS)


def calls_another():
    return takes_a_ticket()


class Consumer:
    def __call__(self):
        return JOBS.get()


def finds_a_queue_by_name():
    return distributed.Queue("jobs").get()


def imports_a_client():
    from distributed import get_client

    return get_client()


def pops():
    return BACKLOG.pop()


def counts():
    global runs
    runs += 1


def logs_to(path):
    with open(path, "a") as file:
        file.write("done")


def extends(path):
    zarr.open_array(path).append([1])


def extends_a_dataset(dataset, path):
    dataset.to_zarr(path, append_dim="time")


@pytest.mark.parametrize(
    ("func", "reason"),
    [
        (takes_a_ticket, "type count"),
        (calls_another, "type count"),
        (Consumer(), "type Queue"),
        (finds_a_queue_by_name, "distributed.Queue"),
        (imports_a_client, "distributed.get_client"),
        (pops, "the global BACKLOG"),
        (counts, "the global runs"),
        (logs_to, "a file that it adds to"),
        (extends, "a file that it adds to"),
        (extends_a_dataset, "a file that it adds to"),
    ],
)
def test_what_the_code_of_an_imported_function_names_counts_too(func, reason):
    assert reason in obstacle(Task("key", func))


def test_the_object_behind_a_built_in_method_is_an_input():
    items = [1, 2]
    assert obstacle(Task("key", use, items.pop), meanwhile=items.pop) == CHANGED


def computes(path):
    logger.info("reading %s", path)
    parts = []
    with open(path, "rb") as file:
        parts.append(np.load(file) * TABLE["scale"])
    with db.DeviceBuffer(8):
        return pd.Series(np.concatenate(parts)).sum()


@pytest.mark.parametrize("send", [lambda f: f, lambda f: cloudpickle.loads(cloudpickle.dumps(f))])
def test_pure_code_runs_again(send, tmp_path):
    zarr.create_array(tmp_path / "a", data=np.ones(2))
    given = [
        pd.DataFrame({"a": [1]}),
        zarr.open_array(tmp_path / "a", mode="r"),
        threading.Event(),
        Box(np.ones(2)),
        da.ones(2),
    ]
    assert obstacle(Task("key", send(lambda *given: computes("path")), *given)) is None


def test_dasks_own_read_and_write_of_a_region_run_again():
    source, target, lock, region = zarr.ones(2), zarr.zeros(2), SerializableLock(), (slice(0, 2),)
    chunk = Task(None, use, Task(None, getter, TaskRef("source"), region, True, lock))
    task = Task("key", load_store_chunk, chunk, target, region, None, lock, False, False)
    assert obstacle(task, {"source": source}) is None
