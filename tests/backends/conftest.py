import pytest

from tests.backends.helpers import Device


@pytest.fixture
def device(backend):
    """Each backend in turn, with no pool above it."""
    device = Device(backend)
    yield device
    device.close()
