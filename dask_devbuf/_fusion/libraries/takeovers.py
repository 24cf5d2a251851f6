"""Decides which calls inside flox's and SciPy's steps go to our replacements."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from dask.task_spec import Task
from dask.utils import funcname

from dask_devbuf._backends.array_proxy import leaves
from dask_devbuf._backends.discovery import backend_of
from dask_devbuf._compat.patches import Patch
from dask_devbuf._compat.takeovers import Handlers
from dask_devbuf._fusion.libraries import filters, grouped, regions
from dask_devbuf._fusion.run import SMALL_CHUNKS, Policy
from dask_devbuf._kernels.errors import CannotFuse
from dask_devbuf._kernels.tally import note_unfused, unfused

#: A library's own function.
Stock = Callable[..., Any]


class Takeovers:
    def __init__(
        self, policy: Policy, compiles: bool, run: Callable[[Task, Mapping[Any, Any]], Any]
    ) -> None:
        self._policy = policy
        self._compiles = compiles
        self._run: grouped.RunTask = lambda task: run(task, {})

    def handlers(self) -> Handlers:
        # Device chunks need this handler even if nothing is compiled.
        found: dict[Patch, Stock] = {Patch.FLOX_AGGREGATE: self._aggregate}
        if self._compiles:
            found[Patch.FLOX_COMBINE] = self._combine
            found[Patch.CORRELATE_1D] = partial(self._on_image, self._correlate)
            found[Patch.LABEL] = partial(self._on_image, self._label)
        return found

    def _aggregate(self, stock: Stock, group_idx: Any, array: Any, **options: Any) -> Any:
        """The parameters keep flox's names, because flox may pass them as keywords."""
        is_wanted = backend_of(array) or (self._compiles and self._policy.has_large_array([array]))
        if is_wanted and grouped.can_aggregate(group_idx, array, options):
            return grouped.aggregate(self._run, group_idx, array, options)
        if self._compiles and is_wanted:
            with unfused(f"grouped {funcname(options.get('func'))}"):
                return stock(group_idx, array, **options)
        return stock(group_idx, array, **options)

    def _combine(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(stock).bind(*args, **kwargs).arguments
        partials, is_alike = given.get("x_chunk"), getattr(given.get("reindex"), "blockwise", False)
        # Over several axes, flox reduces the groups' axis too.
        if is_alike and len(given["axis"]) == 1 and self._policy.has_large_array(leaves(partials)):
            keeps_axis = not given.get("is_aggregate")
            if merged := grouped.summed(self._run, partials, given["agg"], keeps_axis):
                return merged
        return stock(*args, **kwargs)

    def _on_image(self, ours: Stock, stock: Stock, input: Any, *args: Any, **kwargs: Any) -> Any:
        if type(input) is np.ndarray and self._policy.has_large_array([input]):
            try:
                return ours(stock, input, *args, **kwargs)
            except CannotFuse as refusal:
                reason = str(refusal)
            with unfused(reason):
                return stock(input, *args, **kwargs)
        if type(input) is np.ndarray:
            note_unfused(SMALL_CHUNKS)
        return stock(input, *args, **kwargs)

    def _correlate(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        return filters.correlate(self._policy.runners[np.ndarray], stock, *args, **kwargs)

    def _label(self, _stock: Stock, *args: Any, **kwargs: Any) -> Any:
        return regions.label(self._policy.runners[np.ndarray].allocate, *args, **kwargs)
