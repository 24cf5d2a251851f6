"""The one check on arrays that come from users: their inputs, and their functions' results.

A device holds nothing but elements. ``np.asarray`` would give those of almost anything, and drop
its mask, its units or the last digits of its integers without a word.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from dask_devbuf._backends.discovery import backend_of
from dask_devbuf._device import tables

_NUMBERS = frozenset([bool, int, float, complex])
#: NumPy's own fill value for floats is 1e20.
FILL_MASK = "call .filled(value) or dask.array.ma.filled(x, value) first, as with NaN for floats"


def plain(value: Any, what: str) -> Any:
    """*value* as a NumPy or device array that means the same, with no copy if it is one.

    Raises a TypeError that calls it *what*, if there is no such array.
    """
    if type(value) is np.ndarray or backend_of(value):
        return value
    value = tables.as_table(value)
    if tables.is_table(value) and tables.is_numeric(value):
        return tables.values_of(value, tables.common_dtype(value))
    require_plain(value, what)
    return np.asarray(value)


def require_plain(value: Any, what: str) -> None:
    """Raise as `plain` does, but convert nothing. So *value* may be a file's array."""
    if reason := why_not_plain(value):
        raise TypeError(f"{what} {reason}")


def why_not_plain(value: Any) -> str | None:
    """What *value* is beyond its elements, and what to do about that."""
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
    # pandas and its like take ufuncs only to put their labels back.
    hooks = ["__array_function__", *["__array_ufunc__"] * issubclass(kind, np.ndarray)]
    stock = [getattr(np.ndarray, hook) for hook in hooks]
    return any(getattr(kind, hook, own) is not own for hook, own in zip(hooks, stock, strict=True))
