"""A small worker's budgets leave room for the process itself."""

from contextlib import ExitStack

import pytest
from distributed.spill import SpillBuffer

from dask_devbuf._worker.memory.headroom import MOST_IDLE, lower_dasks_target, usable_memory
from tests.clusters import cluster_client
from tests.probes import ask, status
from tests.support import MiB


@pytest.mark.parametrize(("limit", "idle"), [(1280 * MiB, 250 * MiB), (2600 * MiB, MOST_IDLE)])
def test_an_ordinary_worker_keeps_its_budgets(limit, idle, tmp_path):
    results = SpillBuffer(tmp_path, target=limit // 2)
    with ExitStack() as undo:
        lower_dasks_target(undo, results, limit, idle)
        assert (usable_memory(limit, idle), results.n) == (limit, limit // 2)


def test_dasks_target_is_lowered_until_the_plugin_goes_unless_it_is_off(tmp_path):
    on, off = SpillBuffer(tmp_path / "on", target=600), SpillBuffer(tmp_path / "off", target=2**62)
    with ExitStack() as undo:
        for results in (on, off):
            lower_dasks_target(undo, results, 1000, 400)
        assert (on.n, off.n) == (300, 2**62)
    assert on.n == 600


def test_a_full_default_pool_and_the_process_fit_in_a_small_worker():
    def sizes(dask_worker):
        return dask_worker.monitor.get_process_memory(), dask_worker.data.fast.n

    with cluster_client("host", n_workers=1, memory_limit=640 * MiB, pool_limit="auto") as client:
        (idle, target), pool = ask(client, sizes), status(client)["pool"]["limit"]
    assert 0.7 * 640 * MiB < idle + pool < 0.85 * 640 * MiB
    assert idle + target < 0.75 * 640 * MiB
