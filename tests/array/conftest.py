import dask
import pytest


@pytest.fixture
def local(backend):
    """Computes in this thread, which is quick enough for property tests."""
    with dask.config.set(scheduler="sync"):
        yield backend
