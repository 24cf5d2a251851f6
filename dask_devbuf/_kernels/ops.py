"""The operations of the IR, each with its signature. All of them act on single real numbers.

Everything else that NumPy's functions promise, complex numbers included, is written in terms of
these operations, once for all targets. To add an operation, add a member to `Op`, and its code
to ``host/operations.py`` and ``cuda/expressions.py``.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, unique
from types import NoneType
from typing import Literal, NamedTuple

TargetName = Literal["host", "cuda"]


class InputPart(NamedTuple):
    #: The array's position among the program's inputs.
    array: int
    #: 1 for the imaginary part of a complex element, else 0.
    part: int


class ComplexPart(NamedTuple):
    #: One of `COMPLEX_FUNCTIONS`.
    function: Op
    #: 0 for the real part of the function's result, and 1 for the imaginary part.
    part: int


#: What an instruction needs besides its operands. The signature says which type it has.
Detail = InputPart | ComplexPart | int | bytes | None


# Signatures compare by identity, so members of `Op` with the same fields are not aliases.
# ruff: noqa: PIE796
@dataclass(frozen=True, eq=False)
class Signature:
    """Dtypes are letters: every T is the same dtype, ? is boolean, and U is any other dtype."""

    operands: str
    #: The dtype kinds that T may have.
    kinds: str = "biuf"
    result: Literal["T", "?", "U"] = "T"
    detail: type[Detail] = NoneType
    #: Whether it is C's function of the same name, within 4 ulp and within the function's range.
    inexact: bool = False
    targets: tuple[TargetName, ...] = ("host", "cuda")


@unique
class Op(Enum):
    """The value of each member is its signature."""

    # Every task hashes a program to find its kernel, and Enum's own hash is a Python function.
    __hash__ = object.__hash__

    #: An element of an array.
    INPUT = Signature("", detail=InputPart)
    #: A parameter of the kernel, by its position.
    SCALAR = Signature("", detail=int)
    #: A parameter of a routine other than a program's body, by its position.
    ARGUMENT = Signature("", detail=int)
    #: A constant in the code. As bytes, -0.0 differs from 0.0, and NaN equals itself.
    LITERAL = Signature("", detail=bytes)

    # Integers wrap round. Floats are rounded after each operation, and never contracted.
    ADD = Signature("TT", "iuf")
    SUBTRACT = Signature("TT", "iuf")
    MULTIPLY = Signature("TT", "iuf")
    DIVIDE = Signature("TT", "f")
    NEGATIVE = Signature("T", "f")
    ABSOLUTE = Signature("T", "f")
    SQRT = Signature("T", "f")
    FLOOR = Signature("T", "f")
    CEIL = Signature("T", "f")
    TRUNC = Signature("T", "f")
    RINT = Signature("T", "f")
    COPYSIGN = Signature("TT", "f")
    FMOD = Signature("TT", "f")
    #: ``a * b + c``, rounded once or twice, whichever is quicker.
    MULTIPLY_ADD = Signature("TTT", "f")
    #: Rounds towards zero. The divisor must be neither 0 nor -1.
    QUOTIENT = Signature("TT", "iu")
    AND = Signature("TT", "biu")
    OR = Signature("TT", "biu")
    XOR = Signature("TT", "biu")
    # The count must be within the dtype's width.
    SHIFT_LEFT = Signature("TT", "iu")
    SHIFT_RIGHT = Signature("TT", "iu")
    # A comparison is false if an operand is NaN.
    LESS = Signature("TT", result="?")
    LESS_EQUAL = Signature("TT", result="?")
    EQUAL = Signature("TT", result="?")
    #: ``b if a else c``.
    SELECT = Signature("?TT")
    #: Converts as C does. A cast to boolean tests for nonzero.
    CAST = Signature("T", result="U")
    #: Reads the bytes of a float as a signed integer of the same size, or the reverse.
    BITS = Signature("T", "if", "U")
    #: Returns its first operand. The second is true where NumPy would warn.
    WARNED = Signature("T?")
    #: Returns its operand, and sets the flag of ``host/alarms.py`` if the operand is true.
    ALARM = Signature("?", result="?", targets=("host",))
    # The GPU's minimum and maximum, as CuPy uses them: they skip a NaN, and put -0.0 below 0.0.
    FMIN = Signature("TT", "f", targets=("cuda",))
    FMAX = Signature("TT", "f", targets=("cuda",))
    #: One part of a function of a complex number, whose two parts are the operands.
    COMPLEX = Signature("TT", "f", detail=ComplexPart)
    #: The same with CuPy's results, which differ from NumPy's at infinities and NaNs.
    CUPY_COMPLEX = Signature("TT", "f", detail=ComplexPart, targets=("cuda",))

    SIN = Signature("T", "f", inexact=True)
    COS = Signature("T", "f", inexact=True)
    TAN = Signature("T", "f", inexact=True)
    SINH = Signature("T", "f", inexact=True)
    COSH = Signature("T", "f", inexact=True)
    TANH = Signature("T", "f", inexact=True)
    ASIN = Signature("T", "f", inexact=True)
    ACOS = Signature("T", "f", inexact=True)
    ATAN = Signature("T", "f", inexact=True)
    ASINH = Signature("T", "f", inexact=True)
    ACOSH = Signature("T", "f", inexact=True)
    ATANH = Signature("T", "f", inexact=True)
    EXP = Signature("T", "f", inexact=True)
    EXP2 = Signature("T", "f", inexact=True)
    EXPM1 = Signature("T", "f", inexact=True)
    LOG = Signature("T", "f", inexact=True)
    LOG2 = Signature("T", "f", inexact=True)
    LOG10 = Signature("T", "f", inexact=True)
    LOG1P = Signature("T", "f", inexact=True)
    CBRT = Signature("T", "f", inexact=True)
    ATAN2 = Signature("TT", "f", inexact=True)
    HYPOT = Signature("TT", "f", inexact=True)
    POW = Signature("TT", "f", inexact=True)

    def __str__(self) -> str:
        """Return the name in lower case, which for a maths function is its name in C."""
        return self.name.lower()


FUNCTIONS = frozenset(op for op in Op if op.value.inexact)
COMPLEX_FUNCTIONS = frozenset(
    {Op.SIN, Op.COS, Op.TAN, Op.SINH, Op.COSH, Op.TANH, Op.EXP, Op.LOG, Op.SQRT}
)
