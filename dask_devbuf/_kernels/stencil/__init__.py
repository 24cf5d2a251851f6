"""Traces a function of tiles, and finds for each cell the programs and the cells that it reads.

`tile` records the function as `terms`, which `update` cuts into pieces with one program each.
"""

# Importing it tells a tile which of NumPy's functions it can answer.
from dask_devbuf._kernels.stencil import moves as moves
