"""Finds the arrays that a library's step writes into."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from dask_devbuf._backends.array_proxy import leaves

_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
#: The functions of NumPy and of `operator` that write into their first argument.
_WRITE_INTO_FIRST = {
    *(f"i{name}" for name in _OPERATORS.split()),
    *("at", "copyto", "fill_diagonal", "place", "put", "put_along_axis", "putmask", "setitem"),
}


def destinations(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    while type(func) is partial:
        func, args, kwargs = func.func, [*func.args, *args], {**func.keywords, **kwargs}
    found = [kwargs.get("out"), kwargs.get("output")]
    if isinstance(func, np.ufunc):
        found += args[func.nin :]
    elif getattr(func, "__name__", None) in _WRITE_INTO_FIRST:
        found += args[:1]
    # SciPy's ``output`` can be a dtype.
    return [each for each in leaves(found) if hasattr(type(each), "strides")]
