"""Runs the GPU tests of the CUDA backend with no card: see `stand_in`."""

import subprocess
import sys

import pytest

from tests.backends import stand_in
from tests.support import need

pytestmark = pytest.mark.slow

#: Each kernel costs a run of g++, so only a share of the tests that compile many is here.
KERNEL_TESTS = [
    "test_target.py",
    "test_copying.py",
    "follow_cupy",
    "lie_in_memory",
    "(on_cupys_arrays and tiles and two)",
    "(test_properties.py and (equal or one_pass))",
    "(test_functions_and_methods and f4)",
    "test_tracer.py",
    "(test_device_chunks and std)",
    "complex_nans",
    "(their_librarys_values and (mean or infinity))",
]
SELECTIONS = {
    "backend": ["tests/backends"],
    "clusters": ["tests/worker/test_cuda.py", "tests/deploy/test_local.py"],
    "libraries": ["tests/workflows/test_without_cupy.py", "tests/workflows/test_stock_cupy.py"],
    "operations": ["tests/array", "-k", "whole_arrays or (planned_for_large_pools and 5)"],
    "kernels": ["tests/kernels", "tests/worker/steps", "-k", " or ".join(KERNEL_TESTS)],
}


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.mark.parametrize("paths", SELECTIONS.values(), ids=SELECTIONS)
def test_the_gpu_tests_pass_on_the_real_libraries_over_host_memory(paths, kernels):
    need("rapids", stand_in.problem())
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider", *paths],
        cwd=stand_in.HERE.parents[2],
        env=stand_in.environment(kernels) | {"DEVBUF_EXAMPLES": "0.05"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
