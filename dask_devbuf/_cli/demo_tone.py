"""The demo's job for a photograph: ordinary array code, with no call into this package."""

from __future__ import annotations

from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from numpy.typing import NDArray

#: The share of white that a channel's typical value becomes.
MIDDLE_GREY = 0.18
#: Keeps the logarithm of a black pixel finite.
DARKEST = 1e-4


def tone_map(image: Any) -> Any:
    """Balance the colours of an 8-bit sRGB image and soften its highlights, as float32.

    It works alike on a NumPy array and on a Dask array.
    """
    value = image / 255
    light = np.where(value <= 0.04045, value / 12.92, ((value + 0.055) / 1.055) ** 2.4)
    typical = np.exp(np.log(light + DARKEST).mean(axis=(0, 1)))
    exposed = light * (MIDDLE_GREY / typical)
    mapped = exposed / (1 + exposed)
    encoded = np.where(mapped <= 0.0031308, mapped * 12.92, 1.055 * mapped ** (1 / 2.4) - 0.055)
    return encoded.astype("f4")


def mosaic(photo: NDArray[Any], copies: int, grid: tuple[int, int]) -> da.Array:
    """Make a *grid* of chunks, each of which repeats *photo* *copies* times down and across."""
    height, width, channels = photo.shape
    chunks = (height * copies,) * grid[0], (width * copies,) * grid[1], (channels,)
    make_chunk = partial(np.tile, photo, (copies, copies, 1))
    image: da.Array = da.map_blocks(make_chunk, chunks=chunks, meta=photo[:0, :0, :0])
    return image
