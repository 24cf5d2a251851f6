import numpy as np
import pytest

from tests.kernels.rig import Rig
from tests.support import CUDA


@pytest.fixture(params=["host", CUDA])
def backend(request):
    """Each code generator in turn. The simulated backend uses the host's."""
    return request.param


@pytest.fixture
def rig(scheduler):
    with np.errstate(all="ignore"):
        yield Rig(scheduler)
