"""Converts a numeric DataFrame or Series to one array, and never rounds an integer silently."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

#: A float64 holds every integer up to this one.
_LARGEST_EXACT = 2**53


def is_table(x: object) -> bool:
    """Whether *x* is a DataFrame or a Series, of pandas or cuDF."""
    return hasattr(type(x), "iloc") and hasattr(type(x), "to_numpy")


def as_table(x: Any) -> Any:
    """A numeric pandas or Arrow array as a table, which tracks nulls; anything else unchanged."""
    if is_table(x):
        return x
    table, pd = None, sys.modules.get("pandas")
    if pd and isinstance(x, pd.Index | pd.api.extensions.ExtensionArray):
        table = pd.Series(x)
    elif hasattr(type(x), "__arrow_c_stream__") or hasattr(type(x), "__arrow_c_array__"):
        import pandas
        import pyarrow

        table = pandas.Series(pandas.arrays.ArrowExtensionArray(pyarrow.chunked_array(x)))
        if pyarrow.types.is_struct(table.dtype.pyarrow_dtype):
            table = table.struct.explode()
    if table is None or not is_numeric(table):
        return x
    full = {name: _numpy_dtype(column) for name, column in _columns(table) if not column.hasnans}
    return table.astype(full) if full else table


def is_numeric(table: Any) -> bool:
    return all(_numpy_dtype(column) is not None for _, column in _columns(table))


def common_dtype(table: Any) -> np.dtype[Any]:
    """One dtype for all the columns. Nullable integers and booleans become floats, to hold NaN.

    But 64-bit integers, which a float may round, stay integers unless there is a null.
    """
    dtypes, nullable = [], []
    for name, column in _columns(table):
        if (dtype := _numpy_dtype(column)) is None:
            raise TypeError(
                f"column {name!r} holds {column.dtype}, not numbers: "
                "select the numeric columns first"
            )
        dtypes.append(dtype)
        if dtype.kind in "biu" and (dtype is not column.dtype or hasattr(table, "to_cupy")):
            nullable.append(column)
    if not dtypes:
        raise ValueError("the dataframe has no columns")
    common = np.result_type(*dtypes)
    is_wide = common.kind in "iu" and common.itemsize == 8
    needs_nan = any(column.hasnans or not is_wide for column in nullable)
    return np.result_type(common, float) if needs_nan else common


def values_of(table: Any, dtype: np.dtype[Any]) -> Any:
    """The values of *table*, with NaN for nulls: a CuPy array for cuDF, else a NumPy array."""
    nulls = {}
    if dtype.kind in "fc":
        nulls = {"na_value": np.nan}
        for name, column in _columns(table):
            _require_exact_as_float(name, column)
    if hasattr(table, "to_cupy"):
        return table.astype(dtype).to_cupy(dtype=dtype, **nulls)
    if table.ndim == 2 and not nulls:
        # pandas would first join the columns in a dtype of its own choice.
        table = table.astype(dtype)
    return table.to_numpy(dtype=dtype, **nulls)


def _require_exact_as_float(name: Any, column: Any) -> None:
    dtype = _numpy_dtype(column)
    if dtype is None or dtype.kind not in "iu" or dtype.itemsize < 8:
        return
    known = column.dropna() if column.hasnans else column
    if not len(known) or max(-int(known.min()), int(known.max())) <= _LARGEST_EXACT:
        return
    integers = known.to_numpy(dtype=dtype)
    floats = integers.astype(float)
    if floats.max() >= np.iinfo(dtype).max or (floats.astype(dtype) != integers).any():
        cause, remedy = (
            ("its nulls need", "call .fillna()")
            if column.hasnans
            else ("the other columns or partitions need", "convert it by itself")
        )
        raise TypeError(
            f"column {name!r} has integers beyond 2**53, which lose digits in the float64 that "
            f"{cause}: {remedy}, or call .astype(float) to round them"
        )


def _columns(table: Any) -> list[tuple[Any, Any]]:
    return list(table.items()) if table.ndim == 2 else [(table.name, table)]


def _numpy_dtype(column: Any) -> np.dtype[Any] | None:
    """The NumPy dtype of *column*, or None unless it holds numbers."""
    dtype = getattr(column.dtype, "numpy_dtype", column.dtype)
    return dtype if isinstance(dtype, np.dtype) and dtype.kind in "biufc" else None
