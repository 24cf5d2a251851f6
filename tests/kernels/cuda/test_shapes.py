"""Every shape of kernel gives NumPy's values, under g++'s sanitizer and on a GPU."""

import functools
import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from dask_devbuf._backends.discovery import create_backend
from dask_devbuf._kernels.folds import fold
from dask_devbuf._kernels.launch import Runner
from dask_devbuf._kernels.library import NUMPY
from dask_devbuf._kernels.nodes import INT64, arguments, literal
from dask_devbuf._kernels.program import LONGEST_CHAIN, Reduction, routine
from dask_devbuf._kernels.tracer import Trace
from dask_devbuf._kernels.ufuncs import maximum
from tests.kernels.cuda.harness import Case, compiled_runner, fenced, fenced_copy
from tests.kernels.cuda.shapes import SHAPES, difference, whole


def random_case(seed):
    """Two operands of three axes, each stepped, broadcast and laid out in its own way."""
    rng = np.random.default_rng(seed)
    shape = rng.choice([1, 3, 8, 17, 36], 3)
    orders = [rng.permutation(3) for _ in range(2)]
    steps = rng.choice([1, 1, 1, -1, 2], (2, 3))
    repeats = rng.random(3) < 0.2

    def views(*arrays):
        x, y = (
            array.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in each)]
            for array, order, each in zip(arrays, orders, steps, strict=True)
        )
        return x, y[tuple(slice(1 if repeat else None) for repeat in repeats)]

    lengths = (shape * abs(each) for each in steps)
    arrays = tuple(whole(*each[order]) for each, order in zip(lengths, orders, strict=True))
    axes = tuple(np.flatnonzero(rng.random(3) < 0.4).tolist())
    return Case(difference, arrays, views, ("sum",) if axes else (), axes)


CASES = SHAPES | {f"random layout {seed}": random_case(seed) for seed in range(20)}


def assert_matches(case, found):
    for result, expected in zip(found, case.expected(), strict=True):
        tolerance = 1e-13 if "squares" in case.reductions else 0
        np.testing.assert_allclose(result, expected, tolerance, strict=True)


def into_one_array(runner, axis):
    """A sum and a maximum, as strided and reversed slices of one array, between other values."""
    x = whole(1100, 132)
    value = Trace(runner.target, NUMPY).read(fenced_copy(x))
    kept = (1, 132) if axis == 0 else (1100, 1)
    out = fenced((*kept, 3), "f4")
    out[...] = 99
    folds = [fold(name, value.element, x.dtype) for name in ("sum", "max")]
    runner.reduce(folds, x.shape, [axis], [out[..., 0], out[::-1, ::-1, 2]])
    sums, maxima = x.sum(axis, keepdims=True), x.max(axis, keepdims=True)
    return out, np.stack([sums, np.full_like(sums, 99), maxima[::-1, ::-1]], -1)


def far_apart(values):
    """A copy whose rows run backwards through 5 GiB, of which only they are ever touched."""
    step = 2**27
    memory = np.empty(len(values) * step, values.dtype)
    rows = as_strided(memory, values.shape, (step, 1))[::-1]
    rows[...] = values
    return rows


BYTES = (whole(40, 40, dtype="i1"),)
WIDE = {
    "packs": Case(difference, BYTES, lambda x: (x, x[0])),
    "tiles": Case(difference, BYTES, lambda x: (x, x.T)),
    "rows": Case(np.negative, BYTES, reductions=("sum",), axes=(1,)),
    "reduced tiles": Case(difference, BYTES, lambda x: (x, x.T), ("sum",)),
}


def odd_booleans(runner):
    x = fenced_copy(np.array([0, 1, 2, 255], "u1")).view(bool)
    return runner.evaluate([(~Trace(runner.target, NUMPY).read(x)).astype("i4")])[0]


def chains(runner, shape, axes):
    """Count the elements of each result, and the most that one state took in a row."""
    x = fenced(shape, "f4")
    zero = literal(0, INT64)
    count, run, longest, *other = arguments([INT64] * 6)
    reduction = Reduction(
        empty=routine([zero] * 3),
        add=routine([count + 1, run + 1, maximum(longest, run + 1)]),
        merge=routine([count + other[0], zero, maximum(longest, other[2])]),
        finish=routine([count, longest]),
    )
    kept = tuple(1 if axis in axes else length for axis, length in enumerate(shape))
    outputs = [fenced(kept, INT64) for _ in range(2)]
    element = Trace(runner.target, NUMPY).read(x).element
    runner._run([element], reduction, shape, axes, outputs)
    return outputs


CHAINS = [((100_003,), (0,)), ((1100, 132), (0,))]


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    jobs = itertools.chain(
        (case.run for case in CASES.values()),
        (functools.partial(case.run, upload=far_apart) for case in WIDE.values()),
        (functools.partial(into_one_array, axis=axis) for axis in (0, 1)),
        (functools.partial(chains, shape=shape, axes=axes) for shape, axes in CHAINS),
        [odd_booleans],
    )
    return compiled_runner(jobs, tmp_path_factory.mktemp("kernels"))


@pytest.fixture
def no_undefined_behaviour(capfd):
    yield
    assert "runtime error" not in capfd.readouterr().err


pytestmark = pytest.mark.usefixtures("no_undefined_behaviour")


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_kernels_give_numpys_values(runner, case):
    assert_matches(case, case.run(runner))


@pytest.mark.parametrize("case", WIDE.values(), ids=WIDE)
def test_offsets_beyond_32_bits_do_not_wrap(runner, case):
    assert_matches(case, case.run(runner, far_apart))


@pytest.mark.parametrize("axis", [0, 1])
def test_outputs_can_be_slices_of_one_array(runner, axis):
    np.testing.assert_array_equal(*into_one_array(runner, axis))


@pytest.mark.parametrize(("shape", "axes"), CHAINS)
def test_every_element_is_added_once_and_no_chain_is_too_long(runner, shape, axes):
    counts, longest = chains(runner, shape, axes)
    assert (counts == shape[0]).all()
    assert (longest == LONGEST_CHAIN).all()


def test_any_nonzero_byte_is_true(runner):
    assert odd_booleans(runner).tolist() == [1, 0, 0, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in SHAPES if "sliding" not in name])
def test_the_kernels_give_numpys_values_on_cupys_arrays(name):
    import cupy

    runner = Runner(create_backend("cuda", 0).kernels, cupy.empty)
    assert_matches(SHAPES[name], [out.get() for out in SHAPES[name].run(runner, cupy.asarray)])
