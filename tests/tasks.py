"""Functions and types that the tests submit to workers."""

import numpy as np
from distributed.protocol.cuda import cuda_deserialize, cuda_serialize

import dask_devbuf as db
from dask_devbuf._backends.discovery import backend_of
from dask_devbuf._device.scheduler import current_device
from tests.support import MiB, on_host


def pattern(seed, mib=1):
    return np.arange(int(mib * MiB) // 8, dtype="i8") * 7 + seed


def put(array):
    return current_device().upload(array)


def make(seed, mib=1):
    return put(pattern(seed, mib))


def is_native(array):
    """Whether *array* has the array type of this worker's backend."""
    return (backend_of(array) or "host") == db.get_device_scheduler().context.backend


def matches(array, seed, mib=1):
    return is_native(array) and np.array_equal(on_host(array), pattern(seed, mib))


def take(*mibs):
    return sum(buffer.nbytes for buffer in [db.DeviceBuffer(int(mib * MiB)) for mib in mibs])


def hold(mib, holding, go):
    with db.DeviceBuffer(mib * MiB):
        holding.set()
        return go.wait(60)


class Sparse:
    """Several device buffers and some host data, which only a `cuda` serializer can move."""

    def __init__(self, values, indices, label):
        self.values, self.indices, self.label = values, indices, label

    @classmethod
    def make(cls, seed, mib=1):
        return cls(make(seed, mib / 2), make(seed + 1, mib / 2), f"label {seed}".encode())

    def matches(self, seed, mib=1):
        halves = matches(self.values, seed, mib / 2) and matches(self.indices, seed + 1, mib / 2)
        return halves and self.label == f"label {seed}".encode()

    def __sizeof__(self):
        return self.values.nbytes + self.indices.nbytes

    def __reduce__(self):
        raise TypeError("a Sparse is moved by its cuda serializer only")


@cuda_serialize.register(Sparse)
def _dump(sparse):
    return {}, [sparse.values, sparse.label, sparse.indices]


@cuda_deserialize.register(Sparse)
def _load(header, frames):
    return Sparse(frames[0], frames[2], bytes(frames[1]))
