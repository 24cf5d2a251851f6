import dask
import pytest

from tests.support import BACKENDS, cluster_client


@pytest.fixture
def local(backend):
    """Computes in this thread, which is quick enough for property tests."""
    with dask.config.set(scheduler="sync"):
        yield backend


@pytest.fixture(scope="module", params=BACKENDS)
def client(request):
    with cluster_client(request.param) as client:
        client.backend = request.param
        yield client
