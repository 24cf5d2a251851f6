"""The record of every known step.

To add an elementwise step, add its row here and teach the tracer its function in
`_kernels.functions`. To add a reduction, add its row and write the planner that the row names.

Rows name their functions by path, because importing ``dask.array`` would cost half a second on a
worker that has no use for it. tests/steps/test_table.py checks every row against the libraries.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from dask_devbuf._steps.record import Effect, Kind, StepRecord

_CHUNK, _CORE = "dask.array.chunk", "dask.array.core"
_REDUCTIONS, _ROUTINES = "dask.array.reductions", "dask.array.routines"


def _rows(module: str, names: str, **fields: Any) -> list[StepRecord]:
    """A record for each of the *names*. ``name=label`` also gives the step its label."""
    pairs = (each.partition("=") for each in names.split())
    return [StepRecord(f"{module}.{name}", label=label, **fields) for name, _, label in pairs]


_pure = partial(_rows, effect=Effect.NONE)
_elementwise = partial(_pure, kind=Kind.ELEMENTWISE)
_operator = partial(_elementwise, "_operator", is_operator=True)
_reduction = partial(_pure, kind=Kind.REDUCTION)
_merge = partial(_pure, kind=Kind.MERGE, takes_objects=True)
_view = partial(_pure, kind=Kind.VIEW)
_move = partial(_pure, kind=Kind.MOVE)
_library = partial(_rows, kind=Kind.LIBRARY)


def _folds(module: str, names: str, **fields: Any) -> list[StepRecord]:
    """Reductions that are one fold each. A step's fold has the name that users call the step by."""
    fields |= {"planner": "simple:reduction", "most_arguments": 1}
    return [
        record
        for name in names.split()
        for record in _reduction(module, name, fold=name.rpartition("=")[2], **fields)
    ]


def _position(fold: str, finder: str) -> list[StepRecord]:
    """One of ``argmin`` and its siblings, which share a function and differ in what it is given."""
    name, bound = f"arg_chunk={finder.rpartition('.')[2].lstrip('_')}", (f"numpy.{fold}", finder)
    fields = {"planner": "positions:position", "takes_objects": True, "exact": True}
    return _reduction(_REDUCTIONS, name, bound=bound, fold=fold, **fields)


_EXACT_UFUNCS = """absolute add bitwise_and bitwise_or bitwise_xor ceil conjugate copysign deg2rad
    degrees divide equal fabs floor floor_divide fmax fmin fmod greater greater_equal heaviside
    invert isfinite isinf isnan left_shift less less_equal logical_and logical_not logical_or
    logical_xor maximum minimum multiply negative not_equal positive rad2deg radians reciprocal
    remainder right_shift rint sign signbit sqrt square subtract trunc"""


def _ufuncs() -> list[StepRecord]:
    """All of NumPy's ufuncs. The tracer declines those that have no kernel."""
    arities = {each.__name__: each.nin for each in vars(np).values() if type(each) is np.ufunc}
    exact = _EXACT_UFUNCS.split()
    return [
        record
        for name, arity in arities.items()
        for record in _elementwise("numpy", name, most_arguments=arity, exact=name in exact)
    ]


RECORDS = (
    *_ufuncs(),
    *_operator("add sub mul truediv floordiv mod neg pos abs lt le gt ge eq ne", exact=True),
    *_operator("invert and_ or_ xor lshift rshift", exact=True),
    *_operator("pow"),
    *_elementwise("builtins", "abs", exact=True),
    *_elementwise("numpy", "where isclose", exact=True),
    *_elementwise("numpy", "clip", exact=True, most_arguments=3),
    *_elementwise("numpy", "round around", exact=True, most_arguments=2),
    *_elementwise("numpy", "nan_to_num", exact=True, most_arguments=1, copy_keyword="copy"),
    *_elementwise("numpy", "angle"),
    *_elementwise(_CHUNK, "astype", exact=True),
    *_elementwise(_ROUTINES, "_select=select", exact=True),
    *_elementwise(_REDUCTIONS, "_sqrt=std _cumsum_merge=cumsum _cumprod_merge=cumprod", exact=True),
    #
    *_folds("numpy", "sum nansum"),
    *_folds("numpy", "prod nanprod min nanmin max nanmax", exact=True),
    # The library stops at the first boolean that decides.
    *_folds("numpy", "any all", exact=True, quick_dtypes="b"),
    *_folds(_REDUCTIONS, "chunk_min=min _nanmin_skip=nanmin", exact=True),
    *_folds(_REDUCTIONS, "chunk_max=max _nanmax_skip=nanmax", exact=True),
    *_position("min", "numpy.argmin"),
    *_position("max", "numpy.argmax"),
    *_position("nanmin", f"{_REDUCTIONS}._nanargmin"),
    *_position("nanmax", f"{_REDUCTIONS}._nanargmax"),
    *_reduction(_REDUCTIONS, "mean_chunk=mean", planner="moments:mean", most_arguments=1),
    *_reduction(_REDUCTIONS, "moment_chunk=moment", planner="moments:moment", most_arguments=1),
    *_reduction(_CHUNK, "coarsen", planner="simple:coarsen", takes_objects=True),
    *_reduction(
        "dask.array.einsumfuncs", "chunk_einsum=einsum", planner="weighted:einsum", contracts=True
    ),
    *_reduction(
        _ROUTINES,
        "_tensordot=tensordot",
        planner="weighted:tensordot",
        contracts=True,
        quick_dtypes="fc",
        calls_blas=True,
    ),
    *_merge(_REDUCTIONS, "mean_combine=mean mean_agg=mean moment_combine=moment moment_agg=moment"),
    #
    *_view("numpy", "transpose", transposes=True),
    *_view("numpy", "real imag broadcast_to"),
    *_view("numpy.lib.stride_tricks", "sliding_window_view"),
    *_view("dask.array.wrap", "_broadcast_trick_inner=full"),
    *_view("dask._task_spec", "NestedContainer.to_container _identity_cast"),
    *_move("_operator", "getitem"),
    *_move("numpy", "reshape squeeze expand_dims asarray asanyarray dot"),
    *_move("dask.utils.M", "reshape copy"),
    *_move(_CHUNK, "getitem trim"),
    *_move(_CORE, "concatenate3=concatenate concatenate_shaped=concatenate"),
    *_move(_CORE, "_concatenate2=concatenate finalize"),
    *_move(_ROUTINES, "_matmul=matmul _chunk_sum=matmul"),
    *_move("dask.array.overlap", "_trim=trim"),
    *_move("dask.array._shuffle", "_getitem=getitem"),
    *_move("distributed.shuffle._rechunk", "rechunk_transfer=rechunk"),
    *_move(_CORE, "getter getter_nofancy getter_inline", effect=Effect.READS_STORE),
    *_move(_CORE, "load_store_chunk=store", effect=Effect.WRITES_STORE),
    *_rows("dask.array.slicing", "setitem", assigns=True),
    #
    *_library("flox.core", "chunk_reduce"),
    *_library("scipy.ndimage._measurements", "label"),
    *_library("scipy.ndimage._filters", "gaussian_filter gaussian_gradient_magnitude"),
    *_library("scipy.ndimage._filters", "gaussian_laplace laplace prewitt sobel"),
)

# These three are recognised by their form, and not by a path.
#: Dask's merge of a reduction that is one fold: a concatenation, composed with that fold.
MERGED_FOLD = StepRecord("", Kind.MERGE, Effect.NONE, takes_objects=True)
#: Any function of this package. These steps may call a user's function many times in any case.
OWN = StepRecord("", Kind.OWN, Effect.READS_STORE)
UNKNOWN = StepRecord("")

#: The package dask-array has its own copies of these functions of Dask's. Its means and moments
#: are not among them, because they count in another form.
COPIES = {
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
