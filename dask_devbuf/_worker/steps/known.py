"""Which of Dask's and NumPy's functions are known, and as what.

They go by name, since importing ``dask.array`` would cost a worker that has no use for it half
a second. tests/worker/test_known.py pins each name.
"""

from __future__ import annotations

import sys
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy as np
from dask.utils import funcname, methodcaller
from tlz import curry

_NAMED_TYPES = (FunctionType, BuiltinFunctionType, type(np.sum))


def _names(module: str, names: str) -> frozenset[str]:
    return frozenset(f"{module}.{name}" for name in names.split())


UFUNC = "a ufunc of NumPy's"
SUBGRAPH = "dask._task_spec._execute_subgraph"
ENFORCE_DTYPE = "dask.array.core._enforce_dtype"
TRANSPOSE = "numpy.transpose"
EINSUM = "dask.array.einsumfuncs.chunk_einsum"
MEAN = "dask.array.reductions.mean_chunk"
MOMENT = "dask.array.reductions.moment_chunk"
#: What `MEAN` and `MOMENT` may be given to sum and to count with, and whether those skip NaN.
SKIPS_NAN = {
    ("numpy.sum", "dask.array.reductions.numel"): False,
    ("numpy.nansum", "dask.array.reductions.nannumel"): True,
}

OPERATORS = _names(
    "_operator",
    "add sub mul truediv floordiv mod pow neg pos abs invert "
    "lt le gt ge eq ne and_ or_ xor lshift rshift",
)
#: These can be called on traced values as they are.
ELEMENTWISE = (
    OPERATORS
    | _names("numpy", "where clip round around nan_to_num isclose angle")
    | {UFUNC, "builtins.abs", "dask.array.chunk.astype", "dask.array.reductions._sqrt"}
)

#: Those that are one fold, with its name.
FOLDS = {
    **{f"numpy.{name}": name for name in ("sum", "prod", "min", "max", "any", "all")},
    **{f"numpy.nan{name}": f"nan{name}" for name in ("sum", "prod", "min", "max")},
    **{f"dask.array.reductions.chunk_{name}": name for name in ("min", "max")},
    **{f"dask.array.reductions._nan{name}_skip": f"nan{name}" for name in ("min", "max")},
}
REDUCTIONS = frozenset({*FOLDS, MEAN, MOMENT, EINSUM})
COMPILED = ELEMENTWISE | REDUCTIONS
#: On booleans that are there already, the library stops at the first one that decides.
STOP_EARLY = _names("numpy", "any all")
#: A further positional argument would be an array to write to, or the like.
_MOST_ARGUMENTS = {
    **dict.fromkeys((*FOLDS, MEAN, MOMENT, "numpy.nan_to_num"), 1),
    **dict.fromkeys(("numpy.round", "numpy.around"), 2),
    "numpy.clip": 3,
}

#: On plain arrays these write nothing and allocate next to nothing, so a kernel can wait.
VIEWS = (
    _names("numpy", "transpose real imag broadcast_to")
    | {"numpy.lib.stride_tricks.sliding_window_view", "dask.array.wrap._broadcast_trick_inner"}
    | {"dask._task_spec.NestedContainer.to_container", "dask._task_spec._identity_cast"}
)

#: These only move data, so it is no news that they are not compiled.
MOVES = (
    VIEWS
    | _names("dask.array.core", "getter getter_nofancy getter_inline load_store_chunk")
    | _names("dask.array.chunk", "getitem trim")
    | _names("numpy", "reshape squeeze expand_dims asarray asanyarray")
    | _names("dask.array.core", "concatenate3 concatenate_shaped _concatenate2 finalize")
    | _names("dask.utils.M", "reshape copy")
    | {"_operator.getitem", "dask.array.overlap._trim"}
)


def full_name(func: object) -> str | None:
    """The name under which *func* itself can be imported, if it is a plain function."""
    if type(func) is np.ufunc:
        return UFUNC if getattr(np, func.__name__, None) is func else None
    if type(func) is methodcaller:
        return f"dask.utils.M.{func.method}"
    if type(func) not in _NAMED_TYPES:
        return None
    named: Any = func
    # A wrapper can carry another function's name.
    found: object = sys.modules.get(named.__module__)
    for part in named.__qualname__.split("."):
        found = getattr(found, part, None)
    if isinstance(found, curry):
        found = found.func
    return f"{named.__module__}.{named.__qualname__}" if found is func else None


def unwrapped(func: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The function and the keywords that a call comes to, through any partials of keywords."""
    while isinstance(func, partial) and type(func) is partial and not func.args:
        func, kwargs = func.func, func.keywords | kwargs
    return func, kwargs


def name_of_step(func: Any, count: int, kwargs: dict[str, Any]) -> str | None:
    """The `full_name` of a call with *count* arguments; None if it may write to one of them."""
    func, kwargs = unwrapped(func, kwargs)
    name = full_name(func)
    if name == ENFORCE_DTYPE and "enforce_dtype_function" in kwargs:
        inner = name_of_step(kwargs["enforce_dtype_function"], count, {})
        return inner if inner in ELEMENTWISE else None
    most = func.nin if name == UFUNC else _MOST_ARGUMENTS.get(name or "", count)
    in_place = name == "numpy.nan_to_num" and kwargs.get("copy", True) is not True
    return None if count > most or in_place or "out" in kwargs else name


def label(func: Any, kwargs: dict[str, Any]) -> str:
    """A step's name for people."""
    func, kwargs = unwrapped(func, kwargs)
    return str(funcname(kwargs.get("enforce_dtype_function", func)))


def is_ours(func: Any) -> bool:
    """Whether it is a step of this package's, which says for itself what it did."""
    func = unwrapped(func, {})[0]
    owner = func if type(func) in (FunctionType, MethodType) else type(func)
    return str(owner.__module__).startswith("dask_devbuf.")
