"""The simulated array accepts and refuses the same calls as CuPy's."""

import json
import re
import subprocess
import sys

import pytest

from dask_devbuf._device.scheduler import current_device
from tests.backends import stand_in, survey
from tests.support import need

pytestmark = pytest.mark.slow

#: Rare forms of calls, on which the two differ. CuPy accepts the last, and refuses the rest.
DIFFERENCES = """
    method('conj', x, x); method('conjugate', x, x); np.allclose(x, 1, h)
    np.allclose(x, x, h); np.clip(x); np.column_stack(x)
    np.diag_indices_from(x); np.expand_dims(x, h.tolist()); np.gradient(x, h.tolist())
    np.isclose(x, 1, h)
    np.isclose(x, x, h); np.linalg.matrix_rank(x, 0, 1); np.linalg.matrix_rank(x, 1, h)
    np.linalg.matrix_rank(x, 1, x); np.linalg.matrix_rank(x, h, x); np.linalg.matrix_rank(x, x, h)
    np.linalg.matrix_rank(x, x, x); np.linalg.norm(x, h.tolist()); np.linalg.pinv(x, 0, 1)
    np.poly(x); np.polyadd(x, h.tolist()); np.polysub(x, h.tolist())
    np.polyval(x, 1); np.polyval(x, h); np.polyval(x, h.tolist())
    np.polyval(x, x); np.setdiff1d(x, 0, 1); np.setxor1d(x, 0, 1)
    np.take_along_axis(x, x); np.trapezoid(x, x, h)
"""


def test_every_function_ufunc_and_method_agrees_with_cupy_on_the_stand_in(tmp_path):
    need("rapids", stand_in.problem())
    done = subprocess.run(
        [sys.executable, "-m", survey.__name__],
        cwd=stand_in.HERE.parents[2],
        env=stand_in.environment(counting=True),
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
    assert differing == set(re.split(r"; |\n +", DIFFERENCES.strip()))
