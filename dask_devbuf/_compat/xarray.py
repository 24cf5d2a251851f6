"""The private names of xarray that the accessor needs."""

from typing import Any


def held_by(variable: Any) -> Any:
    """What holds a variable's values. Unlike its ``data``, this reads no file."""
    return variable._data
