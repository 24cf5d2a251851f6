"""The NumPy calls that CuPy refuses. tests/backends/test_survey.py checks these against CuPy."""

from __future__ import annotations

from typing import Any

import numpy as np

from dask_devbuf._backends.array_proxy import WrappedArray, leaves
from dask_devbuf._backends.cuda_rules import has_kernels


def _set(names: str) -> frozenset[str]:
    return frozenset(names.split())


_MISSING = _set("""
    block geomspace histogram_bin_edges insert is_busday matvec nanpercentile nanquantile polyder
    polydiv polyint spacing unstack vecdot vecmat linalg.diagonal linalg.matrix_norm
    linalg.multi_dot linalg.outer linalg.svdvals linalg.tensordot linalg.trace linalg.vecdot
    linalg.vector_norm
""")
#: The ufuncs that have each of these methods.
_UFUNC_METHODS = {
    "reduce": _set("add multiply"),
    "accumulate": _set("add multiply"),
    "reduceat": _set("add"),
    "at": _set("add subtract maximum minimum bitwise_and bitwise_or bitwise_xor"),
}
_COMPARISONS = _set("equal not_equal less less_equal greater greater_equal")

#: The keywords that CuPy's functions lack, and further ones that single functions lack.
_NO_KEYWORDS = _set("where initial subok")
_FURTHER_NO_KEYWORDS = {
    "clip": _set("casting dtype order"),
    "count_nonzero": _set("keepdims"),
    **dict.fromkeys(("lexsort", "packbits", "trim_zeros"), _set("axis")),
}

#: These upload any NumPy array that they are given, or only look at it.
_TAKE_HOST_ARRAYS = _set("""
    __getitem__ __setitem__ allclose append array asanyarray asarray atleast_1d atleast_2d
    atleast_3d broadcast_arrays common_type corrcoef cov cross dstack gradient hstack isclose ix_
    linspace logspace place real_if_close result_type setdiff1d setxor1d vstack linalg.matrix_rank
    linalg.solve ufunc.outer
""")
#: These take a NumPy array anywhere but as their first argument.
_TAKE_HOST_OPTIONS = _set("""
    argpartition array_split at average delete dsplit fill_diagonal histogram hsplit nan_to_num pad
    partition percentile piecewise polyval put quantile reduceat resize roll split take tile vsplit
    ndarray.compress
""")
#: These take a NumPy array only as their first argument.
_TAKE_HOST_FIRST = _set("compress extract isin")
#: These need their second argument on the device, even if it is a number.
_NEED_TWO_ARRAYS = _set("""
    array_equal convolve correlate dot ediff1d inner intersect1d isin may_share_memory meshgrid
    outer shares_memory union1d
""")
#: These take a number as their second argument, but not a list.
_TAKE_NO_LIST = _set("""
    array_equiv bincount choose clip compress copyto corrcoef cov digitize extract
    full_like histogram2d kron polymul reduceat searchsorted tensordot trapezoid vdot linalg.lstsq
    linalg.matmul ufunc.outer
""")
#: These take only arrays with one axis.
_TAKE_VECTORS = _set("meshgrid polyadd polysub trim_zeros")
#: These need their second argument, which says how to arrange the first, on the host.
_NEED_HOST_OPTION = _set("""
    argpartition array_split dsplit hsplit pad partition resize split tile vsplit
""")
#: These take a list of arrays as their first argument.
_TAKE_LISTS = _set("""
    array asanyarray asarray column_stack concatenate dstack histogramdd hstack ravel_multi_index
    select stack vstack
""")


def name_of(func: Any) -> str:
    """The name of *func* in the lists above. Most methods share the matching function's name."""
    if isinstance(getattr(func, "__self__", None), np.ufunc) and func.__name__ == "outer":
        return "ufunc.outer"
    if func is np.ndarray.compress:
        return "ndarray.compress"
    is_linalg = getattr(func, "__module__", None) == "numpy.linalg"
    return f"linalg.{func.__name__}" if is_linalg else str(func.__name__)


def is_missing(func: Any) -> bool:
    owner = getattr(func, "__self__", None)
    if isinstance(owner, np.ufunc) and func.__name__ in _UFUNC_METHODS:
        return owner.__name__ not in _UFUNC_METHODS[func.__name__]
    return name_of(func) in _MISSING


def check_call(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raise if CuPy would refuse the call because of the type or the name of an argument."""
    name = name_of(func)
    is_ufunc = isinstance(func, np.ufunc)
    _check_keywords(name, kwargs, is_ufunc or name == "ufunc.outer")
    if is_ufunc:
        _check_ufunc(name, args, kwargs)
        return
    if name.endswith("_like") and isinstance(kwargs.get("dtype"), list):
        raise TypeError(f"{name}: a device array cannot have fields")
    first, others = args[:1], (args[1:], kwargs)
    if name not in _TAKE_HOST_ARRAYS:
        if name not in _TAKE_HOST_FIRST:
            _refuse_host_arrays(name, first, least_ndim=0)
        if name not in _TAKE_HOST_OPTIONS:
            _refuse_host_arrays(name, others, least_ndim=1)
    is_list = any(isinstance(arg, list | tuple) for arg in first)
    if is_list and name not in _TAKE_LISTS and _device_arrays(first):
        raise TypeError(f"{name}: a list of device arrays is not taken for an array")
    if name in _TAKE_VECTORS and any(np.ndim(arg) > 1 for arg in args):
        raise ValueError(f"{name}: a device array must have one axis here")
    if len(args) > 1:
        is_on_device = isinstance(args[1], WrappedArray)
        if name in _NEED_TWO_ARRAYS and not is_on_device:
            raise TypeError(f"{name}: the second argument must be a device array")
        if name in _TAKE_NO_LIST and isinstance(args[1], list | tuple):
            raise TypeError(f"{name}: a list cannot be mixed with device arrays")
        if name in _NEED_HOST_OPTION and is_on_device:
            raise TypeError(f"{name}: the second argument must be on the host")


def _check_keywords(name: str, kwargs: dict[str, Any], is_ufunc: bool) -> None:
    refused = _NO_KEYWORDS | _FURTHER_NO_KEYWORDS.get(name, frozenset())
    if is_ufunc:
        refused |= {"order"}
    elif name == "copyto":
        refused -= {"where"}
    elif not kwargs.get("subok"):
        refused -= {"subok"}
    if given := refused & kwargs.keys():
        raise TypeError(f"{name}: a device array does not take the argument {min(given)}")


def _check_ufunc(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    _refuse_host_arrays(name, (args, kwargs), least_ndim=int(name in _COMPARISONS))
    if any(isinstance(arg, list | tuple) for arg in args):
        raise TypeError(f"{name}: a list cannot be mixed with device arrays")
    if len(kwargs.get("out", [None])) != 1:
        raise ValueError(f"{name}: out must be one array")
    check_dtypes(name, _device_arrays((args, kwargs)))


def _device_arrays(values: Any) -> list[Any]:
    return [leaf for leaf in leaves(values) if isinstance(leaf, WrappedArray)]


def _refuse_host_arrays(name: str, values: Any, least_ndim: int) -> None:
    if any(isinstance(leaf, np.ndarray) and leaf.ndim >= least_ndim for leaf in leaves(values)):
        raise TypeError(f"{name}: a NumPy array cannot be mixed with device arrays")


def check_dtypes(name: str, arrays: list[Any]) -> None:
    for array in arrays:
        if not has_kernels(array.dtype):
            raise TypeError(f"{name}: a device cannot compute with {array.dtype}")
