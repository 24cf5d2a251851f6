"""The simulated array accepts and refuses the same calls as CuPy's."""

import json
import subprocess
import sys

import pytest

from dask_devbuf._device.scheduler import current_device
from tests.backends import stand_in, survey
from tests.support import need

pytestmark = pytest.mark.slow

#: CuPy refuses these, and the simulated array does not, or the other way round.
DIFFERENCES = set()


def test_every_function_ufunc_and_method_agrees_with_cupy_on_the_stand_in(tmp_path):
    need("rapids", stand_in.problem())
    done = subprocess.run(
        [sys.executable, "-m", survey.__name__],
        cwd=stand_in.HERE.parents[2],
        env=stand_in.environment(tmp_path, counting=True),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    upload = current_device("simulated").upload
    known = [line for line in json.loads(done.stdout) if line[2] is not None]
    differing = {
        code
        for code, sample, accepted in known
        if survey.outcome(code, survey.SAMPLES[sample], upload) != accepted
    }
    assert len(known) > 4000
    assert differing == DIFFERENCES, sorted(differing ^ DIFFERENCES)
