"""The errors for a function whose values would depend on the tiles, whether it is traced or not."""

from __future__ import annotations

from dask_devbuf._kernels.errors import CannotFuse


class DependsOnTile(ValueError):
    """The function's values depend on the tile. The argument says what the function does."""

    def __str__(self) -> str:
        return (
            f"func {self.args[0]}, but it is given tiles of any size and place. For position, pass "
            "a coordinate or a mask as a field. Reduce the whole array between two calls of "
            "stencil, and pass the result as a field. To scan, sort or transform along an axis, "
            "give that axis one chunk and depth 0."
        )


class OverAxis(CannotFuse):
    """The function uses a whole axis of *cells* cells. That is right if every tile has as many."""

    def __init__(self, reason: str, cells: int = 0) -> None:
        super().__init__(reason)
        self.cells = cells


def too_shallow(axis: int, depth: int, reach: object) -> ValueError:
    return ValueError(
        f"depth is {depth} on axis {axis}, but func reads {reach} cells away: pass a larger depth"
    )


def past_bare_edge(axis: int) -> ValueError:
    return ValueError(
        f"at an edge of axis {axis} whose boundary is 'none', func reads cells from the far end of "
        "its tile, as np.roll does, or from further away than depth. Pass boundary='periodic' to "
        "wrap round, or use slices, or overwrite the cells at that edge."
    )


def keeps_state() -> ValueError:
    return ValueError(
        "func changes from one call to the next, but it is called for every tile, in any order. "
        "For a clock or a counter, use a scalar field that func adds to. For random numbers, use "
        "a generator of numpy.random. If func starts from np.empty_like, set every cell that is "
        "kept."
    )
