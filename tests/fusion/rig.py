"""Runs Dask's graphs in this process, with each task going through a worker's fuser."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import dask.local
import numpy as np
from dask.task_spec import Task, TaskRef

from dask_devbuf._device.scheduler import device_of
from dask_devbuf._fallback.retries import Fallback
from dask_devbuf._fusion.fuser import Fuser
from dask_devbuf._kernels.host.target import HostTarget
from dask_devbuf._kernels.launch import Runner


def make_fuser(fuse="always", scheduler=None):
    runners = [Runner(HostTarget(), np.empty)]
    if scheduler:
        runners.insert(0, Runner(device_of(scheduler).backend.kernels, device_of(scheduler).empty))
    is_apart = runners[0].target.array_type is not np.ndarray
    return Fuser(runners, fuse, Fallback(allowed=True) if is_apart else None)


@contextmanager
def fusing(fuser):
    """Dask's synchronous and threaded schedulers give each task to *fuser*."""
    execute = dask.local.execute_task

    def execute_fused(key, task_info, dumps, loads, *others):
        def load_and_wrap(info):
            task, data = loads(info)
            return partial(fuser.run, task), data

        return execute(key, task_info, dumps, load_and_wrap, *others)

    with mock.patch.object(dask.local, "execute_task", execute_fused):
        yield


def compute(x, fuse="always", scheduler=None):
    """The values of a Dask collection, and the report's ``kernels``."""
    with fusing(fuser := make_fuser(fuse, scheduler)):
        return x.compute(scheduler="sync"), fuser.tally.figures()


def run(task, **data):
    """The result of one task, and the report's ``kernels``."""
    fuser = make_fuser()
    return fuser.run(task, data), fuser.tally.figures()


def outcome(func):
    try:
        return func()
    except Exception as error:
        return type(error), str(error)


def task_of(tree, key=None):
    """Nested tasks for nested tuples. A string is the key of a dependency."""
    if type(tree) is tuple:
        return Task(key, tree[0], *map(task_of, tree[1:]))
    return TaskRef(tree) if type(tree) is str else tree


def fused(**trees):
    """One task of several steps, by their keys, as Dask's optimiser makes it."""
    return Task.fuse(*(task_of(tree, key) for key, tree in trees.items()))
