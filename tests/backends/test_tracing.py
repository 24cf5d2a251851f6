import itertools

import numpy as np
import pytest

from dask_devbuf._backends.tracing import C_TYPES, EXPRESSIONS, CannotFuse, trace

UFUNCS = sorted({key.partition(":")[0] for key in EXPRESSIONS})
F8 = np.dtype("f8")
SAMPLE = np.array([0, 1, 2, 3, 100])


def traced(func, *arrays):
    """What the steps of *func* give before the last cast, which would hide a wrong dtype."""
    program = trace(func, [array.dtype for array in arrays], F8)
    (result,) = program.steps[-1].operands
    found = program._replace(steps=program.steps[: result + 1]).evaluate(arrays)
    assert found.dtype == program.steps[result].dtype
    return found


def assert_like_numpy(func, *arrays):
    with np.errstate(all="ignore"):
        found, expected = traced(func, *arrays), func(*(array.copy() for array in arrays))
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("name", UFUNCS)
def test_ufuncs_promote_as_in_numpy_or_decline(name):
    ufunc, fused = getattr(np, name), 0
    for dtypes in itertools.product(C_TYPES, repeat=ufunc.nin):
        try:
            assert_like_numpy(ufunc, *(SAMPLE.astype(dtype) for dtype in dtypes))
            fused += 1
        except CannotFuse:
            pass
    assert fused >= 2


@pytest.mark.parametrize("dtype", ["?", "u1", "i4", "f4", "f8"])
@pytest.mark.parametrize("scalar", [True, 2, 2.5, np.int16(2), np.float32(2), np.float64(2)])
def test_pythons_scalars_are_weak_and_numpys_are_not(dtype, scalar):
    for func in (
        lambda x: x + scalar,
        lambda x: scalar * x,
        lambda x: scalar < x,
        lambda x: np.where(x > 1, x, scalar),
    ):
        assert_like_numpy(func, SAMPLE.astype(dtype))


def in_place(x):
    y = x * 2
    y += x
    y *= 0.5
    return y


def changes_a_copy(copy):
    def func(x):
        y = copy(x)
        y += 1
        return x + y

    return func


FUSED = {
    "powers": lambda x: x**1 + x**2 + x**3 + x**4 + x**5 + 2**x,
    "root": lambda x: x**0.5,
    "clip": lambda x: np.clip(x, 1, 2) + x.clip(2) + x.clip(None, 1),
    "where of scalars": lambda x: np.where(x, 1, 0),
    "astype": lambda x: x.astype("i2") // 2,
    "identity": lambda x: x,
    "in place": in_place,
    "astype copies": changes_a_copy(lambda x: x.astype(x.dtype)),
    "astype may not copy": changes_a_copy(lambda x: x.astype(x.dtype, copy=False)),
    "copy copies": changes_a_copy(lambda x: x.copy()),
    "a first power copies": changes_a_copy(lambda x: x**1),
}


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("func", FUSED.values(), ids=FUSED)
def test_functions_give_numpys_values(func, dtype):
    assert_like_numpy(func, SAMPLE.astype(dtype))


DECLINED = {
    "branches on the data": lambda x: x if x > 0 else -x,
    "converts its argument": np.asarray,
    "numpy.cumsum": np.cumsum,
    "numpy.add in a way": np.add.reduce,
    "numpy.modf in a way": lambda x: np.modf(x)[0],
    "numpy.floor_divide on float64": lambda x: x // 2,
    "computes in float16": lambda x: x.astype("f2"),
    "a complex that is not": lambda x: x * 1j,
    "a ndarray that is not": lambda x: x + SAMPLE,
    "a ndarray that is not one": lambda x: np.where(x > 0, x, SAMPLE),
    "a ndarray that is not one of": lambda x: np.where(SAMPLE > 0, x, x),
    "OverflowError": lambda x: x.astype("u1") + 300,
    "AttributeError": lambda x: x.shape,
    "returns a float": lambda x: 1.0,
}


@pytest.mark.parametrize("reason", DECLINED)
def test_what_has_no_kernel_is_declined_with_the_reason(reason):
    with pytest.raises(CannotFuse, match=reason):
        trace(DECLINED[reason], [F8], F8)


def test_constants_are_arguments_so_one_kernel_serves_every_value():
    two, three = (trace(np.multiply, [F8, factor], F8) for factor in (2, 3))
    assert two.steps == three.steps
    assert (two.constants, three.constants) == ((2,), (3,))


@pytest.mark.gpu
def test_cupys_ufuncs_are_traced_as_numpys():
    import cupy

    for name in set(UFUNCS) - {"invert", "bitwise_and", "bitwise_or", "bitwise_xor"}:
        args = [np.dtype("i8") if name == "floor_divide" else F8] * getattr(np, name).nin
        assert trace(getattr(cupy, name), args, F8) == trace(getattr(np, name), args, F8), name
    assert trace(lambda x: cupy.where(x > 0, x, 1), [F8], F8).steps[-2].name == "where"


@pytest.mark.gpu
def test_a_users_kernel_is_not_taken_for_the_ufunc_of_its_name():
    import cupy

    kernel = cupy.ElementwiseKernel("T x", "T y", "y = x + 1", "square")
    with pytest.raises(CannotFuse, match="the kernel square"):
        trace(kernel, [F8], F8)
