import pytest

from tests.worker.memory.rig import Rig


@pytest.fixture
def rig():
    """An arbiter with a pool of 10 MiB."""
    return Rig()
