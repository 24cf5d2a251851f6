"""Runs the array tests that ship with Dask, with every task going through the fuser.

    python -m tests.conformance [FILE ...]
    python -m tests.backends.stand_in -m tests.conformance --cupy [FILE ...]

The second runs Dask's CuPy tests, with the pool, the host fallback and every patch in place.

Whatever fails is run again without the fuser. The command fails if one of those then passes,
unless it is in `EXPECT_A_WARNING`, or if few tasks ran a kernel. This module is also the pytest
plugin that hooks Dask's local schedulers.
"""

import atexit
import functools
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest

import dask_devbuf as db
import dask_devbuf.array as dba
from tests.fusion.rig import fusing, make_fuser

ROOT = Path(__file__).parent.parent
#: Kernels raise no RuntimeWarning, which these tests wait for.
EXPECT_A_WARNING = {"test_reductions.py::test_array_cumreduction_axis"}
#: Of the tests that ran, at least this share must have run a kernel. Most do no arithmetic.
LEAST_SHARE = 0.2

#: Dask's own settings are not installed with it. As in those, its warnings are errors.
_SETTINGS = """
[pytest]
markers =
    slow
    network
    gpu
filterwarnings =
    error:::dask[._].*
    error:::numpy[.].*
"""
_FUSE, _RESULTS = "DEVBUF_CONFORMANCE_FUSE", "DEVBUF_CONFORMANCE_RESULTS"


def _record(line):
    with open(Path(os.environ[_RESULTS]) / f"{os.getpid()}.jsonl", "a") as file:
        print(json.dumps(line), file=file)


@functools.cache
def _cuda_scheduler():
    """Set this process up like both a worker with the plugin and that worker's client."""
    options = {"processes": False, "host": "127.0.0.1", "protocol": "tcp", "n_workers": 1}
    cluster = db.local_cluster(backend="cuda", dashboard_address="127.0.0.1:0", **options)
    atexit.register(cluster.close)
    dba.asarray([0])
    return db.get_device_scheduler()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    if not os.environ[_FUSE]:
        return (yield)
    on_cupy = item.get_closest_marker("gpu")
    fuser = make_fuser(True, _cuda_scheduler()) if on_cupy else make_fuser("always")
    try:
        with fusing(fuser):
            return (yield)
    finally:
        _record({"kernels": fuser.tally.figures()})


def pytest_runtest_logreport(report):
    if report.failed and "PYTEST_XDIST_WORKER" not in os.environ:
        _record({"failed": report.nodeid, "why": report.longreprtext[-600:]})


def _run(selection, fuse, on_cupy):
    """The failures by test, and the report's ``kernels`` for each test."""
    tests = Path(importlib.util.find_spec("dask").origin).parent / "array" / "tests"
    marker = "gpu" if on_cupy else "not gpu"
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as folder:
        settings = Path(folder) / "pytest.ini"
        settings.write_text(_SETTINGS)
        options = ["-c", settings, "--rootdir", tests, "-p", "tests.conformance", "--tb=line"]
        options += ["-p", "no:cacheprovider", "-m", f"not slow and not network and {marker}"]
        options += ["-q", "--no-summary", "--disable-warnings", "--timeout", "300"]
        options += ["-n", "auto"] if len(selection) != 1 else []
        variables = {_FUSE: "1" * fuse, _RESULTS: folder, "PYTHONPATH": search_path}
        paths = [tests / name for name in selection] or [tests]
        command = [sys.executable, "-m", "pytest", *options, *paths]
        done = subprocess.run(command, cwd=folder, env=os.environ | variables)
        if done.returncode not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            sys.exit(f"pytest ended with status {done.returncode}")
        texts = (path.read_text() for path in Path(folder).glob("*.jsonl"))
        lines = [json.loads(line) for text in texts for line in text.splitlines()]
    failures = {line["failed"]: line["why"] for line in lines if "failed" in line}
    return failures, [line["kernels"] for line in lines if "kernels" in line]


def main(arguments):
    on_cupy, files = "--cupy" in arguments, [name for name in arguments if name != "--cupy"]
    failures, figures = _run(files, True, on_cupy)
    in_any_case = _run(list(failures), False, on_cupy)[0] if failures else {}
    ours = {test: why for test, why in failures.items() if test not in in_any_case}
    wrong = {
        test: why
        for test, why in ours.items()
        if test.partition("[")[0] not in EXPECT_A_WARNING or "DID NOT WARN" not in why
    }
    with_kernel = sum(bool(each["tasks"]) for each in figures)
    unfused = sum((Counter(each["unfused"]) for each in figures), Counter())
    print(f"{len(figures)} tests ran, and {with_kernel} of them a kernel")
    print(f"{sum(each['tasks'] for each in figures)} tasks ran a kernel")
    print("commonest reasons for the rest:", dict(unfused.most_common(12)))
    print(f"{len(in_any_case)} tests fail without the fuser too")
    print(f"{len(ours) - len(wrong)} expect a RuntimeWarning")
    for test, why in wrong.items():
        print(f"\nFAILS ONLY WITH THE FUSER: {test}\n{why}")
    too_few = not on_cupy and with_kernel < LEAST_SHARE * max(len(figures), 1)
    uncompiled = [reason for reason in unfused if reason.startswith("failed to compile")]
    if too_few or uncompiled:
        print(*uncompiled or ["too few tests ran a kernel"])
    return 1 if wrong or too_few or uncompiled else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
