"""A kernel traced with CuPy's library gives what CuPy gives, special values included."""

import operator

import numpy as np
import pytest

from dask_devbuf._backends.discovery import create_backend
from dask_devbuf._kernels.cuda.cupy_library import CUPY
from dask_devbuf._kernels.launch import Runner
from dask_devbuf._kernels.library import NUMPY
from dask_devbuf._kernels.ops import COMPLEX_FUNCTIONS
from dask_devbuf._kernels.tracer import Trace
from tests.backends.helpers import card_only
from tests.kernels.cuda.harness import Case
from tests.kernels.cuda.operations import DTYPES, all_pairs, assert_same, is_exact, ufuncs_of
from tests.support import missing_for

pytestmark = pytest.mark.gpu

if not missing_for("gpu"):
    import cupy


@pytest.fixture
def runner():
    return Runner(create_backend("cuda", 0).kernels, cupy.empty)


def assert_like_cupy(runner, dtype, exact, rounded=None):
    """Each function takes two arrays. Those that are *rounded* may differ by 4 ulp."""
    functions = exact | (rounded or {})
    case = all_pairs(lambda x, y: [f(x, y) for f in functions.values()], np.dtype(dtype), CUPY)
    fused, unfused = case.run(runner, cupy.asarray), case.func(*case.inputs(cupy.asarray))
    for name, found, expected in zip(functions, fused, unfused, strict=True):
        assert_same(found.get(), expected.get(), exact=name in exact, message=name)


def taking_two(*names):
    ufuncs = {name: getattr(np, name) for name in names}
    return {name: lambda *xs, f=f: f(*xs[: f.nin]) for name, f in ufuncs.items()}


def in_place_power(x, exponent):
    x = x.copy()
    x **= exponent
    return x


def test_floats_follow_cupy_where_it_differs_from_numpy(runner):
    exact = taking_two("floor_divide", "remainder", "minimum", "fmax", "rad2deg") | {
        "clip to arrays": lambda x, y: np.clip(x, y, x.dtype.type(2)),
        "clip on one side": lambda x, y: x.clip(None, y),
        "round": lambda x, y: np.round(x, 1),
        "round to tens": lambda x, y: x.round(-1),
        "isclose": lambda x, y: np.isclose(x, y, rtol=0.5, equal_nan=True),
        "isclose to a number": lambda x, y: np.isclose(x, 0.1, rtol=0.0, atol=0.0),
        "angle": lambda x, y: np.angle(x),
        "root": lambda x, y: x**0.5,
    }
    rounded = {
        "power": lambda x, y: np.power(x, 0.5),
        "power in place": lambda x, y: in_place_power(x, 0.5),
    }
    assert_like_cupy(runner, "f4", exact, rounded)


def test_integers_follow_cupy_where_it_differs_from_numpy(runner):
    exact = taking_two("fmod", "floor_divide")
    exact["clip beyond the range"] = lambda x, y: x.clip(1e19, None)
    assert_like_cupy(runner, "i8", exact)


def test_complex_numbers_follow_cupy_where_it_differs_from_numpy(runner):
    rounded = taking_two("multiply", "divide", "log", "tan")
    rounded["angle"] = lambda x, y: np.angle(x, deg=True)
    assert_like_cupy(runner, "c16", {}, rounded)


def test_results_lie_in_memory_as_cupys_do(runner):
    x = cupy.empty((3, 4), "f4").T
    for func in (operator.neg, lambda x: x.copy(), lambda x: x.astype("f4")):
        value = func(Trace(runner.target, CUPY).read(x))
        assert runner.empty(value.layout, value.dtype).strides == func(x).strides


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_ufunc_gives_cupys_values(runner, dtype):
    # C leaves a shift beyond the width undefined.
    names = [ufunc.__name__ for ufunc in ufuncs_of(dtype) if "shift" not in ufunc.__name__]
    # CuPy's own versions for complex64 are not within 4 ulp.
    names = [name for name in names if dtype != "c8" or name not in map(str, COMPLEX_FUNCTIONS)]
    exact = [name for name in names if is_exact(name, dtype)]
    rounded = [name for name in names if name not in exact]
    assert_like_cupy(runner, dtype, taking_two(*exact), taking_two(*rounded))


@card_only
def test_denormals_are_flushed_as_the_library_does(runner):
    tiny = np.array([1e-40], "f4")
    flushed, kept = (
        Case(np.add, (tiny, tiny), library=library).run(runner, cupy.asarray)[0].item()
        for library in (CUPY, NUMPY)
    )
    assert (flushed, kept) == ((cupy.asarray(tiny) * 2).item(), (tiny + tiny).item())
