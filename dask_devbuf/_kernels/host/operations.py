"""Writes a routine's instructions as LLVM vector instructions."""

from __future__ import annotations

import struct
from collections.abc import Sequence

import numpy as np

from dask_devbuf._kernels.corrections import correction
from dask_devbuf._kernels.errors import CannotFuse
from dask_devbuf._kernels.host import processor as system
from dask_devbuf._kernels.host.builder import Builder, Vector, constant, lane_type
from dask_devbuf._kernels.nodes import DType
from dask_devbuf._kernels.ops import FUNCTIONS, ComplexPart, InputPart, Op
from dask_devbuf._kernels.program import Instruction, Routine
from dask_devbuf._kernels.series import series

#: LLVM's opcode for floats, for signed integers, and for unsigned integers and booleans.
_OPCODES = {
    Op.ADD: ("fadd", "add", "add"),
    Op.SUBTRACT: ("fsub", "sub", "sub"),
    Op.MULTIPLY: ("fmul", "mul", "mul"),
    Op.DIVIDE: ("fdiv", "", ""),
    Op.AND: ("", "and", "and"),
    Op.OR: ("", "or", "or"),
    Op.XOR: ("", "xor", "xor"),
    Op.SHIFT_LEFT: ("", "shl", "shl"),
    Op.SHIFT_RIGHT: ("", "ashr", "lshr"),
    Op.LESS: ("fcmp olt", "icmp slt", "icmp ult"),
    Op.LESS_EQUAL: ("fcmp ole", "icmp sle", "icmp ule"),
    Op.EQUAL: ("fcmp oeq", "icmp eq", "icmp eq"),
}
_INTRINSICS = {op: str(op) for op in (Op.SQRT, Op.FLOOR, Op.CEIL, Op.TRUNC, Op.RINT, Op.COPYSIGN)}
_INTRINSICS |= {Op.ABSOLUTE: "fabs", Op.MULTIPLY_ADD: "fmuladd"}
#: glibc's vector versions of these miss exact results, and its scalar ones do not.
_EXACT_ONLY_BY_LANE = (Op.HYPOT, Op.LOG10)
#: Integers below this are exact as doubles, and so is the whole part of their quotient.
_EXACT_DOUBLES = 2**53


def _by_kind(dtype: DType, choices: tuple[str, str, str]) -> str:
    return choices[{"f": 0, "i": 1}.get(dtype.kind, 2)]


def _filled(number: float, like: Vector) -> Vector:
    """Return a constant vector. LLVM writes a float of either width as the bits of a double."""
    is_float = like.lane in ("float", "double")
    text = f"0x{struct.pack('>d', number).hex()}" if is_float else int(number)
    return constant([text] * like.lanes, like.lane)


class Operations:
    def __init__(self, builder: Builder, processor: system.Processor, lanes: int) -> None:
        #: The address of the kernel argument that points to the alarm flag, if there is one.
        self.alarm_slot = ""
        self._builder = builder
        self._processor = processor
        self._lanes = lanes

    def call(self, routine: Routine, *groups: Sequence[Vector]) -> list[Vector]:
        """Write a *routine* whose arguments come in *groups*, and return its results."""
        return self.run(routine, [vector for group in groups for vector in group], ())

    def run(
        self, routine: Routine, given: Sequence[Vector], inputs: Sequence[Sequence[Vector]]
    ) -> list[Vector]:
        """Write a *routine* that is *given* scalars or arguments, and the parts of its *inputs*."""
        values: list[Vector] = []
        # One call gives both parts of a complex result.
        complex_calls: dict[tuple[Op, tuple[int, ...]], list[Vector]] = {}
        for instruction in routine.instructions:
            _, positions, dtype, detail = instruction
            operands = [values[position] for position in positions]
            match detail:
                case InputPart(array, part):
                    value = inputs[array][part]
                case int():
                    value = given[detail]
                case bytes():
                    number = np.frombuffer(detail, dtype).item()
                    value = _filled(number, Vector("", lane_type(dtype), self._lanes))
                case ComplexPart(op, part):
                    if (op, positions) not in complex_calls:
                        complex_calls[op, positions] = self._complex_function(op, operands)
                    value = complex_calls[op, positions][part]
                case None:
                    last = routine.instructions[positions[-1]]
                    value = self._operation(instruction, operands, last.dtype)
            values.append(value)
        return [values[position] for position in routine.results]

    def _binary(self, opcode: str, a: Vector, b: Vector | float) -> Vector:
        other = b if isinstance(b, Vector) else _filled(b, a)
        lane = "i1" if "cmp" in opcode else a.lane
        return self._builder.vector(f"{opcode} {a}, {other.name}", a, lane)

    def _operation(self, instruction: Instruction, operands: list[Vector], dtype: DType) -> Vector:
        """Write an instruction that has no detail. *dtype* is that of its last operand."""
        builder, op, first = self._builder, instruction.op, operands[0]
        if op in _OPCODES:
            return self._binary(_by_kind(dtype, _OPCODES[op]), *operands)
        if op in _INTRINSICS:
            return self._intrinsic(_INTRINSICS[op], operands, dtype)
        if op is Op.WARNED:
            return first
        if op is Op.ALARM:
            return builder.if_any(first, lambda: self._raise_alarm(first), lambda: first)
        if op is Op.BITS:
            return builder.convert("bitcast", first, lane_type(instruction.dtype))
        if op in FUNCTIONS or op is Op.FMOD:
            return self._function(op, operands, dtype)
        if op is Op.NEGATIVE:
            return builder.vector(f"fneg {first}", first)
        if op is Op.SELECT:
            return builder.select(*operands)
        if op is Op.QUOTIENT:
            return self._quotient(first, operands[1], dtype)
        if op is Op.CAST:
            return self._cast(first, dtype, instruction.dtype)
        raise NotImplementedError(op)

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
        """Cast as NumPy does on x86-64. LLVM's own cast gives poison for a value out of range."""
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
        """Divide as doubles where that is exact, since integer division is scalar and slow."""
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

    def _function(self, op: Op, operands: list[Vector], dtype: DType) -> Vector:
        if not (self._processor.fuses_products and (routines := series(op, dtype))):
            return self._system_function(op, operands, dtype)
        estimate, slow_path = routines
        result, rejected = self.call(estimate, operands)

        def with_rejected_lanes() -> Vector:
            if slow_path:
                (others,) = self.call(slow_path, operands)
            else:
                others = self._system_function(op, operands, dtype)
            return self._builder.select(rejected, others, result)

        return self._builder.if_any(rejected, with_rejected_lanes, lambda: result)

    def _system_function(self, op: Op, operands: list[Vector], dtype: DType) -> Vector:
        builder, first = self._builder, operands[0]
        symbol = f"{op}f" if dtype.itemsize == 4 else str(op)
        function = system.widest_function(self._processor, symbol, len(operands), dtype.itemsize)
        if op in _EXACT_ONLY_BY_LANE:
            function = system.scalar_function(symbol)

        def corrected(given: list[Vector]) -> Vector:
            if function.lanes == 1:
                result = builder.gather(
                    self._by_lane(function.address, first.lane, given), first.lane
                )
            else:
                result = self._by_vector(function, given)
            routine = correction(op, dtype)
            return self.call(routine, [result], given)[0] if routine else result

        if function.lanes == 1 or len(operands) > 1:
            return corrected(operands)
        # One NaN sends a whole vector down a slow path, and masked data is full of them.
        missing = self._binary("fcmp uno", first, first)
        ordinary = builder.select(missing, _filled(1.5 if op is Op.ACOSH else 0.5, first), first)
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
        """Call a vector function. Operands are cut to its width, or repeated to fill it."""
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

    def _complex_function(self, op: Op, operands: list[Vector]) -> list[Vector]:
        """Call C's complex function for doubles, which is also more exact for float32."""
        if not system.passes_complex_as_pair():
            raise CannotFuse(f"complex {op} on this processor")
        builder, pair = self._builder, "{double, double}"
        doubles = [builder.convert("fpext", each, "double") for each in operands]
        results = self._by_lane(system.scalar_function(f"c{op}").address, pair, doubles)
        parts = ([builder.value(f"extractvalue {pair} {r}, {i}") for r in results] for i in (0, 1))
        return [
            builder.convert("fptrunc", builder.gather(part, "double"), operands[0].lane)
            for part in parts
        ]
