"""The form in which every target is given a kernel. Equal programs share their compiled code."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from dask_devbuf._kernels.nodes import DType, Node


class Step(NamedTuple):
    """A node, with the positions of earlier steps as its operands.

    The detail of an ``input`` is its position among the arrays and the part of its element: 1
    for the imaginary one, else 0. That of a ``scalar`` or an ``argument`` is its position.
    """

    op: str
    operands: tuple[int, ...]
    dtype: DType
    detail: Any


class Routine(NamedTuple):
    """Straight-line code, and the positions of the steps that it gives."""

    steps: tuple[Step, ...]
    results: tuple[int, ...]

    @property
    def result_dtypes(self) -> tuple[DType, ...]:
        return tuple(self.steps[position].dtype for position in self.results)


class Reduction(NamedTuple):
    """How to fold the results of a program's body, by way of a state of several numbers.

    A target may split and order the elements as it likes, but in the same way on every run. To
    stay within the error of pairwise summation, it calls `add` or `merge` on one state no more
    than `LONGEST_CHAIN` times in a row, and merges the states as a tree.
    """

    #: Takes nothing, and gives the state of no elements.
    empty: Routine
    #: Takes a state and then the body's results, and gives a state.
    add: Routine
    #: Takes two states, and gives one.
    merge: Routine
    #: Takes a state, and gives the outputs.
    finish: Routine


#: NumPy's pairwise sum adds this many in a row.
LONGEST_CHAIN = 16


class Program(NamedTuple):
    """The last routine gives one result for each real output, and two for each complex one."""

    inputs: tuple[DType, ...]
    scalars: tuple[DType, ...]
    outputs: tuple[DType, ...]
    body: Routine
    reduction: Reduction | None


def in_order(results: Sequence[Node]) -> Iterator[Node]:
    """Each node that *results* depend on, once, and after its operands."""
    seen: set[Node] = set()
    # A chain can be longer than Python lets a recursion be.
    pending = [(node, False) for node in reversed(results)]
    while pending:
        node, ready = pending.pop()
        if ready:
            yield node
        elif node not in seen:
            seen.add(node)
            pending.append((node, True))
            pending += [(operand, False) for operand in reversed(node.operands)]


def routine(results: Sequence[Node], number: Callable[[Node], Any] | None = None) -> Routine:
    """The steps of *results*, with none repeated. *number* gives inputs' and scalars' details."""
    steps: dict[Step, int] = {}
    positions: dict[Node, int] = {}
    for node in in_order(results):
        detail = number(node) if number and node.op in ("input", "scalar") else node.detail
        step = Step(node.op, tuple([positions[each] for each in node.operands]), node.dtype, detail)
        positions[node] = steps.setdefault(step, len(steps))
    return Routine(tuple(steps), tuple(positions[node] for node in results))
