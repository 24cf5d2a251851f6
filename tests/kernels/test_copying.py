"""Many strided pieces are copied at once, on every backend."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_devbuf._device.scheduler import current_device
from dask_devbuf._kernels.cuda.pieces import table_of
from dask_devbuf._kernels.host import copying
from dask_devbuf.array._chunks import on_host
from tests.support import examples

DTYPES = ["u1", "i2", "f4", "f8", "c16", "M8[s]", "S3"]


@st.composite
def windows(draw, shape):
    """The shape of a larger array, and a function that gives a view of it with *shape*."""
    order = draw(st.permutations(range(len(shape))))
    outer, index = [], []
    for axis in order:
        margin, step = draw(st.integers(0, 2)), draw(st.sampled_from([1, 1, 1, 2, -1]))
        outer.append(shape[axis] * abs(step) + margin)
        index.append((slice(margin, None), slice(None, None, step)))

    def view(x):
        for part in (0, 1):
            x = x[(*(pair[part] for pair in index), ...)]
        return x.transpose(*np.argsort(order).tolist())

    return tuple(outer), view


@settings(max_examples=examples(60))
@given(st.data())
def test_each_piece_arrives_and_nothing_around_it_changes(backend, draws):
    draw, device, random = draws.draw, current_device(), np.random.default_rng(0)
    pairs, checks = [], []
    for dtype in map(np.dtype, draw(st.lists(st.sampled_from(DTYPES), max_size=5))):
        shape = draw(st.lists(st.sampled_from([0, 1, 2, 4, 7, 40]), max_size=3))
        (into, target), (out_of, source) = draw(windows(shape)), draw(windows(shape))
        first, second = (
            random.integers(1, 100, (*each, dtype.itemsize), "u1").view(dtype)[..., 0]
            for each in (into, out_of)
        )
        on_device = device.upload(first)
        pairs.append((target(on_device), source(device.upload(second))))
        target(first)[...] = source(second)
        checks.append((on_device, first))
    device.backend.kernels.copy_all(pairs)
    for found, expected in checks:
        assert on_host(found).tobytes() == expected.tobytes()


@pytest.mark.parametrize("start", [0, 1, 63])
@pytest.mark.parametrize("run", [4096, 4159, 9001])
def test_the_host_streams_long_runs_wherever_they_start(start, run):
    rows = 2 * copying.STREAMS_FROM // (3 * run)
    source = np.random.default_rng(0).integers(1, 255, (3, rows + 1, run + 5), "u1")
    source, target = source[::-1, 1:, 2:-3], np.zeros((3, rows + 2, run + 64), "u1")
    expected, window = target.copy(), np.s_[:, 1:-1, start : start + run]
    expected[window] = source
    copying.copy_all([(target[window], source)])
    assert np.array_equal(target, expected)


def test_a_card_copies_rows_in_the_widest_units_that_they_allow():
    whole = np.empty((64, 64))
    pieces = [whole[:8], whole[:, 2:6], whole[:, 1:5], whole[:, 3], whole.view("u1")[:, 1:4]]
    pairs = [(np.empty_like(piece), piece) for piece in pieces]

    def address(x):
        return x.ctypes.data - (x if x.base is None else x.base).ctypes.data

    table = table_of(pairs, address)
    assert table.rows[:, 3:5].tolist() == [[16, 256], [16, 128], [8, 256], [8, 64], [1, 192]]
    assert (table.form.loops, table.blocks) == (2, 5)
