import numpy as np
import pytest

from dask_devbuf._backends.discovery import create_backend
from dask_devbuf._backends.hostmem import BYTE, host_bytes
from dask_devbuf._backends.protocol import Pools
from tests.backends import stand_in

card_only = pytest.mark.skipif(stand_in.ACTIVE, reason="the stand-in cannot show this")
stand_in_only = pytest.mark.skipif(not stand_in.ACTIVE, reason="only the stand-in can show this")


def skip_on_stand_in():
    if stand_in.ACTIVE:
        pytest.skip("the stand-in cannot show this")


class Block:
    def __init__(self, ptr):
        self.ptr = ptr


class Device:
    """A backend with no pool, and helpers that copy data to it and from it."""

    def __init__(self, name):
        self.backend = create_backend(name, 0)
        self.backend.connect(Pools(self.allocate, lambda nbytes: False, lambda nbytes: None))
        self._blocks, self._pinned = [], []

    def allocate(self, nbytes):
        nbytes = -(-nbytes // 256) * 256
        self._blocks.append((self.backend.allocate(nbytes), nbytes))
        return Block(self._blocks[-1][0])

    def pinned(self, nbytes, fill=0):
        self._pinned.append((self.backend.allocate_pinned(nbytes), nbytes))
        data = host_bytes(*self._pinned[-1], None)
        data[...] = fill
        return data

    def finish(self, stream=None):
        self.backend.wait(self.backend.record(stream or self.backend.current_stream()))

    def upload(self, values):
        values = np.ascontiguousarray(values)
        block = self.allocate(values.nbytes)
        self.copy(block.ptr, values.ctypes.data, values.nbytes)
        return self.backend.view(block.ptr, block, values.shape, values.dtype, None)

    def read(self, ptr, nbytes):
        data = np.empty(nbytes, BYTE)
        self.copy(data.ctypes.data, ptr, nbytes)
        return data

    def copy(self, target, source, nbytes):
        self.backend.copy(target, source, nbytes, self.backend.current_stream())
        self.finish()

    def close(self):
        self.finish()
        for block in self._blocks:
            self.backend.free(*block)
        for block in self._pinned:
            self.backend.free_pinned(*block)
