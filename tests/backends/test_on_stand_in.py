"""Runs the GPU tests of the CUDA backend with no card: see `stand_in`."""

import subprocess
import sys

import pytest

from tests.backends import stand_in
from tests.support import need

SELECTIONS = {
    "backend": ["tests/backends", "--ignore=tests/backends/test_launch.py"],
    "clusters": ["tests/cluster/test_cuda.py", "tests/cluster/test_local.py"],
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
        env=stand_in.environment(kernels),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
