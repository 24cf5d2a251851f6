import os
import platform
import subprocess
import sys

import pytest

from dask_devbuf._backends import malloc

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")

#: Prints how many of 50 temporaries of 1 MiB are faulted in: before, with and after the change.
PROGRAM = """
import os, resource, runpy, sys
malloc = runpy.run_path(sys.argv[1])
os.environ.update(setting.split("=") for setting in sys.argv[2:])

def faulted():
    start = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(50):
        b"x" * 2**20
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - start
    return faults * resource.getpagesize() // 2**20

before = faulted()
malloc["keep_temporaries"]()
during = faulted()
malloc["restore"]()
malloc["trim"]()
held = [b"x" * 2**20 for _ in range(4)]  # These fill the holes that the heap has by now.
print(before, during, faulted())
"""


def temporaries_faulted(at_start, *set_later):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("MALLOC_", "GLIBC_"))}
    command = [sys.executable, "-c", PROGRAM, malloc.__file__, *set_later]
    return list(map(int, subprocess.check_output(command, env=environment | at_start).split()))


@pytest.mark.parametrize("set_later", [(), ("MALLOC_TRIM_THRESHOLD_=65536",)], ids=str)
def test_restore_keeps_temporaries_where_glibc_would_have_learnt_to(set_later):
    assert max(temporaries_faulted({}, *set_later)) <= 5


@pytest.mark.parametrize(
    "environment",
    [
        {"MALLOC_TRIM_THRESHOLD_": "65536"},
        {"MALLOC_MMAP_THRESHOLD_": "0x10000"},
        {"MALLOC_TOP_PAD_": "4096"},
        {"GLIBC_TUNABLES": "glibc.malloc.perturb=0:glibc.malloc.trim_threshold=65536"},
    ],
    ids=str,
)
def test_restore_goes_back_to_thresholds_that_the_environment_fixed(environment):
    before, during, after = temporaries_faulted(environment)
    assert during <= 5
    assert min(before, after) >= 45
