"""The tests of `test_faults`, on the direct route over UCX."""

import pytest

from tests.cluster.rig import combinations
from tests.cluster.test_faults import *  # noqa: F403
from tests.cluster.test_faults import cluster


@pytest.fixture(scope="module", params=combinations(("simulated", "ucx"), ("cuda", "ucx")))
def shared(request):
    yield from cluster(*request.param)
