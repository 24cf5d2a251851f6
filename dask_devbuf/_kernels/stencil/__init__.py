"""Traces a stencil's function, and finds the program for each cell and the cells that it reads.

`update.trace_step` is the entry. `tile` records the function as `terms`, which `update` lowers.
"""

# Importing `moves` registers the NumPy functions that a tile supports.
from dask_devbuf._kernels.stencil import moves as moves
