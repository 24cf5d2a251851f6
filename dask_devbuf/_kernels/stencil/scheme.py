"""Describes a stencil apart from its data: the function, the fields and their boundaries."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_devbuf._kernels.layout import Box, Shape
from dask_devbuf._kernels.nodes import DType

#: Any other boundary is a constant.
BOUNDARIES = ("reflect", "periodic", "nearest", "none")


@dataclass(frozen=True)
class Field:
    """One array of a stencil. Outside the function it has all axes, of length 1 unless spanned."""

    #: None for a single array, which the function takes by position and returns without a dict.
    name: str | None
    #: The number of axes of the tiles that the function is given.
    ndim: int
    spans: tuple[bool, ...]
    #: For each axis, the boundaries of its two ends.
    boundaries: tuple[tuple[Any, Any], ...]
    #: The dtype that the field's new values are cast to, if any.
    cast: DType | None = None

    def wraps(self, axis: int) -> bool:
        return self.spans[axis] and bool(self.boundaries[axis][0] == "periodic")

    def as_given(self, array: Any) -> Any:
        """Return a view of *array*, which has all the axes, with only the field's own axes."""
        missing = len(self.spans) - self.ndim
        return array[(*[0] * missing, ...)] if missing else array

    def part(self, box: Box) -> Box:
        """Return the field's own cells that broadcast to *box*."""
        return tuple(
            cells if spans else (0, 1) for cells, spans in zip(box, self.spans, strict=True)
        )


@dataclass(frozen=True)
class Scheme:
    """A stencil's function, shape and fields. On a periodic axis, boxes may pass the ends."""

    func: Callable[..., Any]
    shape: Shape
    depths: tuple[int, ...]
    #: The axes that the function must be given from end to end.
    whole: tuple[bool, ...]
    fields: tuple[Field, ...]
    #: Whether the function was checked while the graph was built. If not, the workers check it.
    is_checked: bool = False
    #: Identifies the call of `stencil`, so that a worker checks the function only once.
    token: str | None = None
    #: The seed for a function that draws random numbers. Each call and each round has its own.
    seed: tuple[int, ...] = ()

    def call(self, tiles: Sequence[Any]) -> Any:
        if self.fields[0].name is None:
            return self.func(*tiles)
        given = {str(f.name): x for f, x in zip(self.fields, tiles, strict=True)}
        result = self.func(**given)
        if not isinstance(result, Mapping):
            return result
        return {name: _as_array(value, given.get(name)) for name, value in result.items()}

    def by_position(self, result: Any, changing: Collection[int] | None = None) -> dict[int, Any]:
        """Return the tiles in the function's *result*, by the positions of their fields."""
        if self.fields[0].name is None:
            return {0: result}
        if not isinstance(result, Mapping):
            raise TypeError(
                f"func must return a dict of the fields that change, not a {type(result).__name__}"
            )
        names = [str(field.name) for field in self.fields]
        if unknown := [name for name in result if name not in names]:
            raise ValueError(f"func returned {unknown[0]!r}, but the fields are {', '.join(names)}")
        found = {i: result[name] for i, name in enumerate(names) if name in result}
        self.require_among(found, found if changing is None else changing)
        return found

    def require_among(self, returned: Iterable[int], changing: Collection[int]) -> None:
        if extra := [self.fields[i].name for i in returned if i not in changing]:
            raise ValueError(
                f"func returned {extra[0]!r}, which the graph was built to leave as it is: "
                "return the same fields every time, and name them all in dtype"
            )

    def sides(self, axis: int) -> list[tuple[Any, Any]]:
        """Return the boundaries on *axis* of the fields that have a halo there."""
        has_halo = self.depths[axis] > 0
        return [field.boundaries[axis] for field in self.fields if has_halo and field.spans[axis]]

    def is_bare(self, axis: int, side: int) -> bool:
        """Whether this end has the boundary "none": a tile ends there and keeps its outer cells."""
        return any(pair[side] == "none" for pair in self.sides(axis))

    def edge_cells(self, axis: int) -> int:
        """Return the fewest cells that a tile keeps at a "none" edge, if its chunk has as many.

        That leaves room for a one-sided formula, which reads further than the depth.
        """
        return 2 * self.depths[axis] if self.is_bare(axis, 0) or self.is_bare(axis, 1) else 0

    def reach(self, field: Field, box: Box, steps: int) -> Box:
        """Return the cells of *field* on which *box* depends, *steps* time steps earlier."""
        reach = []
        for axis, (start, stop) in enumerate(box):
            start, stop = start - self.depths[axis] * steps, stop + self.depths[axis] * steps
            if not field.wraps(axis):
                start, stop = max(start, 0), min(stop, self.shape[axis])
            reach.append((start, stop))
        return field.part(tuple(reach))


def _as_array(value: Any, tile: Any) -> Any:
    """Make an array of a Python number that the function returned for a field with no axes."""
    if type(value) in (bool, int, float, complex) and getattr(tile, "ndim", None) == 0:
        return np.full_like(tile, value, np.result_type(tile.dtype, value))
    return value
