"""`elementwise` and `stencil` raise NumPy's warnings where a filter makes errors of them."""

import numpy as np
import pytest

import dask_devbuf.array as dba

RAMP = np.arange(64.0).reshape(8, 8)
CALLS = {
    "elementwise": dba.elementwise,
    "reduction": lambda func, x: dba.elementwise(func, x, reduce="min"),
    "stencil": lambda func, x: dba.stencil(func, x, depth=1, steps=2),
}


def values(x):
    return dba.to_host(x).compute(scheduler="sync")


@pytest.mark.parametrize("backend", ["host"], indirect=True)
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_division_by_zero_raises_on_the_host(local, call):
    result = call(lambda v: 1 / (v - 20), dba.asarray(RAMP))
    with pytest.raises(RuntimeWarning, match="divide by zero"):
        values(result)


@pytest.mark.parametrize("backend", ["host"], indirect=True)
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_function_that_silences_the_warning_does_not_raise(local, call):
    @np.errstate(divide="ignore")
    def sign_of_inverse(v):
        return np.sign(1 / (v - 20))

    assert values(call(sign_of_inverse, dba.asarray(RAMP))).min() == -1


@pytest.mark.parametrize("backend", ["simulated"], indirect=True)
def test_a_device_does_not_warn(local):
    assert values(dba.elementwise(lambda v: 1 / v, RAMP))[0, 0] == np.inf
