"""Divides the tests between CI's two installations of Dask, so that few of them run twice.

Many tests run on both the host and the simulated backend. RAPIDS holds the users of a GPU to its
own Dask, so that one gets the simulated twin, and the newest Dask gets the host's.
"""

#: What is in these folders does not depend on the version of Dask.
INDEPENDENT = ("tests/backends/", "tests/device/", "tests/helm/", "tests/kernels/")
#: Of the slow tests with no twin, only those in these folders do.
SLOW_AND_DEPENDENT = (
    "tests/array/",
    "tests/cli/",
    "tests/deploy/",
    "tests/monitor/",
    "tests/worker/",
    "tests/workflows/",
)
#: These test the patches that only arrays on a device need, so the newest Dask gets them too.
PATCHES_FOR_DEVICES = "tests/workflows/test_calls.py"


def share_of(items, dask):
    """Those of *items* that run on the "pinned" or on the "newest" *dask*."""
    simulated = {_on_host(item.nodeid) for item in items if _on_host(item.nodeid) != item.nodeid}
    hosts = simulated & {item.nodeid for item in items}

    def is_for_newest_only(item):
        is_portable = not item.get_closest_marker("ucx") and not item.nodeid.startswith(INDEPENDENT)
        return item.nodeid in hosts and is_portable

    def is_for_both(item):
        name = item.nodeid
        if name.startswith(INDEPENDENT) or _on_host(name) in hosts:
            return name.startswith(PATCHES_FOR_DEVICES)
        return name.startswith(SLOW_AND_DEPENDENT) or not item.get_closest_marker("slow")

    if dask == "pinned":
        return [item for item in items if not is_for_newest_only(item)]
    return [item for item in items if is_for_newest_only(item) or is_for_both(item)]


def _on_host(name):
    test, bracket, parameters = name.partition("[")
    return test + bracket + parameters.replace("simulated", "host")
