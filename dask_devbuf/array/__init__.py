"""Chunked operations on pooled device memory. Each takes and returns a ``dask.array.Array``."""

from dask_devbuf.array._elementwise.graph import elementwise
from dask_devbuf.array._io.convert import asarray, rechunk, to_host
from dask_devbuf.array._stencil.call import stencil

__all__ = ["asarray", "elementwise", "rechunk", "stencil", "to_host"]
