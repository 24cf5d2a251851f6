"""The record of a step, which fusion, the host fallback, reruns and the report all read."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto


class Kind(Enum):
    """How a step is lowered."""

    #: The step's function is called on traced values, and joins the next kernel.
    ELEMENTWISE = auto()
    #: The stage of a reduction that reads a chunk. The record names its planner.
    REDUCTION = auto()
    #: A later stage of a reduction. Dask's own code is traced on the partial results.
    MERGE = auto()
    #: On plain arrays the step only makes a view or a list, so it need not end a kernel.
    VIEW = auto()
    #: The step only moves data or calls BLAS, so the report does not count it as uncompiled.
    MOVE = auto()
    #: A step of flox or SciPy. `_fusion.libraries` replaces and counts the functions that it calls.
    LIBRARY = auto()
    #: A step of this package, which launches and counts its own kernels.
    OWN = auto()
    #: The step runs as Dask made it, and the report counts it as uncompiled.
    UNKNOWN = auto()


class Effect(Enum):
    """What a step may do beside returning its result."""

    #: Nothing: the step is pure.
    NONE = auto()
    #: The step reads through a store or a lock that it is given, which is safe to do twice.
    READS_STORE = auto()
    #: The step overwrites a region of a store with a chunk, so a second call changes nothing more.
    WRITES_STORE = auto()
    UNKNOWN = auto()


_COMPILED = (Kind.ELEMENTWISE, Kind.REDUCTION, Kind.MERGE)
_READ_ONLY = (Effect.NONE, Effect.READS_STORE)
_ON_STORES = (Effect.READS_STORE, Effect.WRITES_STORE)


@dataclass(frozen=True, eq=False, slots=True)
class StepRecord:
    """The defaults describe a step of which nothing is known, and which is therefore unsafe."""

    #: The path by which the step's function can be imported.
    path: str
    kind: Kind = Kind.UNKNOWN
    effect: Effect = Effect.UNKNOWN
    #: The step's name in the report, where its function's name is not the one that users type.
    label: str = ""
    #: On real numbers, its kernel gives values that are equal to the library's.
    exact: bool = False

    # How the step is recognised, beside its path.
    #: The paths of the functions that a partial must have bound as its first arguments.
    bound: tuple[str, ...] = ()
    #: A further positional argument would be an output array or the like.
    most_arguments: int | None = None
    #: A keyword that makes the step work in place unless it is True.
    copy_keyword: str | None = None

    # How the step is lowered, beside its kind.
    #: For a reduction, ``module:function`` in `_fusion.reductions`.
    planner: str = ""
    #: The name in `_kernels.folds` of the fold that it computes, if there is just one.
    fold: str = ""
    #: The step's arguments may be lists, axes or functions, and not only arrays and numbers.
    takes_objects: bool = False
    #: The step's operands are matched by index, as in a tensor product, and are not broadcast.
    contracts: bool = False
    #: The kinds of dtype on which the library is as quick as a kernel that fuses nothing.
    quick_dtypes: str = ""
    #: Without a kernel it calls BLAS, so the report charges it no lost time.
    calls_blas: bool = False
    #: The step is a Python operator, whose result NumPy can write over a temporary operand.
    is_operator: bool = False
    #: The step permutes axes, which can also be done to a traced value.
    transposes: bool = False
    #: The step is Dask's assignment to a chunk, whose indices must be on the host.
    assigns: bool = False

    @property
    def is_compiled(self) -> bool:
        return self.kind in _COMPILED

    @property
    def is_pure(self) -> bool:
        return self.effect is Effect.NONE

    @property
    def only_reads(self) -> bool:
        """Whether the step is known to leave its inputs as they were."""
        return self.effect in _READ_ONLY

    @property
    def may_reuse_handles(self) -> bool:
        """Whether the stores and locks that the step is given do not forbid a second run."""
        return self.effect in _ON_STORES

    @property
    def mixes_devices(self) -> bool:
        """Whether the step may be given host arrays together with device arrays."""
        return self.kind is Kind.ELEMENTWISE or self.contracts
