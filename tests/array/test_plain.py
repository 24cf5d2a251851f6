"""Every entry point takes what a device can hold exactly, and names what it cannot."""

import dask.array as da
import numpy as np
import pytest

import dask_devbuf as db
import dask_devbuf.array as dba
from tests.support import on_host, values

DEPTHS = np.array([3.0, -1.0, 5.0, 8.0])


class Angles(np.ndarray):
    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        return (getattr(ufunc, method)(*map(np.asarray, args), **kwargs) % 360).view(Angles)


class Tagged(np.ndarray):
    """It computes as any array does."""


def with_units(array):
    return pytest.importorskip("pint").Quantity(array, "m")


def sparse(array):
    return pytest.importorskip("scipy.sparse").csr_array(np.atleast_2d(array))


#: By a word of the refusal, what makes an array more than its elements.
WRAPPERS = {
    "mask": lambda array: np.ma.masked_less(array, 0),
    "units": with_units,
    "rules of its own": lambda array: array.view(Angles),
}

ENTRIES = {
    "asarray": lambda x: values(dba.asarray(x, 2)),
    "list": lambda x: values(dba.asarray([x, x]))[0],
    "chunks": lambda x: values(dba.asarray(da.zeros(4).map_blocks(lambda _: x, meta=DEPTHS[:0]))),
    "rechunk": lambda x: values(dba.rechunk(x, 3)),
    "elementwise": lambda x: values(dba.elementwise(np.positive, x)),
    "operand": lambda x: values(dba.elementwise(np.add, da.zeros(4, chunks=2), x)),
    "stencil": lambda x: values(dba.stencil(np.positive, x, 1)),
    "buffer": lambda x: db.DeviceBuffer.from_host(x).to_host(),
}


@pytest.mark.parametrize("entry", ENTRIES.values(), ids=ENTRIES)
@pytest.mark.parametrize("word", WRAPPERS)
def test_an_input_that_is_more_than_its_elements_is_refused(local, word, entry):
    with pytest.raises(TypeError, match=word):
        entry(WRAPPERS[word](DEPTHS))


@pytest.mark.parametrize("entry", ENTRIES.values(), ids=ENTRIES)
@pytest.mark.parametrize("source", [np.ma.array(DEPTHS, mask=False), DEPTHS.view(Tagged)])
def test_an_input_that_is_only_its_elements_is_taken(local, source, entry):
    np.testing.assert_array_equal(entry(source), DEPTHS, strict=True)


def test_a_sparse_input_is_refused():
    with pytest.raises(TypeError, match=r"is sparse.*todense"):
        dba.asarray(sparse(DEPTHS))


@pytest.mark.filterwarnings("ignore:elementwise runs")
@pytest.mark.parametrize("options", [{}, {"dtype": float}, {"reduce": "min"}], ids=str)
@pytest.mark.parametrize("word", WRAPPERS)
def test_a_result_that_is_more_than_its_elements_is_refused(local, word, options):
    def wrapped(tile):
        return WRAPPERS[word](np.asarray(on_host(tile)))

    with pytest.raises(TypeError, match=f"the result of func.*{word}"):
        values(dba.elementwise(wrapped, DEPTHS, **options))
