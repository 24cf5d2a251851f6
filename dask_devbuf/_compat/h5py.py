"""The private name of h5py that reading its files needs."""

from contextlib import AbstractContextManager
from importlib import import_module


def hdf5_lock() -> AbstractContextManager[object]:
    """The reentrant lock that h5py holds during each of its calls."""
    lock: AbstractContextManager[object] = import_module("h5py._objects").phil
    return lock
