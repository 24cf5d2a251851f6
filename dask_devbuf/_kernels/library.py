"""What differs between the array libraries whose results a kernel must equal."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from dask_devbuf._kernels.complex_ufuncs import COMPLEX
from dask_devbuf._kernels.ufuncs import REAL, UfuncTable


@dataclass(frozen=True, eq=False)
class Library:
    #: A ufunc that is missing here has no kernel.
    ufuncs: UfuncTable
    #: Whether a result's axes lie in memory as its operands' do, rather than in C order.
    keeps_order: bool
    #: Whether ``x ** 0.5`` is ``sqrt(x)``, which differs at -0.0 and at minus infinity.
    half_power_is_root: bool
    #: This library's own versions of some of `tracer.FUNCTIONS`.
    functions: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    #: Whether ``nansum`` and the like skip a whole complex number, and not just its NaN part.
    skips_complex_nans: bool = True
    #: Whether ``nanargmin`` treats NaN as infinity, and so can return the position of a NaN.
    nan_ties_with_infinity: bool = True
    #: Whether float32 arithmetic flushes denormal operands and results to zero.
    flushes_denormals: bool = False


NUMPY = Library(REAL | COMPLEX, keeps_order=True, half_power_is_root=True)
