"""Every operation gives NumPy's values with no undefined behaviour, and NVRTC compiles it."""

import numpy as np
import pytest

from dask_devbuf._kernels.cuda.cupy_library import CUPY
from dask_devbuf._kernels.launch import Runner
from dask_devbuf._kernels.ops import COMPLEX_FUNCTIONS, Op
from tests.kernels.cuda.cubins import cubin_of
from tests.kernels.cuda.harness import (
    Case,
    NumpyTarget,
    codes_of,
    compiled_runner,
    fenced,
    joined,
)
from tests.kernels.cuda.operations import (
    DTYPES,
    all_pairs,
    assert_same,
    cast_cases,
    is_exact,
    ufunc_case,
    ufuncs_of,
)

UFUNCS = {dtype: ufunc_case(dtype) for dtype in DTYPES}
CASTS = list(cast_cases())
SCALARS = Case(
    lambda x: [np.where(x, dtype.type(1), dtype.type(0)) for dtype in DTYPES],
    (np.array([True, False]),),
)
CASES = [*UFUNCS.values(), *CASTS, SCALARS]
#: NumPy's choice between 0.0 and -0.0 in these depends on the processor.
EITHER_ZERO = {"minimum", "maximum", "fmin", "fmax"}


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    return compiled_runner([case.run for case in CASES], tmp_path_factory.mktemp("kernels"))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_ufuncs_give_numpys_values(runner, dtype, capfd):
    case = UFUNCS[dtype]
    for ufunc, *results in zip(ufuncs_of(dtype), case.run(runner), case.expected(), strict=True):
        name = ufunc.__name__
        exact, zero_signs = is_exact(name, dtype), name not in EITHER_ZERO
        assert_same(*results, exact=exact, zero_signs=zero_signs, message=name)
    assert "runtime error" not in capfd.readouterr().err


@pytest.mark.parametrize("case", [*CASTS, SCALARS], ids=["signed", "unsigned", "floats", "scalars"])
def test_casts_and_scalars_of_every_dtype_give_numpys_values(runner, case):
    for found, expected in zip(case.run(runner), case.expected(), strict=True):
        assert_same(found, expected)


def test_the_cases_use_every_operation():
    launches = []
    target = NumpyTarget(None)
    target.run = launches.append
    for case in CASES:
        case.run(Runner(target, fenced))
    used = [each for launch in launches for each in launch.program.body.instructions]
    # These belong to reductions, to inlined routines, to the host or to CuPy's library.
    others = {Op.ARGUMENT, Op.BITS, Op.ALARM, Op.FMIN, Op.FMAX, Op.CUPY_COMPLEX}
    assert {each.op for each in used} == set(Op) - others
    assert {each.detail.function for each in used if each.op is Op.COMPLEX} == COMPLEX_FUNCTIONS


def extremes(x, y):
    return np.fmin(x, y), np.fmax(x, y)


def test_nvrtc_compiles_every_operation():
    """Each kind of number, and each width of integer, is enough: NVRTC takes a second a kernel."""
    cases = [*(UFUNCS[np.dtype(char)] for char in "?bHiLfdF"), *CASTS, SCALARS]
    cases += [all_pairs(extremes, np.dtype(char), CUPY) for char in "fd"]
    codes = codes_of(*(case.run for case in cases))
    assert cubin_of(joined(codes), codes[0].options).startswith(b"\x7fELF")


def test_nvrtc_rejects_a_broken_kernel():
    (code,) = codes_of(SCALARS.run)
    with pytest.raises(SyntaxError, match="nonsense"):
        cubin_of(code.text.replace("return inputs", "return nonsense"), code.options)
