"""NumPy's random distributions, drawn by CuPy."""

from __future__ import annotations

from typing import Any

import numpy as np

_RENAMED = {"random": "random_sample", "integers": "randint"}
#: CuPy's forms of these take NumPy's parameters in NumPy's order, and draw scalars.
_NAMES = """
    beta binomial chisquare exponential f gamma geometric gumbel hypergeometric integers laplace
    logistic lognormal logseries negative_binomial noncentral_chisquare noncentral_f normal pareto
    poisson power randint random random_sample rayleigh standard_cauchy standard_exponential
    standard_gamma standard_normal standard_t triangular uniform vonmises wald weibull zipf
"""
DISTRIBUTIONS = frozenset(_NAMES.split())


def can_draw(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    is_plain = all(value is None or np.isscalar(value) for value in (*args, kwargs.get("high")))
    is_usual = kwargs.keys() <= {"dtype", "high", "endpoint", "out"}
    is_flags = np.dtype(kwargs.get("dtype")) == bool
    return name in DISTRIBUTIONS and is_plain and is_usual and not is_flags


def draw(
    seed: int,
    name: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    size: tuple[int, ...],
    dtype: np.dtype[Any],
) -> Any:
    import cupy

    name = _RENAMED.get(name, name)
    if name == "randint":
        low, high, *_ = (*args, kwargs.get("high"))
        low, high = (0, low) if high is None else (low, high)
        args = (int(low), int(high) + bool(kwargs.get("endpoint")))
    return getattr(cupy.random.RandomState(seed), name)(*args, size=size, dtype=dtype)
