"""Divides the tests between CI's two environments, so that few tests run twice.

"pinned" has the RAPIDS packages and the Dask that they pin. "newest" has the newest Dask and no
GPU library. Every test runs in at least one, and the first rule that fits a test decides:

1. A test that needs a GPU or UCX, or is in `PINNED_ONLY`, runs in "pinned". The CUDA variants run
   there on the stand-in.
2. A test in `NEWEST_ONLY` runs in "newest".
3. Of a host and a simulated variant, the host's runs in "newest". The simulated one runs in
   "pinned", because that is the Dask which the users of a GPU have.
4. Of a simulated and a CUDA variant, the simulated one runs in "newest".
5. Any other test runs in both.
"""

#: These test no private name of Dask's, and nothing else that depends on its version.
PINNED_ONLY = (
    "tests/array/test_stencil_",
    "tests/backends/",
    "tests/cli/test_doctor_machine.py",
    "tests/device/",
    "tests/fusion/test_results.py",
    "tests/helm/",
    "tests/kernels/",
    "tests/monitor/test_page.py",
    "tests/test_accounting.py",
    "tests/test_benchmarks.py",
    "tests/test_options.py",
    "tests/test_package.py",
    "tests/test_timesheet.py",
    "tests/test_tracebacks.py",
    "tests/worker/memory/test_arbiter_",
    "tests/worker/memory/test_demand.py",
    "tests/worker/test_sharing.py",
)
#: One Dask is enough for these too. They start many processes, and a process starts in half the
#: time where it has no GPU library to import.
NEWEST_ONLY = (
    "tests/array/test_dask_rechunk.py",
    "tests/cli/test_deadlines.py",
    "tests/cli/test_demo",
    "tests/deploy/test_start_stop.py",
    "tests/monitor/test_dashboard.py",
    "tests/monitor/test_silence.py",
    "tests/monitor/test_verdict.py",
    "tests/test_counts.py",
    "tests/test_examples.py",
    "tests/test_gpu_check.py",
    "tests/test_measuring_commands.py",
    # The CUDA variants test the same patches on the pinned Dask.
    "tests/workflows/test_calls.py",
)


def share_of(items, environment):
    """The tests among *items* that run in the "pinned" or in the "newest" *environment*."""
    names = {item.nodeid for item in items}

    def environments(item):
        name = item.nodeid
        if name.startswith(PINNED_ONLY) or any(map(item.get_closest_marker, ("gpu", "ucx"))):
            return {"pinned"}
        if name.startswith(NEWEST_ONLY) or _variant(name, "host", "simulated") in names:
            return {"newest"}
        if _variant(name, "simulated", "host") in names:
            return {"pinned"}
        if _variant(name, "simulated", "cuda") in names:
            return {"newest"}
        return {"pinned", "newest"}

    return [item for item in items if environment in environments(item)]


def _variant(name, backend, other):
    """The name of a test with the *other* backend in place of *backend*; None if it has none."""
    test, bracket, parameters = name.partition("[")
    return test + bracket + parameters.replace(backend, other) if backend in parameters else None
