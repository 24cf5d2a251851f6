"""Divides the tests between CI's two environments, so that few tests run twice.

"pinned" has the RAPIDS packages and the Dask that they pin. "newest" has the newest Dask and no
GPU library. Every test runs in at least one, and the first rule that fits a test decides:

1. A test that needs a GPU or UCX, or is in `PINNED_ONLY`, runs in "pinned".
2. A test in `NEWEST_ONLY` runs in "newest".
3. Many tests run on both the host and the simulated backend. The host's variant runs in "newest".
   The simulated one runs in "pinned", because that is the Dask which the users of a GPU have.
   The simulated variants in `PATCHES_FOR_DEVICES` run in both.
4. Any other test runs in both.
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
    "tests/cli/test_demo_photo.py",
    "tests/monitor/test_dashboard.py",
    "tests/monitor/test_verdict.py",
    "tests/test_counts.py",
    "tests/test_examples.py",
    "tests/test_gpu_check.py",
    "tests/test_measuring_commands.py",
)
#: These test patches of Dask that only arrays on a device need.
PATCHES_FOR_DEVICES = ("tests/workflows/test_calls.py",)


def share_of(items, environment):
    """The tests among *items* that run in the "pinned" or in the "newest" *environment*."""
    simulated = {_on_host(item.nodeid) for item in items if _on_host(item.nodeid) != item.nodeid}
    host_variants = simulated & {item.nodeid for item in items}

    def environments(item):
        name = item.nodeid
        if name.startswith(PINNED_ONLY) or any(map(item.get_closest_marker, ("gpu", "ucx"))):
            return {"pinned"}
        if name.startswith(NEWEST_ONLY) or name in host_variants:
            return {"newest"}
        if _on_host(name) in host_variants and not name.startswith(PATCHES_FOR_DEVICES):
            return {"pinned"}
        return {"pinned", "newest"}

    return [item for item in items if environment in environments(item)]


def _on_host(name):
    """The name of a test, with the host backend in place of the simulated one."""
    test, bracket, parameters = name.partition("[")
    return test + bracket + parameters.replace("simulated", "host")
