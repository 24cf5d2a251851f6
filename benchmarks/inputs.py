"""Random inputs. On CUDA they are made on the device, since NumPy would take minutes."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import dask.array as da
import numpy as np

#: A multiplicative hash of the element's place, whose top 24 bits any float type holds exactly.
_HASH = """
unsigned long long bits = (i + 1 + (seed << 36)) * 0x9E3779B97F4A7C15ull;
bits = (bits ^ (bits >> 31)) * 0xD6E8FEB86659FD93ull;
value = (T)(bits >> 40) / (1 << 24);
"""


def uniform(
    shape: tuple[int, ...], chunks: Any, seed: int, backend: str, dtype: Any = float
) -> da.Array:
    """Values from 0 to 1, in CuPy chunks on CUDA and in NumPy chunks otherwise."""
    if backend != "cuda":
        return da.random.default_rng(seed).random(shape, dtype=dtype, chunks=chunks)
    chunks = da.core.normalize_chunks(chunks, shape, dtype=np.dtype(dtype))
    meta = importlib.import_module("cupy").empty((0,) * len(shape), dtype)
    return da.map_blocks(functools.partial(_block, seed), chunks=chunks, dtype=dtype, meta=meta)


def _block(seed: int, block_info: Any = None) -> Any:
    own = block_info[None]
    number = int(np.ravel_multi_index(own["chunk-location"], own["num-chunks"]))
    return uniform_chunk(own["chunk-shape"], own["dtype"], seed * 2**20 + number, "cuda")


def uniform_chunk(shape: tuple[int, ...], dtype: Any, seed: int, backend: str) -> Any:
    if backend != "cuda":
        return np.random.default_rng(seed).random(shape, dtype)
    return _hash_kernel()(seed, importlib.import_module("cupy").empty(shape, dtype))


@functools.cache
def _hash_kernel() -> Any:
    kernel = importlib.import_module("cupy").ElementwiseKernel
    return kernel("uint64 seed", "T value", _HASH, "uniform_hash")
