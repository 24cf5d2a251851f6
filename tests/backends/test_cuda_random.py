"""What the CUDA backend asks CuPy to draw. Only a card can show the values."""

import inspect
from unittest import mock

import numpy as np
import pytest

from dask_devbuf._backends import cuda_random

pytestmark = pytest.mark.gpu


def call_for(name, *args, **kwargs):
    """The arguments that CuPy's method gets, by its own names for them."""
    import cupy

    with mock.patch.object(cupy.random, "RandomState", autospec=True) as state:
        cuda_random.draw(7, name, args, kwargs, (3,), np.dtype("i8"))
    ((method, args, kwargs),) = state.return_value.method_calls
    signature = inspect.signature(getattr(cupy.random.RandomState, method))
    return dict(signature.bind(None, *args, **kwargs).arguments)


@pytest.mark.parametrize("name", sorted(cuda_random.DISTRIBUTIONS - {"integers", "randint"}))
def test_cupy_takes_numpys_parameters_in_numpys_order(name):
    method = getattr(np.random.RandomState, "random_sample" if name == "random" else name)
    parameters = [each for each in inspect.signature(method).parameters if each != "self"][:-1]
    given = call_for(name, *parameters)
    assert given == {"self": None, "size": (3,), "dtype": "i8"} | {
        each: each for each in parameters
    }


@pytest.mark.parametrize(
    ("args", "kwargs", "bounds"),
    [
        ((5,), {"high": None}, (0, 5)),
        ((2, 5), {}, (2, 5)),
        ((2,), {"high": 5, "endpoint": True}, (2, 6)),
    ],
)
def test_integers_get_half_open_bounds(args, kwargs, bounds):
    given = call_for("integers", *args, **kwargs)
    assert (given["low"], given["high"]) == bounds
