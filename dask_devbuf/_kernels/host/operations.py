"""A routine's steps as vector instructions."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence

import numpy as np

from dask_devbuf._kernels.corrections import correction
from dask_devbuf._kernels.errors import CannotFuse
from dask_devbuf._kernels.host import processor as system
from dask_devbuf._kernels.host.builder import Builder, Vector, constant, lane_type
from dask_devbuf._kernels.nodes import FUNCTIONS, DType
from dask_devbuf._kernels.program import Routine, Step
from dask_devbuf._kernels.series import SECOND_TRIES, series

#: The instruction for floats, for signed integers, and for the rest.
_INSTRUCTIONS = {
    "add": ("fadd", "add", "add"),
    "subtract": ("fsub", "sub", "sub"),
    "multiply": ("fmul", "mul", "mul"),
    "divide": ("fdiv", "", ""),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shift_left": ("", "shl", "shl"),
    "shift_right": ("", "ashr", "lshr"),
    "less": ("fcmp olt", "icmp slt", "icmp ult"),
    "less_equal": ("fcmp ole", "icmp sle", "icmp ule"),
    "equal": ("fcmp oeq", "icmp eq", "icmp eq"),
}
_INTRINSICS = {
    "absolute": "fabs",
    "multiply_add": "fmuladd",
    **{name: name for name in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign")},
}
#: glibc's vector versions of these miss exact results, and its scalar ones do not.
_EXACT_ONLY_BY_LANE = ("hypot", "log10")
#: Integers below this are exact as doubles, and so is the whole part of their quotient.
_EXACT_DOUBLES = 2**53


def _by_kind(dtype: DType, choices: tuple[str, str, str]) -> str:
    return choices[{"f": 0, "i": 1}.get(dtype.kind, 2)]


def _filled(number: float, like: Vector) -> Vector:
    """LLVM spells a float of either width by the bits of a double."""
    is_float = like.lane in ("float", "double")
    text = f"0x{struct.pack('>d', number).hex()}" if is_float else int(number)
    return constant([text] * like.lanes, like.lane)


class Operations:
    def __init__(self, builder: Builder, processor: system.Processor, lanes: int) -> None:
        #: Where the kernel's arguments have the address of its alarm, if it has one.
        self.alarm_slot = ""
        self._builder = builder
        self._processor = processor
        self._lanes = lanes

    def call(self, routine: Routine, *groups: Sequence[Vector]) -> list[Vector]:
        """The results of a reduction's *routine*, whose arguments come in *groups*."""
        arguments = [vector for group in groups for vector in group]
        return self.run(routine, lambda step: arguments[step.detail])

    def run(self, routine: Routine, leaf: Callable[[Step], Vector]) -> list[Vector]:
        values: list[Vector] = []
        # One call gives both parts of a complex result.
        complex_calls: dict[tuple[str, tuple[int, ...]], list[Vector]] = {}
        for step in routine.steps:
            operands = [values[position] for position in step.operands]
            if step.op == "literal":
                number = np.frombuffer(step.detail, step.dtype).item()
                value = _filled(number, Vector("", lane_type(step.dtype), self._lanes))
            elif step.op == "complex":
                name, part = step.detail
                if (name, step.operands) not in complex_calls:
                    complex_calls[name, step.operands] = self._complex_function(name, operands)
                value = complex_calls[name, step.operands][part]
            elif operands:
                value = self._operation(step, operands, routine.steps[step.operands[-1]].dtype)
            else:
                value = leaf(step)
            values.append(value)
        return [values[position] for position in routine.results]

    def _binary(self, instruction: str, a: Vector, b: Vector | float) -> Vector:
        other = b if isinstance(b, Vector) else _filled(b, a)
        lane = "i1" if "cmp" in instruction else a.lane
        return self._builder.vector(f"{instruction} {a}, {other.name}", a, lane)

    def _operation(self, step: Step, operands: list[Vector], dtype: DType) -> Vector:
        """*dtype* is that of the operands."""
        builder, op, first = self._builder, step.op, operands[0]
        if op in _INSTRUCTIONS:
            return self._binary(_by_kind(dtype, _INSTRUCTIONS[op]), *operands)
        if op in _INTRINSICS:
            return self._intrinsic(_INTRINSICS[op], operands, dtype)
        if op == "warned":
            return first
        if op == "alarm":
            return builder.if_any(first, lambda: self._raise_alarm(first), lambda: first)
        if op == "bits":
            return builder.convert("bitcast", first, lane_type(step.dtype))
        if op in FUNCTIONS or op == "fmod":
            return self._function(op, operands, dtype)
        if op == "negative":
            return builder.vector(f"fneg {first}", first)
        if op == "select":
            return builder.select(*operands)
        if op == "quotient":
            return self._quotient(first, operands[1], dtype)
        return self._cast(first, dtype, step.dtype)

    def _raise_alarm(self, lanes: Vector) -> Vector:
        self._builder.store(self._builder.load(self.alarm_slot, "i64"), "i8", "1")
        return lanes

    def _cast(self, value: Vector, source: DType, target: DType) -> Vector:
        builder, lane = self._builder, lane_type(target)
        if target.kind == "b":
            return self._binary("fcmp une" if source.kind == "f" else "icmp ne", value, 0)
        if source.kind == "f" and target.kind != "f":
            return self._float_to_integer(value, target)
        widens = source.kind == "b" or target.itemsize > source.itemsize
        if target.kind == "f":
            resize = "fpext" if widens else "fptrunc"
            return builder.convert(_by_kind(source, (resize, "sitofp", "uitofp")), value, lane)
        extend = "sext" if source.kind == "i" else "zext"
        return builder.convert(extend if widens else "trunc", value, lane)

    def _float_to_integer(self, value: Vector, target: DType) -> Vector:
        """Out of range LLVM's cast is poison. Give what NumPy gives on x86-64 instead."""
        builder = self._builder
        bits = 32 if np.can_cast(target, np.int32) else 64
        limit = 2.0 ** (bits - 1)
        signed = builder.convert("fptosi", value, f"i{bits}")
        above = self._binary("fcmp oge", value, -limit)
        fits = self._binary("and", above, self._binary("fcmp olt", value, limit))
        result = builder.select(fits, signed, _filled(-limit, signed))
        if target == np.uint64:
            upper = builder.convert("fptoui", value, "i64")
            fits = self._binary("fcmp olt", value, 2 * limit)
            upper = builder.select(fits, upper, _filled(0, upper))
            result = builder.select(self._binary("fcmp oge", value, limit), upper, result)
        return builder.convert("trunc", result, lane_type(target))

    def _quotient(self, a: Vector, b: Vector, dtype: DType) -> Vector:
        """Processors divide integers one at a time, and slowly, but doubles in vectors."""
        builder, sign = self._builder, "s" if dtype.kind == "i" else "u"

        def as_doubles() -> Vector:
            x, y = (builder.convert(f"{sign}itofp", each, "double") for each in (a, b))
            return builder.convert(f"fpto{sign}i", self._binary("fdiv", x, y), a.lane)

        if dtype.itemsize < 8:
            return as_doubles()
        offset = _EXACT_DOUBLES // 2 if sign == "s" else 0
        both = self._binary("or", self._binary("add", a, offset), self._binary("add", b, offset))
        large = self._binary("icmp uge", both, _EXACT_DOUBLES)
        return builder.if_any(large, lambda: self._binary(f"{sign}div", a, b), as_doubles)

    def _intrinsic(self, name: str, operands: list[Vector], dtype: DType) -> Vector:
        first, arguments = operands[0], [(each.type, each.name) for each in operands]
        name = f"{name}.v{first.lanes}f{8 * dtype.itemsize}"
        return first._replace(name=self._builder.intrinsic(name, first.type, *arguments))

    def _function(self, name: str, operands: list[Vector], dtype: DType) -> Vector:
        routine = series(name, dtype) if self._processor.fuses_products else None
        if routine is None:
            return self._system_function(name, operands, dtype)
        result, left_out = self.call(routine, operands)

        def mended() -> Vector:
            second_try = series(SECOND_TRIES.get(name, ""), dtype)
            if second_try:
                asked, _ = self.call(second_try, operands)
            else:
                asked = self._system_function(name, operands, dtype)
            return self._builder.select(left_out, asked, result)

        return self._builder.if_any(left_out, mended, lambda: result)

    def _system_function(self, name: str, operands: list[Vector], dtype: DType) -> Vector:
        builder, first = self._builder, operands[0]
        symbol = f"{name}f" if dtype.itemsize == 4 else name
        function = system.widest_function(self._processor, symbol, len(operands), dtype.itemsize)
        if name in _EXACT_ONLY_BY_LANE:
            function = system.scalar_function(symbol)

        def corrected(given: list[Vector]) -> Vector:
            if function.lanes == 1:
                result = builder.gather(
                    self._by_lane(function.address, first.lane, given), first.lane
                )
            else:
                result = self._by_vector(function, given)
            routine = correction(name, dtype)
            return self.call(routine, [result], given)[0] if routine else result

        if function.lanes == 1 or len(operands) > 1:
            return corrected(operands)
        # One NaN sends a whole vector down a slow path, and masked data is full of them.
        missing = self._binary("fcmp uno", first, first)
        ordinary = builder.select(missing, _filled(1.5 if name == "acosh" else 0.5, first), first)
        return builder.select(missing, first, corrected([ordinary]))

    def _call(self, address: int, result: str, kind: str, arguments: Sequence[str]) -> str:
        signature = f"{result} ({', '.join([kind] * len(arguments))})"
        function = self._builder.pointer(address, signature)
        given = ", ".join(f"{kind} {argument}" for argument in arguments)
        return self._builder.value(f"call {result} {function}({given})")

    def _by_lane(self, address: int, result: str, operands: list[Vector]) -> list[str]:
        extract, lane = self._builder.extract, operands[0].lane
        return [
            self._call(address, result, lane, [extract(each, position) for each in operands])
            for position in range(self._lanes)
        ]

    def _by_vector(self, function: system.Function, operands: list[Vector]) -> Vector:
        """Cut the operands to the function's width, or repeat their lanes to fill it."""
        builder, results = self._builder, []
        for start in range(0, self._lanes, function.lanes):
            picks = [(start + i) % self._lanes for i in range(function.lanes)]
            pieces = [builder.shuffle(each, each, picks) for each in operands]
            kind = pieces[0].type
            name = self._call(function.address, kind, kind, [piece.name for piece in pieces])
            results.append(pieces[0]._replace(name=name))
        while len(results) > 1:
            pairs = zip(results[::2], results[1::2], strict=True)
            results = [builder.shuffle(a, b, range(2 * a.lanes)) for a, b in pairs]
        return builder.shuffle(results[0], results[0], range(self._lanes))

    def _complex_function(self, name: str, operands: list[Vector]) -> list[Vector]:
        """C's function for doubles, which is also the more exact for floats."""
        if not system.passes_complex_as_pair():
            raise CannotFuse(f"complex {name} on this processor")
        builder, pair = self._builder, "{double, double}"
        doubles = [builder.convert("fpext", each, "double") for each in operands]
        results = self._by_lane(system.scalar_function(f"c{name}").address, pair, doubles)
        parts = ([builder.value(f"extractvalue {pair} {r}, {i}") for r in results] for i in (0, 1))
        return [
            builder.convert("fptrunc", builder.gather(part, "double"), operands[0].lane)
            for part in parts
        ]
