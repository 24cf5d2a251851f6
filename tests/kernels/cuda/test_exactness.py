"""Ranges and exact results hold even on a GPU whose functions are all some ulp off."""

import numpy as np
import pytest

from dask_devbuf._kernels.cuda import expressions
from dask_devbuf._kernels.ops import FUNCTIONS
from tests.kernels.cuda.harness import Case, compiled_runner
from tests.kernels.exact_cases import exact_cases, near_the_ends
from tests.kernels.rig import assert_identical
from tests.kernels.sweep import RANGES

BOUNDED = [np.sin, np.cos, np.tanh, np.arcsin, np.arccos, np.arctan, np.cosh, np.expm1]


@pytest.fixture
def inexact_functions(monkeypatch):
    """Each result is up to three ulp too large or too small, depending on an operand."""
    spell = expressions._expression

    def skewed(each, names):
        if each.op not in FUNCTIONS:
            return spell(each, names)
        error = f"(fmod({names[0]} * 7, 2) < 1 ? 1 : -1) * {1.5 * np.finfo(each.dtype).eps}"
        return f"{spell(each, names)} * (1 + {error})"

    monkeypatch.setattr(expressions, "_expression", skewed)


def test_ranges_and_exact_results_survive_inexact_functions(inexact_functions, tmp_path, capfd):
    exact = [
        (Case(ufunc, tuple(x[::3].copy() for x in operands)), expected[::3])
        for dtype in ("f4", "f8")
        for ufunc, (*operands, expected) in exact_cases(dtype).items()
    ]
    bounded = [
        Case(lambda x: [ufunc(x) for ufunc in BOUNDED], (near_the_ends(dtype)[::50].copy(),))
        for dtype in ("f4", "f8")
    ]
    cases = [*bounded, *(case for case, _ in exact)]
    runner = compiled_runner([case.run for case in cases], tmp_path)
    for case, expected in exact:
        assert_identical(*case.run(runner), expected, case.func.__name__)
    for case in bounded:
        for ufunc, found in zip(BOUNDED, case.run(runner), strict=True):
            low, high = RANGES[ufunc.__name__]
            assert not ((found < low) | (found > high)).any(), ufunc.__name__
    assert "runtime error" not in capfd.readouterr().err
