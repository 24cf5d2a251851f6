"""The task of a stencil in a pickle of format 1."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_devbuf._backends.protocol import Array
from dask_devbuf._kernels.layout import Box
from dask_devbuf._kernels.stencil.scheme import Field, Scheme
from dask_devbuf.array._pieces import Pack
from dask_devbuf.array._stencils.halos import Faces
from dask_devbuf.array._stencils.sweep import sweep


@dataclass(frozen=True)
class Rule:
    func: Callable[[Any], Any]
    shape: tuple[int, ...]
    depths: tuple[int, ...]
    boundaries: tuple[Any, ...]
    cast: np.dtype[Any] | None

    def sweep(self, box: Box, steps: int, dtype: np.dtype[Any], chunk: Any, *packs: Pack) -> Array:
        ndim, sides = len(box), tuple((kind, kind) for kind in self.boundaries)
        field = Field(None, ndim, (True,) * ndim, sides, self.cast)
        axes = zip(self.depths, box, self.shape, strict=True)
        whole = tuple(not depth and cells == (0, length) for depth, cells, length in axes)
        scheme = Scheme(self.func, self.shape, self.depths, whole, (field,))
        halos = [(buffer, Faces([(0, face) for face in faces.boxes])) for buffer, faces in packs]
        return sweep(scheme, box, steps, {0: dtype}, chunk, [], *halos)
