"""``tile[mask]``, which can go through ufuncs and then be assigned through the same mask."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from dask_devbuf._kernels.stencil.terms import Term


class Masked(NDArrayOperatorsMixin):
    """*values* has every cell of the tile. The assignment drops the cells outside *mask*."""

    def __init__(self, values: Any, mask: Term) -> None:
        self.values = values
        self.mask = mask

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        (out,) = options.pop("out", (None,))
        is_plain = method == "__call__" and ufunc.nout == 1 and not ufunc.signature and not options
        if not is_plain or not all(map(self._fits, inputs)) or not (out is None or out is self):
            self._refuse()
        cells = [x.values if type(x) is Masked else x for x in inputs]
        if out is None:
            return Masked(ufunc(*cells), self.mask)
        ufunc(*cells, out=self.values)
        return self

    def __pow__(self, exponent: Any) -> Any:
        """Use the ``**`` operator, which in NumPy takes short cuts that the ufunc does not."""
        if np.isscalar(exponent):
            return Masked(self.values**exponent, self.mask)
        return np.power(self, exponent)

    def _fits(self, operand: Any) -> bool:
        return operand.mask is self.mask if type(operand) is Masked else np.isscalar(operand)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        self.values.trace.refuse("this use of cells that a mask has picked")

    __array__ = __array_function__ = __bool__ = __len__ = __ipow__ = _refuse
