"""The decisions about a GPU's tasks and its pool that need no GPU."""

import sys
from functools import partial
from types import SimpleNamespace

import dask.array as da
import numpy as np
import pytest
from dask.task_spec import Task, TaskRef

from dask_devbuf._compat import ucxx
from dask_devbuf._device.limits import choose_limits
from dask_devbuf._options import Options
from dask_devbuf._worker.gpu_tasks import holds_users_code
from dask_devbuf._worker.held_card import is_shrunken

GiB = 2**30
CARD = 80 * GiB
X = da.from_array(np.ones((8, 8)), chunks=4)


def mine(x, **options):
    return x


class Mine:
    pass


def waits(x):
    """For each task of the optimized graph, whether the device is waited for after it."""
    graph = dict(x.__dask_optimize__(x.dask, x.__dask_keys__()))
    tasks = [task for task in graph.values() if isinstance(task, Task)]
    return [holds_users_code(t, dict.fromkeys(t.dependencies, np.ones(2))) for t in tasks]


@pytest.mark.parametrize(
    "x", [(X * 2 + np.sin(X.T)).sum(), X.std(axis=0), X.rechunk(2)[1:], X @ X, X.argmax(axis=1)]
)
def test_dasks_own_steps_do_not_wait_for_the_device(x):
    assert waits(x) and not any(waits(x))


@pytest.mark.parametrize(
    "x",
    [
        (X + 1).map_blocks(mine).sum(),
        X.map_blocks(partial(mine, a=1)),
        X.map_blocks(lambda x, block_id=None: x),
        X.map_overlap(mine, 1),
        da.apply_along_axis(mine, 0, X),
        da.coarsen(lambda x, axis=None: x.sum(axis), X, {0: 2}),
    ],
)
def test_a_users_function_is_found_wherever_dask_puts_it(x):
    assert any(waits(x))


@pytest.mark.parametrize("given", [Mine(), [{"a": mine}], [0] * 2000])
def test_an_input_may_bring_a_users_code(given):
    task = Task("t", np.add, TaskRef("given"), 1)
    assert holds_users_code(task, {"given": given})
    assert not holds_users_code(task, {"given": [{"a": np.ones(2)}]})


@pytest.mark.parametrize(
    ("pool_limit", "sharers", "free_gib", "shrunken"),
    [
        ("auto", 1, 79, False),
        ("auto", 1, 60, False),
        ("auto", 1, 11, True),
        ("auto", 2, 45, False),
        ("auto", 2, 11, True),
        ("auto", 16, 15, False),
        ("100%", 1, 79, False),
        ("70%", 1, 23, True),
        ("8 GiB", 1, 11, False),
    ],
)
def test_a_pool_is_shrunken_if_much_of_it_is_missing(pool_limit, sharers, free_gib, shrunken):
    options, free = Options.load({"pool_limit": pool_limit}), free_gib * GiB
    limit, _ = choose_limits(options, (free, CARD), GiB, sharers)
    assert is_shrunken(limit, free, CARD, is_automatic=pool_limit == "auto") == shrunken


@pytest.mark.parametrize(
    ("started", "transports", "cache", "keeps"),
    [
        (True, "tcp cuda_ipc", "", True),
        (True, "tcp cuda_ipc", "n", False),
        (True, "tcp cuda_copy", "", False),
        (False, "tcp cuda_ipc", "", False),
    ],
)
def test_only_ucx_with_cached_ipc_holds_a_peers_pool(
    monkeypatch, started, transports, cache, keeps
):
    module = SimpleNamespace(ucxx=object() if started else None)
    monkeypatch.setitem(sys.modules, "distributed_ucxx.ucxx", module)
    monkeypatch.setattr(ucxx, "has_transport", transports.split().__contains__)
    monkeypatch.setenv("UCX_CUDA_IPC_CACHE", cache)
    assert ucxx.keeps_ipc_mappings() == keeps
