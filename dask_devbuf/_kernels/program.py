"""The IR that every target compiles: flat, typed and hashable.

A program holds no shape, stride or scalar value, so the chunks of an array have equal programs and
share one compiled kernel. `routine` flattens nodes, and computes each repeated expression once:

>>> from dask_devbuf._kernels.nodes import FLOAT64, arguments
>>> (x,) = arguments([FLOAT64])
>>> print(*routine([x * x + x * x]).instructions, sep="; ")
float64 argument[0](); float64 multiply(0, 0); float64 add(1, 1)
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dask_devbuf._kernels.nodes import DType, Node, TracedInput
from dask_devbuf._kernels.ops import Detail, InputPart, Op


class Instruction(NamedTuple):
    op: Op
    #: The positions of earlier instructions in the same routine.
    operands: tuple[int, ...]
    dtype: DType
    detail: Detail = None

    def __str__(self) -> str:
        detail = "" if self.detail is None else f"[{self.detail!r}]"
        return f"{self.dtype} {self.op}{detail}({', '.join(map(str, self.operands))})"


class Routine(NamedTuple):
    """Straight-line code, and the positions of the instructions whose values it returns."""

    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]

    @property
    def result_dtypes(self) -> tuple[DType, ...]:
        return tuple(self.instructions[position].dtype for position in self.results)


class Reduction(NamedTuple):
    """The routines that fold the results of a program's body into a state of several numbers.

    A target may split and order the elements as it likes, but in the same way on every run. To stay
    within the error of pairwise summation, it calls `add` or `merge` on one state no more than
    `LONGEST_CHAIN` times in a row, and merges the states as a tree.
    """

    #: Takes nothing, and returns the state of no elements.
    empty: Routine
    #: Takes a state and then the body's results, and returns a state.
    add: Routine
    #: Takes two states, and returns one.
    merge: Routine
    #: Takes a state, and returns the outputs.
    finish: Routine


#: NumPy's pairwise sum adds this many elements in a row.
LONGEST_CHAIN = 16


class Program(NamedTuple):
    """One kernel: a body that runs for each element, and optionally a reduction of its results.

    The last routine returns one result for each real output, and two for each complex one.
    """

    inputs: tuple[DType, ...]
    scalars: tuple[DType, ...]
    outputs: tuple[DType, ...]
    body: Routine
    reduction: Reduction | None


def in_order(results: Sequence[Node]) -> Iterator[Node]:
    """Yield each node that *results* depend on, once and after its operands."""
    seen: set[Node] = set()
    # A chain of nodes can be longer than Python's recursion limit.
    pending = [(node, False) for node in reversed(results)]
    while pending:
        node, ready = pending.pop()
        if ready:
            yield node
        elif node not in seen:
            seen.add(node)
            pending.append((node, True))
            for operand in reversed(node.operands):
                if operand not in seen:
                    pending.append((operand, False))


def lower(
    results: Sequence[Node], position_of: Callable[[object], int] | None
) -> tuple[Routine, tuple[np.generic, ...]]:
    """Flatten traced nodes into a routine, and return it with the values of its scalars.

    *position_of* gives the origin of each `TracedInput` its position among the program's inputs.
    """
    instructions: dict[Instruction, int] = {}
    positions: dict[Node, int] = {}
    scalars: list[np.generic] = []
    for node in in_order(results):
        if (detail := node.detail) is not None:
            if isinstance(detail, TracedInput):
                assert position_of is not None
                detail = InputPart(position_of(detail.origin), detail.part)
            elif isinstance(detail, np.generic):
                scalars.append(detail)
                detail = len(scalars) - 1
        operands = tuple(map(positions.__getitem__, node.operands))
        instruction = Instruction(node.op, operands, node.dtype, detail)
        positions[node] = instructions.setdefault(instruction, len(instructions))
    return Routine(tuple(instructions), tuple([positions[x] for x in results])), tuple(scalars)


def routine(results: Sequence[Node]) -> Routine:
    """Flatten nodes whose inputs, scalars and arguments already have their positions."""
    return lower(results, None)[0]


def passing(op: Op, dtypes: Sequence[DType], details: Sequence[Detail]) -> Routine:
    """Return a routine that returns its inputs, scalars or arguments unchanged."""
    return routine([Node(op, (), *leaf) for leaf in zip(dtypes, details, strict=True)])
