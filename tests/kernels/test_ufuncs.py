"""Every ufunc, cast and function that has a kernel, on special values, against NumPy."""

import itertools

import mpmath
import numpy as np
import pytest

from dask_devbuf._kernels.library import NUMPY
from dask_devbuf._kernels.ops import COMPLEX_FUNCTIONS, FUNCTIONS
from dask_devbuf._kernels.ufuncs import numpy_name
from tests.kernels.rig import ALL_DTYPES, assert_close, assert_identical, special_values

INEXACT = {"float_power", *map(numpy_name, FUNCTIONS)}
INEXACT_IF_COMPLEX = {"multiply", "divide", "square", "absolute", *map(str, COMPLEX_FUNCTIONS)}
#: Between 0.0 and -0.0, NumPy's own choice in these depends on the position in the array.
EITHER_ZERO = {"fmin", "fmax"}


def ufuncs_of(dtype):
    """Return the ufuncs that NumPy computes in exactly this dtype."""
    for name, kind in NUMPY.ufuncs:
        ufunc = getattr(np, name, None)
        if kind == dtype.kind and isinstance(ufunc, np.ufunc):
            loop = ufunc.resolve_dtypes((*[dtype] * ufunc.nin, None))
            if loop[0] == dtype or name.startswith("logical"):
                yield ufunc


def all_pairs(dtype):
    return [grid.ravel() for grid in np.meshgrid(*[special_values(dtype)] * 2)]


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_ufuncs_give_numpys_values_for_special_operands(rig, dtype):
    operands, ufuncs = all_pairs(dtype), list(ufuncs_of(dtype))
    results = rig.run(lambda *args: [ufunc(*args[: ufunc.nin]) for ufunc in ufuncs], *operands)
    assert len(ufuncs) > 20
    for ufunc, found in zip(ufuncs, results, strict=True):
        name, expected = ufunc.__name__, ufunc(*operands[: ufunc.nin])
        if name in (INEXACT_IF_COMPLEX if dtype.kind == "c" else INEXACT):
            assert_close(found, expected, 4, name)
        else:
            assert_identical(found, expected, name, zeros=name not in EITHER_ZERO)


@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", "i8", "u8", "f4", "f8"])
def test_divisions_are_exact_for_operands_of_any_size(rig, dtype):
    random = np.random.default_rng(0)
    if dtype.startswith("f"):
        a, b = (random.normal(size=(2, 20000)) * 10.0 ** random.integers(-9, 9, (2, 20000))).astype(
            dtype
        )
        a[::2] = b[::2] * random.integers(0, 1000, 10000).astype(dtype)
    else:
        bits = 8 * np.dtype(dtype).itemsize
        a, b = np.frombuffer(random.bytes(2 * 20000 * bits // 8), dtype).reshape(2, -1)
        # Sorted, so that whole vectors are small.
        a = a >> np.sort(random.integers(0, bits, 20000).astype(dtype))
        b = b >> np.sort(random.integers(bits // 4, bits, 20000).astype(dtype))
    ufuncs = np.floor_divide, np.remainder, np.fmod
    results = rig.run(lambda a, b: [ufunc(a, b) for ufunc in ufuncs], a, b)
    for ufunc, found in zip(ufuncs, results, strict=True):
        assert_identical(found, ufunc(a, b), ufunc.__name__)


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize("source", ALL_DTYPES, ids=str)
def test_casts_within_range_equal_numpys(rig, source):
    values = special_values(source)
    results = rig.run(lambda x: [x.astype(dtype) for dtype in ALL_DTYPES], values)
    for dtype, found in zip(ALL_DTYPES, results, strict=True):
        within = np.ones(values.shape, bool)
        if source.kind in "fc" and dtype.kind in "iu":
            within = (values.real > np.iinfo(dtype).min - 1) & (values.real < np.iinfo(dtype).max)
        assert_identical(found[within], values.astype(dtype)[within], str(dtype))


FUNCTIONS_OF_TWO = {
    "where": lambda a, b: np.where(a > b, a, 1),
    "where a number": lambda a, b: np.where(a, b, 2.5),
    "clip": lambda a, b: np.clip(a, 0, 2),
    "clip by arrays": lambda a, b: np.clip(a, b, b + 1),
    "clip crossed": lambda a, b: a.clip(3, 1),
    "clip by NaN": lambda a, b: a.clip(np.nan, 1.0),
    "clip below": lambda a, b: a.clip(min=1),
    "clip above": lambda a, b: np.clip(a, None, 1),
    "square": lambda a, b: a**2,
    "root": lambda a, b: a**0.5,
    "root by ufunc": lambda a, b: np.power(a, 0.5),
    "inverse": lambda a, b: a**-1.0,
    "zeroth and first": lambda a, b: a**0 + b**1,
    "nan_to_num": lambda a, b: np.nan_to_num(a),
    "nan_to_num given": lambda a, b: np.nan_to_num(a, nan=3, posinf=4, neginf=-5),
    "isclose": lambda a, b: np.isclose(a, b, rtol=0.3, equal_nan=True),
    "isclose to a number": lambda a, b: np.isclose(a, 2, atol=0.6),
    "round": lambda a, b: np.round(a / 7, 2) + (b / 3).round() + np.around(a * 7.0, -1),
    "parts": lambda a, b: a.real + b.imag,
    "like": lambda a, b: np.zeros_like(a) + np.ones_like(a, "i2") * np.full_like(b, 3),
}


@pytest.mark.parametrize("dtype", ["u1", "i8", "f4", "f8"])
def test_functions_and_methods_equal_numpys(rig, dtype):
    operands = all_pairs(np.dtype(dtype))
    results = rig.run(lambda a, b: [f(a, b) for f in FUNCTIONS_OF_TWO.values()], *operands)
    for (name, func), found in zip(FUNCTIONS_OF_TWO.items(), results, strict=True):
        assert_identical(found, func(*operands), name)


def test_whole_powers_of_integers_wrap_as_numpys_do(rig):
    values, exponents = special_values(np.dtype("i4")), (0, 1, 3, 10, 77)
    for exponent, found in zip(
        exponents, rig.run(lambda x: [x**n for n in exponents], values), strict=True
    ):
        assert_identical(found, values**exponent)


def spread(random, low, high, count=150):
    """Draw numbers evenly over the range, and then over the orders of magnitude within it."""
    even = random.uniform(low, high, count)
    return np.concatenate([even, even * 10.0 ** random.uniform(-12, 0, count)])


#: The range that is drawn from, and the true function.
TRUE = {
    **{name: (-1e4, 1e4, getattr(mpmath, name)) for name in ("sin", "cos", "tan")},
    **{name: (-80, 80, getattr(mpmath, name)) for name in ("sinh", "cosh", "tanh", "exp", "expm1")},
    **{f"arc{n}": (-1, 1, getattr(mpmath, f"a{n}")) for n in ("sin", "cos", "tanh")},
    **{f"arc{n}": (-1e3, 1e3, getattr(mpmath, f"a{n}")) for n in ("tan", "sinh")},
    **{name: (0, 3, getattr(mpmath, name)) for name in ("log", "log10", "log1p", "cbrt")},
    "log2": (0, 3, lambda x: mpmath.log(x, 2)),
    "exp2": (-100, 100, lambda x: 2**x),
    "arctan2": (-9, 9, mpmath.atan2),
    "hypot": (-9, 9, mpmath.hypot),
    "power": (0, 20, mpmath.power),
}


def true_values(function, operands, dtype):
    with mpmath.workprec(200):
        exact = [
            function(*map(mpmath.mpmathify, row))
            for row in zip(*(x.tolist() for x in operands), strict=True)
        ]
        return np.array(
            [complex(x) if np.dtype(dtype).kind == "c" else float(x) for x in exact]
        ).astype(dtype)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_transcendental_functions_are_within_four_ulp_of_the_truth(rig, dtype):
    random = np.random.default_rng(0)
    for name, (low, high, function) in TRUE.items():
        ufunc = getattr(np, name)
        operands = [spread(random, low, high).astype(dtype) for _ in range(ufunc.nin)]
        assert_close(rig.run(ufunc, *operands), true_values(function, operands, dtype), 4, name)


def test_doubles_at_the_edges_of_each_series_are_within_two_ulp(rig):
    turns = np.array([1, 2, 3, 355, 10**6 + 1, 2**29 - 1, 2**40, 1e200]) * np.pi / 2
    tiny = [5e-324, 1e-310, 2.3e-308]
    edges = {
        "sin": [*turns, *-turns, *tiny],
        "cos": [*turns, *np.nextafter(turns, 0)],
        "exp": [709.78, 709.79, -708.5, -740, -745.1, -746, 1e300, -1e300, *tiny],
        "log": [*tiny, 1 - 2**-53, 1 + 2**-52, 0.5**0.5, 2**0.5, 1.7e308],
        "sinh": [*tiny, 1e-9, 0.34, 0.35, 1.04, 37, -707.9, 710.4, 711],
        "tanh": [*tiny, 0.17, 0.35, 18.7, 19.1, 21, 1e300],
    }
    for name, points in edges.items():
        x = np.array(points)
        bounded = np.clip(x, -1e4, 1e4) if name in ("exp", "tanh") else x
        expected = true_values(getattr(mpmath, name), [bounded], "f8")
        assert_close(rig.run(getattr(np, name), x), expected, 2, name)


@pytest.mark.parametrize("backend", ["host"], indirect=True)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_results_that_people_expect_to_be_exact_are(rig, dtype):
    n = np.arange(11, dtype=dtype)
    tens, twos = (np.array([base**i for i in range(11)], dtype) for base in (10, 2))
    assert_identical(rig.run(lambda n: 10**n, n), tens)
    assert_identical(rig.run(lambda n: 2**n, n), twos)
    for base, log, first in (10, np.log10, 0), (2, np.log2, np.finfo(dtype).minexp):
        exponents = np.arange(first, int(log(np.finfo(dtype).max / 2)) + 1)
        powers = np.array([float(base ** int(exponent)) for exponent in exponents], dtype)
        assert_identical(rig.run(log, powers), exponents.astype(dtype))
    assert_identical(rig.run(lambda n: n**5, n), np.arange(11.0).astype(dtype) ** 5)
    assert_identical(rig.run(np.hypot, 3 * n, 4 * n), 5 * n)
    assert_identical(rig.run(lambda n: np.cos(n * 0) * np.exp(n * 0), n), np.ones_like(n))


@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_complex_functions_are_within_four_ulp_of_the_truth(rig, dtype):
    a, b = np.random.default_rng(0).normal(size=(2, 200, 2)).view("c16")[..., 0].astype(dtype)
    unary = {name: getattr(mpmath, name) for name in sorted(map(str, COMPLEX_FUNCTIONS))}
    binary = {"multiply": mpmath.fmul, "divide": mpmath.fdiv}
    for name, function in itertools.chain(unary.items(), binary.items()):
        operands = [a, b][: getattr(np, name).nin]
        assert_close(
            rig.run(getattr(np, name), *operands), true_values(function, operands, dtype), 4, name
        )
    assert_close(rig.run(np.angle, a), true_values(mpmath.arg, [a], a.real.dtype), 4)
