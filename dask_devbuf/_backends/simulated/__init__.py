"""A hostile stand-in for a GPU, for tests on machines that have none."""

from dask_devbuf._backends.simulated.array import SimulatedArray
from dask_devbuf._backends.simulated.backend import SimulatedBackend

__all__ = ["SimulatedArray", "SimulatedBackend"]
