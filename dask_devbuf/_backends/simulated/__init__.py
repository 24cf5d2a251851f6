"""A simulated GPU for tests. It runs work late and poisons freed memory, to expose races."""

from dask_devbuf._backends.simulated.array import SimulatedArray
from dask_devbuf._backends.simulated.backend import SimulatedBackend

__all__ = ["SimulatedArray", "SimulatedBackend"]
