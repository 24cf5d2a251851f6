"""Stands in for arrays, and records NumPy calls on them as an expression for one element.

>>> from dask_devbuf._kernels.host.target import HostTarget
>>> x = Trace(HostTarget(), HostTarget.library).read(np.ones((2, 3), "i4"))
>>> y = np.sqrt(x * 2)  # Nothing is computed.
>>> y.dtype.name, y.layout.shape, [str(node.op) for node in in_order([y.element])]
('float64', (2, 3), ['input', 'scalar', 'multiply', 'cast', 'sqrt'])
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from dask_devbuf._kernels import layout as layouts
from dask_devbuf._kernels.errors import CannotFuse
from dask_devbuf._kernels.layout import Layout
from dask_devbuf._kernels.library import Library
from dask_devbuf._kernels.nodes import (
    DTYPES,
    DType,
    Element,
    Node,
    TracedInput,
    convert,
    from_parts,
    parts,
    traced_input,
)
from dask_devbuf._kernels.ops import Op
from dask_devbuf._kernels.program import in_order
from dask_devbuf._kernels.target import Target

#: The NumPy functions that can be traced, by name. The module `functions` registers them.
FUNCTIONS: dict[str, Callable[..., Any]] = {}
F = TypeVar("F", bound=Callable[..., Any])


def register(table: dict[str, Callable[..., Any]]) -> Callable[[F], F]:
    """Return a decorator that adds a function to *table*, without its leading underscore."""

    def add(func: F) -> F:
        table[func.__name__.removeprefix("_")] = func
        return func

    return add


class Source(NamedTuple):
    """An array that a kernel reads, and how its axes line up with the last ones of a value."""

    array: Any
    layout: Layout
    trace: Trace


class Trace:
    """The state that the values of one expression share: target, library and first refusal."""

    def __init__(self, target: Target, library: Library) -> None:
        self.target = target
        self.library = library
        #: Kept because a user's function might catch the exception and hide it.
        self.refusal: str | None = None
        #: The function, method or attribute that had no traced form, if that was the refusal.
        self.missing: str | None = None

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or reason
        raise CannotFuse(reason)

    def refuse_missing(self, kind: str, name: str) -> NoReturn:
        if not self.refusal:
            self.missing = name.rpartition(".")[2]
        self.refuse(f"{kind} {name}")

    def require(self, dtype: DType) -> None:
        if dtype not in DTYPES:
            self.refuse(f"dtype {dtype if dtype.kind in 'biufc' else dtype.type.__name__}")

    def read(self, array: Any) -> Value:
        """Return a traced value that reads *array*, which has the target's array type."""
        dtype = array.dtype
        self.require(dtype)
        self.target.check(array)
        source = Source(array, Layout(array.shape, array.strides), self)
        return Value(self, traced_input(source, dtype), dtype, source.layout)

    def kind(self, operand: object) -> Any:
        """Return the dtype to promote with. Python's numbers are weak, so their type is used."""
        kind = type(operand)
        if kind in (int, float, complex):
            return kind
        if kind is bool:
            return np.dtype(bool)
        known: Any = operand
        # NumPy's scalars turn into 0-d arrays when they are compared.
        if kind is Value or issubclass(kind, np.generic) or (kind is np.ndarray and not known.ndim):
            self.require(known.dtype)
            return known.dtype
        self.refuse(f"operand of type {kind.__name__}")

    def common_dtype(self, *operands: Any) -> DType:
        kinds = map(self.kind, operands)
        return np.result_type(*(kind() if isinstance(kind, type) else kind for kind in kinds))

    def element(self, operand: Any, dtype: DType) -> Element:
        """Convert a traced value or a scalar to an element of *dtype*."""
        self.require(dtype)
        if type(operand) is Value:
            return convert(operand.element, dtype)
        self.kind(operand)
        scalar = dtype.type(operand)
        numbers = (scalar.real, scalar.imag) if dtype.kind == "c" else (scalar,)
        return from_parts([Node(Op.SCALAR, (), number.dtype, number) for number in numbers])

    def result(self, element: Element, dtype: DType, operands: Sequence[Any]) -> Value:
        """Wrap *element* as the result of an elementwise function, with NumPy's layout."""
        given = tuple(operand.layout for operand in operands if type(operand) is Value)
        return Value(self, element, dtype, layouts.of_ufunc(given, self.library.keeps_order))

    def apply(self, name: str, operands: Sequence[Any], loop: Sequence[DType]) -> Value:
        """Trace the library's ufunc *name*. *loop* has the operands' dtypes, then the result's."""
        *dtypes, dtype = loop
        elements = list(map(self.element, operands, dtypes))
        lower = self.library.ufuncs.get((name, dtypes[0].kind))
        if lower is None or len(set(dtypes)) > 1:
            self.refuse(f"{name} of {' and '.join(map(str, dict.fromkeys(dtypes)))}")
        return self.result(lower(*elements), dtype, operands)


def _refusing(reason: str) -> Any:
    return lambda self, *args, **kwargs: self.trace.refuse(reason)


def method_for(name: str) -> Any:
    return lambda self, *args, **kwargs: self.call(name, (self, *args), kwargs)


class StandIn(NDArrayOperatorsMixin):
    """Takes an array's place, and dispatches NumPy's and CuPy's calls to traced functions."""

    __slots__ = ()
    trace: Trace

    def _function(self, name: str) -> Callable[..., Any] | None:
        """Return the traced function *name*, if any. It takes the trace as its first argument."""
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self.trace.refuse_missing("attribute", name)

    def call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if (func := self._function(name)) is None:
            self.trace.refuse_missing("function", name)
        try:
            return func(self.trace, *args, **kwargs)
        except CannotFuse:
            raise
        except Exception:
            label = args[0].__name__ if name == "ufunc" else name
            self.trace.refuse(f"these arguments of {label}")

    def __array_function__(self, func: Any, types: object, args: Any, kwargs: Any) -> Any:
        ours = getattr(np, func.__name__, None) is func
        return self.call(
            func.__name__ if ours else f"{func.__module__}.{func.__name__}", args, kwargs
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        name = ufunc.__name__
        if getattr(np, name, None) is not ufunc or ufunc.nout != 1 or ufunc.signature:
            self.trace.refuse_missing("function", name)
        if method != "__call__":
            self.trace.refuse_missing("function", f"{name}.{method}")
        return self.call("ufunc", (ufunc, *args), kwargs)

    def __cupy_override_elementwise_kernel__(self, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        """Trace ``cupy.exp`` and CuPy's other ufuncs, which call this hook, as NumPy's."""
        func = getattr(np, kernel.name.removeprefix("cupy_"), None)
        if func is None or not kernel.name.startswith("cupy_"):
            self.trace.refuse(f"kernel {kernel.name}")
        return func(*args, **kwargs)

    __ipow__ = method_for("power_in_place")
    __pow__ = method_for("power_operator")
    __copy__ = copy = method_for("copy")
    astype = method_for("astype")
    clip = method_for("clip")
    round = method_for("round")
    conj = conjugate = method_for("conjugate_method")
    real = property(method_for("real"))
    imag = property(method_for("imag"))

    __bool__ = _refusing("branching on the data")
    __array__ = _refusing("conversion to an array")
    __float__ = __int__ = __complex__ = _refusing("conversion to a number")
    __repr__ = __reduce_ex__ = __deepcopy__ = _refusing("inspecting the data")


class Value(StandIn):
    """A traced array. It has no ``shape``, since an elementwise function should not need one."""

    __slots__ = ("dtype", "element", "layout", "shares_memory", "trace")

    def __init__(self, trace: Trace, element: Element, dtype: DType, layout: Layout) -> None:
        self.trace = trace
        self.element = element
        self.dtype = dtype
        self.layout = layout
        #: Whether it is a view or has one. A write would have to change both, so it is refused.
        self.shares_memory = False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Make ``isinstance`` in a user's function answer as it does for a real array."""
        return self.trace.target.array_type

    def reads_only_from(self, trace: Trace) -> bool:
        details = (node.detail for node in in_order(parts(self.element)))
        return all(cast(Source, x.origin).trace is trace for x in details if type(x) is TracedInput)

    def rearranged(self, axes: Sequence[int | None]) -> Value:
        """Transpose the value. None adds an axis of length 1, and such an axis may be left out."""
        return self._viewed(lambda layout: layout.rearranged(axes))

    def in_windows(self, window: Sequence[int]) -> Value:
        """Split each axis in two: one over the whole windows, and one within a window."""
        value = self._viewed(lambda layout: layout.in_windows(self.layout.shape, window))
        # A traced value's strides only rank its axes, and multiplying them would change the ranks.
        ranks = tuple(rank for rank in self.layout.strides for _ in range(2))
        value.layout = value.layout._replace(strides=ranks)
        return value

    def _viewed(self, view: Callable[[Layout], Layout]) -> Value:
        moved: dict[Node, Node] = {}
        for node in in_order(parts(self.element)):
            detail = node.detail
            if type(detail) is TracedInput:
                source = cast(Source, detail.origin)
                layout = view(source.layout.broadcast(len(self.layout.shape)))
                detail = TracedInput(Source(source.array, layout, source.trace), detail.part)
            moved[node] = Node(node.op, tuple(moved[o] for o in node.operands), node.dtype, detail)
        element = from_parts([moved[part] for part in parts(self.element)])
        return Value(self.trace, element, self.dtype, view(self.layout))

    def overwrite(self, value: Value) -> Value:
        if self.shares_memory:
            self.trace.refuse("writing to a view")
        self.element = convert(value.element, self.dtype)
        return self

    def _function(self, name: str) -> Callable[..., Any] | None:
        if name not in FUNCTIONS:
            return None
        return self.trace.library.functions.get(name, FUNCTIONS[name])

    __setitem__ = method_for("setitem")
    __len__ = __iter__ = __getitem__ = _refusing("indexing")
