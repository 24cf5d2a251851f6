"""Dask's own creation and random functions under ``array.backend = "devbuf"``."""

import dask
import dask.array as da
import numpy as np
import pytest

import dask_devbuf as db
from dask_devbuf._device.scheduler import device_of
from tests.backends.helpers import skip_on_stand_in
from tests.support import values

CREATED = {
    "ones": lambda: da.ones((6, 4), chunks=3, dtype="f4"),
    "zeros": lambda: da.zeros(5, chunks=2, dtype=int),
    "empty": lambda: da.empty((0, 3)),
    "full": lambda: da.full((4, 4), 2.5, chunks=2),
    "scalar": lambda: da.ones(()),
    "arange": lambda: da.arange(1, 20, 3, chunks=4),
}
DRAWN = {
    "random": lambda: da.random.default_rng(1).random((60, 50), chunks=20, dtype="f4"),
    "normal": lambda: da.random.default_rng(1).normal(3, 2, 3000, chunks=700),
    "integers": lambda: da.random.default_rng(1).integers(2, 9, 3000, chunks=700, endpoint=True),
    "array of means": lambda: da.random.default_rng(1).poisson(np.arange(3), (1000, 3), chunks=500),
    "choice": lambda: da.random.default_rng(1).choice(7, 3000, chunks=700),
    "RandomState": lambda: da.random.RandomState(1).uniform(1, 2, 3000, chunks=700),
    "randint": lambda: da.random.RandomState(1).randint(9, size=3000, chunks=700),
    "legacy choice": lambda: da.random.RandomState(1).choice(7, 3000, chunks=700),
}


def on_device(make):
    with dask.config.set({"array.backend": "devbuf"}):
        x, other = make(), make()
    array_type = device_of(db.get_device_scheduler()).backend.array_type
    assert type(x._meta) is type(other.to_delayed().flat[0].compute()) is array_type
    return x


@pytest.mark.parametrize("make", CREATED.values(), ids=CREATED)
def test_what_is_created_is_numpys_on_the_device(local, make):
    np.testing.assert_array_equal(values(on_device(make)), make().compute(), strict=True)


@pytest.mark.parametrize("make", DRAWN.values(), ids=DRAWN)
def test_what_is_drawn_has_numpys_distribution_and_follows_the_seed(local, make):
    if local == "cuda":
        skip_on_stand_in()  # It has no cuRAND.
    found, expected = values(on_device(make)), make().compute()
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(found, values(on_device(make)))
    np.testing.assert_allclose([found.mean(), found.std()], [expected.mean(), expected.std()], 0.1)
    assert local == "cuda" or np.array_equal(found, expected)


def test_to_backend_goes_both_ways(local):
    with dask.config.set({"array.backend": "numpy"}):
        given = da.arange(9, chunks=4)
    x = on_device(given.to_backend)
    np.testing.assert_array_equal(x.to_backend("numpy").compute(), np.arange(9), strict=True)


def test_what_no_device_computes_with_stays_in_numpy(local):
    with dask.config.set({"array.backend": "devbuf"}):
        assert da.full(3, "ab", dtype="U2").compute().tolist() == ["ab"] * 3
