"""Chunked operations on pooled device memory. Each takes and gives a ``dask.array.Array``."""

from dask_devbuf.array._convert import asarray, rechunk, to_host
from dask_devbuf.array._elementwise import elementwise
from dask_devbuf.array._stencil import stencil

__all__ = ["asarray", "elementwise", "rechunk", "stencil", "to_host"]
