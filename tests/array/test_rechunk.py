import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_devbuf.array as dba
from dask_devbuf.array._rechunk import crossing, plan
from dask_devbuf.array._rechunk.call import normalized
from tests.array.strategies import chunkings, data, shapes
from tests.support import values


def planned(x, chunks, workers=2, pool_limit=None, places=None):
    """The graph that a cluster would get."""
    return plan.plan_exchange(x, normalized(x, chunks), workers, pool_limit, places or {})


@settings(max_examples=100)
@given(st.data(), shapes(0, 12), st.integers(1, 9), st.sampled_from([None, 64, 1024]))
def test_every_plan_keeps_the_values(local, monkeypatch, draws, shape, workers, pool_limit):
    draw = draws.draw
    monkeypatch.setattr(crossing, "LARGEST_PACK", draw(st.sampled_from([64, 2**20])))
    monkeypatch.setattr(plan, "SMALLEST_REGION", crossing.LARGEST_PACK // 8)
    monkeypatch.setattr(plan, "PACKS_PER_CHUNK", draw(st.sampled_from([1, 16])))
    array = draw(data(shape))
    x = dba.asarray(array, draw(chunkings(shape)))
    chunks = draw(chunkings(shape) | st.integers(2, 3))
    places = {i: [sum(i) % workers] for i in np.ndindex(x.numblocks) if i[:1] != (1,)}
    result = planned(x, chunks, workers, pool_limit, draw(st.sampled_from([{}, places])))
    np.testing.assert_array_equal(values(result), array, strict=True)
    for index in list(np.ndindex(result.numblocks))[: 3 * bool(shape)]:
        block = result.blocks[index]
        assert values(block).shape == block.shape


@pytest.mark.parametrize(
    "chunks",
    [3, -1, "auto", "200 B", (2, None), [-1, 4], {0: 5}, {-1: "auto"}, {0: None}, ((1, 9), (12,))],
    ids=str,
)
def test_chunks_are_spelled_as_for_dask(chunks):
    x = da.ones((10, 12), chunks=(4, 5))
    assert dba.rechunk(x, chunks).chunks == x.rechunk(chunks).chunks


def test_a_small_pool_bounds_what_a_task_reads(local):
    array = np.arange(64.0 * 64).reshape(64, 64)
    x = dba.asarray(array, (1, -1))
    result = planned(x, (-1, 1), pool_limit=16 * 64 * 8)
    assert max(len(task.dependencies) for task in result.dask.values()) <= 8
    np.testing.assert_array_equal(values(result), array)


def test_the_graph_grows_in_step_with_the_chunks():
    def size(count):
        graph = planned(da.ones((count, count), chunks=(1, -1)), (-1, 1)).dask.layers
        tasks = next(layer for name, layer in graph.items() if name.startswith("rechunk"))
        return np.array([len(tasks), sum(len(task.dependencies) for task in tasks.values())])

    assert (size(2000) / size(200) < [11, 35]).all()


@pytest.mark.parametrize("workers", [40, 100])
def test_on_a_large_cluster_the_data_goes_by_way_of_other_grids(local, workers):
    array = np.arange(100.0 * 100).reshape(100, 100)
    result = planned(dba.asarray(array, (1, -1)), (-1, 1), workers)
    assert any(key[0].startswith("rechunk-leg") for key in result.dask)
    assert len(result.dask) < 30 * 100
    np.testing.assert_array_equal(values(result), array)


@pytest.mark.parametrize("chunks", [{1: 4}, {1: 1}, (None, (3, 0, 1))], ids=str)
def test_an_axis_of_unknown_length_keeps_its_chunks(local, chunks):
    array = np.arange(24.0).reshape(6, 4)
    x = da.from_array(array, 2)
    result = dba.rechunk(x[x[:, 0] > 5], chunks)
    assert result.chunks[1] == x.rechunk(chunks).chunks[1]
    np.testing.assert_array_equal(values(result), array[2:])


@pytest.mark.parametrize("chunks", ["auto", {1: "auto"}, (-1, "1 KiB")], ids=str)
def test_automatic_chunks_beside_an_empty_axis(local, chunks):
    array = np.zeros((0, 6))
    for result in dba.rechunk(dba.asarray(array, (1, 3)), chunks), dba.asarray(array, chunks):
        np.testing.assert_array_equal(values(result), array, strict=True)


def test_bad_calls_get_clear_errors():
    x = da.ones(10, chunks=5)
    with pytest.raises(ValueError, match="add up"):
        dba.rechunk(x, ((3, 3),))
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        dba.rechunk(x[x > 0], 2)
    with pytest.raises(ValueError, match="method='disk'"):
        dba.rechunk(x, 2, method="disk")
