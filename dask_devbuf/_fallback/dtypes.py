"""Casts the operand of a step whose dtype in CuPy differs from the one that Dask has declared.

CuPy would square booleans as ``int64``, and compute ``sinc`` and ``i0`` of small integers in
``float16``.
"""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from dask_devbuf._backends.discovery import backend_of
from dask_devbuf._kernels.tracer import Value


def cast_operands(func: Any, args: list[Any]) -> list[Any]:
    """Cast *args* so that *func* gives NumPy's dtype. The first may be a traced value."""
    is_square = func is operator.pow and len(args) == 2 and type(args[1]) is int and args[1] == 2
    if not (is_square or (len(args) == 1 and (func is np.sinc or func is np.i0))):
        return args
    x, *others = args
    if (type(x) is Value or backend_of(x)) and x.dtype.kind in ("b" if is_square else "biu"):
        return [x.astype(func(np.ones(1, x.dtype), *others).dtype), *others]
    return args
