import gc
import os
from collections import Counter

import dask
import pytest
from hypothesis import HealthCheck, settings

import dask_devbuf as db
import tests.strict_kernels  # noqa: F401
from dask_devbuf._backends.simulated.engine import engine
from tests.backends import stand_in
from tests.clusters import cluster_client
from tests.hangs import waiting_coroutines
from tests.probes import drop_everything, within_limit
from tests.shares import share_of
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

#: Dask's profiler holds on to stack frames, which bears on when memory is freed. It also takes up
#: to a tenth of a cluster's time, so it runs only in these folders, where that is the subject.
PROFILED = ("tests/compat/", "tests/deploy/", "tests/stretched/", "tests/worker/")
#: These count spills exactly. If the profiler holds one of the spiller's frames, the block that
#: was just spilled stays alive, and one result too many is spilled.
NOT_PROFILED = ("tests/worker/memory/test_host_spilling.py",)


def pytest_addoption(parser):
    parser.addoption("--share", choices=["pinned", "newest"], help="see tests/shares.py")


def pytest_configure(config):
    gc.set_threshold(20_000)
    # At the default of 20 ms, the check for a stalled loop is a third of an idle cluster's work.
    configure_dask("distributed.admin.tick.interval", "250ms")
    # OpenBLAS's threads spin as each process starts, and no test has large matrices.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Have pytest-xdist deal out the files in the order that `longest_first` gives them.
    config.option.loadscopereorder = False


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if environment := config.getoption("share"):
        kept = share_of(items, environment)
        config.hook.pytest_deselected(items=list(set(items) - set(kept)))
        items[:] = kept
    yield
    if hasattr(config, "workerinput"):
        items[:] = longest_first(items)


def longest_first(items):
    """Order the files by a guess at their time, so that no process ends long after the others."""
    weights = Counter()
    for item in items:
        weights[item.path] += 100 if item.get_closest_marker("slow") else 1
    return sorted(items, key=lambda item: (-weights[item.path], item.path))


def pytest_collection_finish():
    """Keep the libraries' million objects out of every later garbage collection."""
    gc.collect()
    gc.freeze()


def configure_dask(key, value):
    """Set *key* in this process, and in the processes that it starts."""
    dask.config.set({key: value})
    os.environ[f"DASK_{key.upper().replace('.', '__')}"] = str(value)


def pytest_runtest_setup(item):
    profiled = item.nodeid.startswith(PROFILED) and not item.nodeid.startswith(NOT_PROFILED)
    configure_dask("distributed.worker.profile.enabled", profiled)
    for marker in ("gpu", "ucx"):
        if item.get_closest_marker(marker):
            need(marker, missing_for(marker))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except Exception as error:
        if lack := stand_in.lack_behind(error):
            pytest.skip(f"the stand-in cannot serve this: {lack}")
        raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    report = yield
    if call.excinfo and "from pytest-timeout" in str(call.excinfo.value):
        report.sections.append(("Waiting coroutines", waiting_coroutines()))
    return report


def pytest_generate_tests(metafunc):
    if "shared" in metafunc.fixturenames:
        (parameters,) = metafunc.definition.get_closest_marker("clusters").args
        metafunc.parametrize("shared", parameters, indirect=True, scope="module")


@pytest.fixture(scope="module")
def shared(request):
    """A client of each cluster that `on_clusters` has marked the test with."""
    with cluster_client(**request.param) as client:
        yield client


@pytest.fixture
def client(shared):
    """The shared client. Its workers must stay within their limits, and end with no memory held."""
    yield shared
    assert within_limit(shared)
    drop_everything(shared)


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
