"""Writes one function in LLVM IR: its values, loops and accesses to memory.

The function is already vectorised and keeps no variables in memory, so LLVM only selects
instructions. No pass can reorder the arithmetic, or leave a loop scalar. Addresses are integers and
pointers are typed, which every supported LLVM can parse.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from dask_devbuf._kernels.nodes import DType

#: A value of type i64: its name, or a constant.
Integer = str | int

_RARELY = '!prof !{!"branch_weights", i32 1, i32 1000}'
_STREAMING = "!nontemporal !{i32 1}"


class Vector(NamedTuple):
    name: str
    #: LLVM's type of one lane.
    lane: str
    lanes: int

    @property
    def type(self) -> str:
        return f"<{self.lanes} x {self.lane}>"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def lane_type(dtype: DType) -> str:
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"


def constant(numbers: Sequence[object], lane: str) -> Vector:
    return Vector(f"<{', '.join(f'{lane} {n}' for n in numbers)}>", lane, len(numbers))


class Builder:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._declarations: dict[str, None] = {}
        self._numbers = itertools.count()
        self._block = "entry"

    def source(self, name: str) -> str:
        head = [*self._declarations, f"define void @{name}(i8* %arguments) nounwind {{", "entry:"]
        return "\n".join([*head, *self._lines, "ret void", "}"])

    def _name(self) -> str:
        return f"v{next(self._numbers)}"

    def value(self, instruction: str) -> str:
        name = f"%{self._name()}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def vector(self, instruction: str, like: Vector, lane: str | None = None) -> Vector:
        return Vector(self.value(instruction), lane or like.lane, like.lanes)

    def integer(self, opcode: str, a: Integer, b: Integer) -> str:
        return self.value(f"{opcode} i64 {a}, {b}")

    def lesser(self, a: Integer, b: Integer) -> str:
        return self.value(f"select i1 {self.integer('icmp slt', a, b)}, i64 {a}, i64 {b}")

    def greater(self, a: Integer, b: Integer) -> str:
        return self.value(f"select i1 {self.integer('icmp sgt', a, b)}, i64 {a}, i64 {b}")

    def moved(self, start: Integer, count: Integer, stride: Integer) -> str:
        return self.integer("add", start, self.integer("mul", count, stride))

    def intrinsic(self, name: str, result: str, *arguments: tuple[str, Integer]) -> str:
        """Call ``llvm.<name>`` with *arguments*, each a type and a value."""
        types = ", ".join(kind for kind, _ in arguments)
        self._declarations[f"declare {result} @llvm.{name}({types})"] = None
        call = f"call {result} @llvm.{name}({', '.join(f'{k} {v}' for k, v in arguments)})"
        if result == "void":
            self._lines.append(call)
            return ""
        return self.value(call)

    def call_kernel(self, address: Integer, arguments: Integer) -> None:
        function, given = self.pointer(address, "void (i8*)"), self.pointer(arguments, "i8")
        self._lines.append(f"call void {function}(i8* {given})")

    def convert(self, opcode: str, vector: Vector, lane: str) -> Vector:
        if lane == vector.lane:
            return vector
        return self.vector(f"{opcode} {vector} to <{vector.lanes} x {lane}>", vector, lane)

    def select(self, condition: Vector, chosen: Vector, other: Vector) -> Vector:
        return self.vector(f"select {condition}, {chosen}, {other}", chosen)

    def shuffle(self, one: Vector, other: Vector, picks: Sequence[int]) -> Vector:
        name = self.value(f"shufflevector {one}, {other}, {constant(picks, 'i32')}")
        return Vector(name, one.lane, len(picks))

    def gather(self, names: Sequence[str], lane: str) -> Vector:
        """Build a vector from the scalar values with these *names*."""
        vector = Vector("undef", lane, len(names))
        for position, name in enumerate(names):
            vector = self.vector(f"insertelement {vector}, {lane} {name}, i32 {position}", vector)
        return vector

    def splat(self, name: str, lane: str, lanes: int) -> Vector:
        single = self.gather([name], lane)
        return self.shuffle(single, single, [0] * lanes)

    def extract(self, vector: Vector, position: int) -> str:
        return self.value(f"extractelement {vector}, i32 {position}")

    def pointer(self, address: Integer, kind: str) -> str:
        return self.value(f"inttoptr i64 {address} to {kind}*")

    def load(self, address: Integer, kind: str) -> str:
        return self.value(f"load {kind}, {kind}* {self.pointer(address, kind)}, align 1")

    def store(self, address: Integer, kind: str, name: str) -> None:
        self._lines.append(f"store {kind} {name}, {kind}* {self.pointer(address, kind)}, align 1")

    def stream(self, address: Integer, kind: str, name: str) -> None:
        """Store a whole line, bypassing the cache. Other threads see it only after a `fence`."""
        pointer = self.pointer(address, kind)
        self._lines.append(f"store {kind} {name}, {kind}* {pointer}, align 64, {_STREAMING}")

    def fence(self) -> None:
        self._lines.append("fence seq_cst")

    def _enter(self, block: str) -> None:
        self._lines.append(f"{block}:")
        self._block = block

    def if_any(
        self, lanes: Vector, then: Callable[[], Vector], otherwise: Callable[[], Vector]
    ) -> Vector:
        """Run *then* if any of the *lanes* is true, which should be rare, else *otherwise*."""
        bits = self.value(f"bitcast {lanes} to i{lanes.lanes}")
        condition = self.value(f"icmp ne i{lanes.lanes} {bits}, 0")
        first, second, joined = self._name(), self._name(), self._name()
        self._lines.append(f"br i1 {condition}, label %{first}, label %{second}, {_RARELY}")
        ends = []
        for block, branch in ((first, then), (second, otherwise)):
            self._enter(block)
            result = branch()
            ends.append(f"[{result.name}, %{self._block}]")
            self._lines.append(f"br label %{joined}")
        self._enter(joined)
        return self.vector(f"phi {result.type} {', '.join(ends)}", result)

    @contextmanager
    def loop(
        self, start: Integer, stop: Integer, by: Integer = 1, carried: list[Vector] | None = None
    ) -> Iterator[str]:
        """Write a loop whose body is the ``with`` block, and yield its counter.

        The block may replace the values in *carried*. After the loop, the list holds the final
        ones.
        """
        carried = [] if carried is None else carried
        head, body, end, before = self._name(), self._name(), self._name(), self._block
        self._lines.append(f"br label %{head}")
        self._enter(head)
        phis_at, initial = len(self._lines), list(carried)
        self._lines.append("")
        counter = f"%{self._name()}"
        carried[:] = current = [each._replace(name=f"%{self._name()}") for each in carried]
        more = self.integer("icmp slt", counter, stop)
        self._lines.append(f"br i1 {more}, label %{body}, label %{end}")
        self._enter(body)
        yield counter
        following = self.integer("add", counter, by)
        self._lines.append(f"br label %{head}")
        phis = [f"{counter} = phi i64 [{start}, %{before}], [{following}, %{self._block}]"]
        for now, first, then in zip(current, initial, carried, strict=True):
            choices = f"[{first.name}, %{before}], [{then.name}, %{self._block}]"
            phis.append(f"{now.name} = phi {now.type} {choices}")
        self._lines[phis_at] = "\n".join(phis)
        carried[:] = current
        self._enter(end)
