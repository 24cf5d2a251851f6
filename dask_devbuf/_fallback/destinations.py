"""Finds the arrays that a library's step writes into."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from dask.utils import methodcaller

from dask_devbuf._backends.array_proxy import leaves

_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
#: The functions of NumPy and of `operator` that write into their first argument.
_WRITE_INTO_FIRST = {
    *(f"i{name}" for name in _OPERATORS.split()),
    *("at", "copyto", "fill_diagonal", "place", "put", "put_along_axis", "putmask", "setitem"),
    "shuffle",
}
#: The methods that write into their array. NumPy's functions of some of these names make a copy.
_WRITE_INTO_SELF = {
    *(f"__i{name}__" for name in _OPERATORS.split()),
    *("__setitem__", "fill", "partition", "put", "resize", "setfield", "sort"),
}


def destinations(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    while type(func) is partial:
        func, args, kwargs = func.func, [*func.args, *args], {**func.keywords, **kwargs}
    found = [kwargs.get("out"), kwargs.get("output")]
    if isinstance(func, np.ufunc):
        found += args[func.nin :]
    elif type(func) is methodcaller:
        found += args[:1] if func.method in _WRITE_INTO_SELF else []
        found += args[1:2] if func.method in ("at", "shuffle") else []
    elif getattr(func, "__name__", None) in _WRITE_INTO_FIRST:
        found += args[:1]
    # SciPy's ``output`` can be a dtype.
    return [each for each in leaves(found) if hasattr(type(each), "strides")]
