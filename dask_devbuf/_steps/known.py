"""Which of Dask's and NumPy's functions are known, and as what.

They go by name, since importing ``dask.array`` would cost a worker that has no use for it half
a second. tests/steps/test_steps.py pins each name.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy as np
from dask.task_spec import DataNode
from dask.utils import funcname, methodcaller
from tlz.functoolz import Compose, curry

_NAMED_TYPES = (FunctionType, BuiltinFunctionType, type(np.sum))


def _names(module: str, names: str) -> frozenset[str]:
    return frozenset(f"{module}.{name}" for name in names.split())


UFUNC = "a ufunc of NumPy's"
SUBGRAPH = "dask._task_spec._execute_subgraph"
APPLY = "dask.utils.apply"
LIST = "dask._task_spec._identity_cast"
SETITEM = "dask.array.slicing.setitem"
STORE = "dask.array.core.load_store_chunk"
CONCATENATE = "dask.array.core._concatenate2"
ENFORCE_DTYPE = "dask.array.core._enforce_dtype"
TRANSPOSE = "numpy.transpose"
EINSUM = "dask.array.einsumfuncs.chunk_einsum"
#: ``map_blocks`` calls this with a function that asks for ``block_id`` or ``block_info``.
PASSES_BLOCK_INFO = "_pass_extra_kwargs"
TENSORDOT = "dask.array.routines._tensordot"
COARSEN = "dask.array.chunk.coarsen"
POSITION = "dask.array.reductions.arg_chunk"
#: What `POSITION` may be given to find an extreme and its position with, and the fold's name.
EXTREMES = {
    ("numpy.min", "numpy.argmin"): "min",
    ("numpy.max", "numpy.argmax"): "max",
    ("numpy.nanmin", "dask.array.reductions._nanargmin"): "nanmin",
    ("numpy.nanmax", "dask.array.reductions._nanargmax"): "nanmax",
}
_KEEPING_DIMS = "dask.array.chunk.keepdims_wrapper.<locals>.keepdims_wrapped_callable"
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
    | _names("dask.array.reductions", "_sqrt _cumsum_merge _cumprod_merge")
    | {UFUNC, "builtins.abs", "dask.array.chunk.astype", "dask.array.routines._select"}
)

#: Those that are one fold, with its name.
FOLDS = {
    **{f"numpy.{name}": name for name in ("sum", "prod", "min", "max", "any", "all")},
    **{f"numpy.nan{name}": f"nan{name}" for name in ("sum", "prod", "min", "max")},
    **{f"dask.array.reductions.chunk_{name}": name for name in ("min", "max")},
    **{f"dask.array.reductions._nan{name}_skip": f"nan{name}" for name in ("min", "max")},
}
#: The chunk stages.
REDUCTIONS = frozenset({*FOLDS, MEAN, MOMENT, EINSUM, TENSORDOT, COARSEN, POSITION})
MERGED_FOLD = "one of `FOLDS`, composed with `CONCATENATE`"
#: The later stages.
MERGES = {MERGED_FOLD} | _names(
    "dask.array.reductions", "mean_combine mean_agg moment_combine moment_agg"
)
COMPILED = ELEMENTWISE | REDUCTIONS | MERGES
#: Their arrays may be on the host and on the device.
MIXES = ELEMENTWISE | {EINSUM, TENSORDOT}
#: These take more than arrays and numbers: lists, axes, or a function that could do anything.
TAKE_OBJECTS = frozenset({COARSEN, POSITION, *MERGES})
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
    | {"dask._task_spec.NestedContainer.to_container", LIST}
)

#: These only move data, or call BLAS, so it is no news that they are not compiled.
MOVES = (
    VIEWS
    | _names("dask.array.core", "getter getter_nofancy getter_inline load_store_chunk")
    | _names("dask.array.chunk", "getitem trim")
    | _names("numpy", "reshape squeeze expand_dims asarray asanyarray")
    | _names("dask.array.core", "concatenate3 concatenate_shaped _concatenate2 finalize")
    | _names("dask.utils.M", "reshape copy")
    | _names("dask.array.routines", "_matmul _chunk_sum")
    | {"numpy.dot", "distributed.shuffle._rechunk.rechunk_transfer"}
    | {
        "_operator.getitem",
        "dask.array.overlap._trim",
        "dask.array._shuffle._getitem",
    }
)

#: These read or overwrite a region of a store, so a second call changes nothing more.
READS_AND_WRITES = _names("dask.array.core", "getter getter_nofancy getter_inline") | {STORE}

#: Inside these steps of flox and SciPy the fuser takes over, and says what it did not compile.
TAKEN_OVER = {"flox.core.chunk_reduce", "scipy.ndimage._measurements.label"} | _names(
    "scipy.ndimage._filters",
    "gaussian_filter gaussian_gradient_magnitude gaussian_laplace laplace prewitt sobel",
)

#: The package dask-array has its own copies of these. Its means and moments count in another form.
_COPIES = {
    f"dask_array.{module}.{name}": f"dask.array.{original}.{name}"
    for module, original, names in [
        ("_chunk", "chunk", "astype coarsen getitem trim"),
        ("_core_utils", "core", "_concatenate2 _enforce_dtype concatenate3 finalize getter"),
        ("io._store", "core", "load_store_chunk"),
        ("reductions._common", "reductions", "_nanmax_skip _nanmin_skip chunk_max chunk_min"),
        ("slicing._utils", "slicing", "setitem"),
    ]
    for name in names.split()
}

_REMEMBERED = COMPILED | MOVES | {SUBGRAPH, APPLY, ENFORCE_DTYPE}
#: Only known functions are kept, so no user's closure is.
_found_names: dict[object, str] = {}


def full_name(func: object) -> str | None:
    """The name under which *func* itself can be imported, if it is a plain function."""
    if type(func) is np.ufunc:
        return UFUNC if getattr(np, func.__name__, None) is func else None
    if type(func) is methodcaller:
        return f"dask.utils.M.{func.method}"
    if type(func) not in _NAMED_TYPES:
        return None
    if name := _found_names.get(func):
        return name
    named: Any = func
    # A wrapper can carry another function's name.
    found: object = sys.modules.get(named.__module__)
    for part in named.__qualname__.split("."):
        found = getattr(found, part, None)
    if isinstance(found, curry):
        found = found.func
    if found is not func:
        return None
    name = f"{named.__module__}.{named.__qualname__}"
    name = _COPIES.get(name, name)
    if name in _REMEMBERED:
        _found_names[func] = name
    return name


def unwrapped(func: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The function and the keywords that a call comes to, through any partials of keywords."""
    while isinstance(func, partial) and type(func) is partial and not func.args:
        func, kwargs = func.func, func.keywords | kwargs
    return func, kwargs


def extreme_of(step: partial[Any]) -> str | None:
    """The fold whose position `POSITION` finds, with the functions that *step* gives it."""
    if len(step.args) != 2:
        return None
    extreme, position = step.args
    # A closure is pickled by value, so a worker has only a copy of Dask's own.
    if type(position) is FunctionType and hasattr(position, "__wrapped__"):
        maker = f"{position.__globals__.get('__name__')}.{position.__code__.co_qualname}"
        position = position.__wrapped__ if maker == _KEEPING_DIMS else position
    names: Any = full_name(extreme), full_name(position)
    return EXTREMES.get(names)


def merging_part(func: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """What one of `MERGES` comes to, without any concatenation that it is composed with."""
    return unwrapped(func.funcs[0], {}) if type(func) is Compose else unwrapped(func, kwargs)


def _is_merged_fold(func: Any) -> bool:
    first, options = unwrapped(func.first, {})
    last, keywords = merging_part(func, {})
    if len(func.funcs) != 1 or full_name(first) != CONCATENATE or full_name(last) not in FOLDS:
        return False
    return type(axis := keywords.get("axis")) is tuple and options == {"axes": sorted(axis)}


def name_of_step(func: Any, count: int, kwargs: dict[str, Any]) -> str | None:
    """The `full_name` of a call with *count* arguments; None if it may write to one of them."""
    func, kwargs = unwrapped(func, kwargs)
    if type(func) is Compose:
        return MERGED_FOLD if _is_merged_fold(func) and not kwargs else None
    if type(func) is partial and full_name(func.func) == POSITION and not func.keywords:
        return POSITION if extreme_of(func) else None
    name = full_name(func)
    if name == ENFORCE_DTYPE and "enforce_dtype_function" in kwargs:
        inner = name_of_step(kwargs["enforce_dtype_function"], count, {})
        return inner if inner in ELEMENTWISE else None
    most = func.nin if name == UFUNC else _MOST_ARGUMENTS.get(name or "", count)
    in_place = name == "numpy.nan_to_num" and kwargs.get("copy", True) is not True
    return None if count > most or in_place or "out" in kwargs or name == POSITION else name


def label(func: Any, kwargs: dict[str, Any]) -> str:
    """A step's name for people."""
    func, kwargs = unwrapped(func, kwargs)
    if type(func) is Compose:
        joins_first = full_name(unwrapped(func.first, {})[0]) == CONCATENATE
        return label(func.funcs[0] if joins_first else func.first, kwargs)
    func = kwargs.get("enforce_dtype_function", func)
    # An object would be named by its address, which differs from task to task.
    is_named = isinstance(func, partial | methodcaller) or hasattr(func, "__name__")
    return str(funcname(func if is_named else type(func)))


def applied(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The function that a step applies, without what Dask or a partial has wrapped round it."""
    while type(func) is partial:
        func, args, kwargs = func.func, (*func.args, *args), func.keywords | kwargs
    if "enforce_dtype_function" in kwargs:
        return applied(kwargs["enforce_dtype_function"], args, {})
    if args and type(func) is FunctionType and func.__name__ == PASSES_BLOCK_INFO:
        return applied(args[0].value if type(args[0]) is DataNode else args[0], (), {})
    return func


def is_ours(func: Any) -> bool:
    """Whether it is a step of this package's, which says for itself what it did."""
    func = unwrapped(func, {})[0]
    owner = func if type(func) in (FunctionType, MethodType) else type(func)
    return str(owner.__module__).startswith("dask_devbuf.")


def is_taken_over(func: Any) -> bool:
    func = unwrapped(func, {})[0]
    return is_taken_over(func.first) if type(func) is Compose else full_name(func) in TAKEN_OVER
