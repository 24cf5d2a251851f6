"""The private names of xarray that the accessor needs."""

from typing import Any


def held_by(variable: Any) -> Any:
    """The array or lazy wrapper behind *variable*. Unlike its ``data``, this reads no file."""
    return variable._data
