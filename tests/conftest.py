import gc

import dask
import pytest
from hypothesis import HealthCheck, settings

import dask_devbuf as db
from dask_devbuf._backends.simulated.engine import engine
from tests.support import BACKENDS, missing_for, need

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    for marker in ("gpu", "ucx"):
        if item.get_closest_marker(marker):
            need(marker, missing_for(marker))


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Each backend in turn, as the default of this process."""
    engine.seed(0)
    with dask.config.set({"devbuf.backend": request.param}):
        yield request.param


@pytest.fixture
def scheduler(backend):
    """A DeviceScheduler with a 64 MiB pool of its own."""
    with dask.config.set({"devbuf.pool-limit": "64 MiB", "devbuf.staging-limit": "32 MiB"}):
        scheduler = db.DeviceScheduler(db.DeviceContext(backend))
    yield scheduler
    gc.collect(0)
    scheduler.pool.trim()
