import gc

import numpy as np

from dask_devbuf._fusion.results import HostResults
from tests.support import MiB

F8 = np.dtype("f8")
SHAPE = (512, 512)


def test_memory_is_reused_only_when_the_last_view_has_died():
    results = HostResults(100 * MiB)
    first = results.empty(SHAPE, F8)
    address, view = first.ctypes.data, first[::2].T
    del first
    assert not np.shares_memory(second := results.empty(SHAPE, F8), view)
    del view
    assert results.empty(SHAPE, F8).ctypes.data == address != second.ctypes.data


def test_small_results_and_those_beyond_the_share_are_numpys_own():
    results = HostResults(8 * MiB)
    arrays = [results.empty(shape, F8) for shape in ((9,), SHAPE, SHAPE)]
    assert [array.flags.owndata for array in arrays] == [True, False, True]


def test_idle_memory_goes_back_once_nothing_asks_for_it():
    results = HostResults(100 * MiB)
    results.empty(SHAPE, F8)
    results.trim_if_unused()
    assert results.pool.stats().cached == 2 * MiB
    results.trim_if_unused()
    assert results.pool.stats().cached == 0


def test_a_result_outlives_the_plugin():
    array = HostResults(1000 * MiB).empty((4096, 2048), F8)
    gc.collect()
    array[...] = 1
    assert array.sum() == array.size
