"""Registers the simulated array with dask.array, as Dask itself registers CuPy's."""

from typing import Any

import numpy as np
from dask.array import dispatch
from dask.array.chunk_types import register_chunk_type

from dask_devbuf._backends.simulated.array import SimulatedArray


def _numel(x: SimulatedArray, **options: Any) -> Any:
    """Count elements into a device array. For an unknown type Dask would return NumPy's."""
    counts = dispatch.numel_lookup(np.broadcast_to(0, x.shape), **options)
    return np.array(counts, like=x) if isinstance(counts, np.ndarray) else counts


register_chunk_type(SimulatedArray)
dispatch.numel_lookup.register(SimulatedArray, _numel)
dispatch.to_numpy_dispatch.register(SimulatedArray, SimulatedArray.get)
dispatch.empty_lookup.register(SimulatedArray, SimulatedArray)
dispatch.percentile_lookup.register(SimulatedArray, dispatch.percentile_lookup.dispatch(np.ndarray))
