"""The one check on arrays that come from users: their inputs, and their functions' results.

A device holds only plain elements. ``np.asarray`` accepts almost anything, and silently drops a
mask, units or the last digits of large integers.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from dask_devbuf._backends.discovery import backend_of
from dask_devbuf._device import tables

_NUMBERS = frozenset([bool, int, float, complex])
#: The advice names a value, because NumPy's default fill value for floats is 1e20.
FILL_MASK = "call .filled(value) or dask.array.ma.filled(x, value) first, as with NaN for floats"


def plain(value: Any, what: str) -> Any:
    """*value* as an equivalent NumPy or device array, with no copy if it is one already.

    If there is no such array, raises a TypeError that refers to the value as *what*.
    """
    if type(value) is np.ndarray or backend_of(value):
        return value
    value = tables.as_table(value)
    if tables.is_table(value) and tables.is_numeric(value):
        return tables.values_of(value, tables.common_dtype(value))
    require_plain(value, what)
    return np.asarray(value)


def require_plain(value: Any, what: str) -> None:
    """Raise as `plain` does, but convert nothing, so *value* may be an array in a file."""
    if reason := why_not_plain(value):
        raise TypeError(f"{what} {reason}")


def why_not_plain(value: Any) -> str | None:
    """What a device would lose of *value*, with advice for the user; None if nothing."""
    kind = type(value)
    package = kind.__module__.partition(".")[0]
    if isinstance(value, list | tuple):
        if _NUMBERS.issuperset(map(type, value)):
            return None
        return next(filter(None, map(why_not_plain, value)), None)
    if isinstance(value, np.ma.MaskedArray):
        if np.ma.flatten_mask(value.mask).any() if value.dtype.names else value.mask.any():
            return f"has masked elements, and a device cannot hold a mask: {FILL_MASK}"
        return why_not_plain(value.data)
    if package == "dask_devbuf" or backend_of(value):
        return None
    if package == "xarray" and hasattr(kind, "dims") and hasattr(kind, "data"):
        return why_not_plain(value.data)
    if hasattr(kind, "__dask_graph__") and hasattr(kind, "_meta"):
        return why_not_plain(value._meta)
    name = f"{package}.{kind.__name__}"
    if hasattr(kind, "todense"):
        return (
            f"is sparse, a {name}, and a device holds dense arrays: call .todense() first, which "
            "on a Dask array takes map_blocks"
        )
    if not _redefines_numpy(kind):
        return None
    if hasattr(value, "units") or hasattr(value, "unit"):
        return (
            f"is a {name}, and a device cannot hold a quantity's units: convert it to the units "
            "that you want, and take its magnitude"
        )
    return (
        f"is a {name}, which computes by rules of its own, and a device holds only plain arrays: "
        "call numpy.asarray on it first, if its elements are all that matters"
    )


def _redefines_numpy(kind: type) -> bool:
    # Types such as pandas' define `__array_ufunc__` only to put their labels back.
    hooks = ["__array_function__", *["__array_ufunc__"] * issubclass(kind, np.ndarray)]
    stock = [getattr(np.ndarray, hook) for hook in hooks]
    return any(getattr(kind, hook, own) is not own for hook, own in zip(hooks, stock, strict=True))
