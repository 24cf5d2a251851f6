"""The verifier's rules, and that each code generator has code for every operation."""

import re

import numpy as np
import pytest

from dask_devbuf._kernels import launch
from dask_devbuf._kernels.corrections import correction
from dask_devbuf._kernels.cuda.code import code_of
from dask_devbuf._kernels.cuda.exact import retry
from dask_devbuf._kernels.cuda.plan import plan_of
from dask_devbuf._kernels.errors import InvalidProgram
from dask_devbuf._kernels.folds import fold, reduction_of
from dask_devbuf._kernels.host.target import prepare
from dask_devbuf._kernels.nodes import BOOL, FLOAT64, INT64, Node, arguments, literal
from dask_devbuf._kernels.ops import FUNCTIONS, ComplexPart, InputPart, Op
from dask_devbuf._kernels.program import Instruction, Program, Reduction, Routine, passing, routine
from dask_devbuf._kernels.series import series
from dask_devbuf._kernels.target import Launch, Loop
from dask_devbuf._kernels.verifier import verify
from tests.fusion.rig import run, task_of
from tests.kernels.cuda.cubins import cubin_of
from tests.strict_kernels import IN_PRODUCTION

FLOAT32 = np.dtype("f4")
X, N, MASK, ZERO, MINUS_ONE, WIDTH = range(6)
INPUTS = (FLOAT64, INT64, BOOL)
PROLOGUE = (
    *(Instruction(Op.INPUT, (), dtype, InputPart(i, 0)) for i, dtype in enumerate(INPUTS)),
    *(Instruction(Op.LITERAL, (), INT64, np.int64(n).tobytes()) for n in (0, -1, 64)),
)


def ending_in(*fields):
    """A program of the `PROLOGUE` and one more instruction, which returns its first input."""
    body = Routine((*PROLOGUE, Instruction(*fields)), (X,))
    return Program(INPUTS, (FLOAT64,), (FLOAT64,), body, None)


MALFORMED = {
    "a name for an operation": (("add", (X, X), FLOAT64), "not an operation"),
    "another target's operation": ((Op.FMIN, (X, X), FLOAT64), "not an operation of the host"),
    "too few operands": ((Op.ADD, (X,), FLOAT64), "must have 2 operands"),
    "an operand of a leaf": ((Op.SCALAR, (X,), FLOAT64, 0), "must have 0 operands"),
    "itself as an operand": ((Op.SQRT, (6,), FLOAT64), "before it is defined"),
    "a negative operand": ((Op.SQRT, (-6,), FLOAT64), "before it is defined"),
    "a needless detail": ((Op.SQRT, (X,), FLOAT64, 0), "detail of type NoneType"),
    "a bare tuple as a detail": ((Op.INPUT, (), FLOAT64, (0, 0)), "detail of type InputPart"),
    "a complex dtype": ((Op.CAST, (X,), np.dtype("c16")), "real dtype"),
    "an unsupported dtype": ((Op.CAST, (X,), np.dtype("f2")), "real dtype"),
    "mixed operands": ((Op.ADD, (X, N), FLOAT64), "do not fit TT->T"),
    "another dtype as the result": ((Op.ADD, (X, X), FLOAT32), "do not fit TT->T"),
    "a comparison that is not boolean": ((Op.LESS, (X, X), FLOAT64), "do not fit TT->?"),
    "a condition that is not boolean": ((Op.SELECT, (N, X, X), FLOAT64), "do not fit ?TT->T"),
    "a float operation on integers": ((Op.DIVIDE, (N, N), INT64), "with T in 'f'"),
    "arithmetic on booleans": ((Op.ADD, (MASK, MASK), BOOL), "with T in 'iuf'"),
    "a short literal": ((Op.LITERAL, (), FLOAT64, b"\0"), "must have 8 bytes"),
    "a missing input": ((Op.INPUT, (), FLOAT64, InputPart(3, 0)), "not given"),
    "the imaginary part of a real": ((Op.INPUT, (), FLOAT64, InputPart(0, 1)), "not given"),
    "an input of another dtype": ((Op.INPUT, (), FLOAT32, InputPart(0, 0)), "not given"),
    "a missing scalar": ((Op.SCALAR, (), FLOAT64, 1), "not given"),
    "an argument in the body": ((Op.ARGUMENT, (), FLOAT64, 0), "not given"),
    "a complex cbrt": ((Op.COMPLEX, (X, X), FLOAT64, ComplexPart(Op.CBRT, 0)), "no part"),
    "a third part": ((Op.COMPLEX, (X, X), FLOAT64, ComplexPart(Op.EXP, 2)), "no part"),
    "bits of another size": ((Op.BITS, (N,), FLOAT32), "of one size"),
    "bits of the same kind": ((Op.BITS, (X,), FLOAT64), "of one size"),
    "a divisor of 0": ((Op.QUOTIENT, (N, ZERO), INT64), "divides by 0"),
    "a divisor of -1": ((Op.QUOTIENT, (N, MINUS_ONE), INT64), "divides by -1"),
    "a shift by the width": ((Op.SHIFT_LEFT, (N, WIDTH), INT64), "shifts by 64"),
    "a negative shift": ((Op.SHIFT_RIGHT, (N, MINUS_ONE), INT64), "shifts by -1"),
}


@pytest.mark.parametrize(("fields", "fault"), MALFORMED.values(), ids=MALFORMED)
def test_a_malformed_instruction_is_named_with_its_fault(fields, fault):
    message = f"instruction 6 of body, `{re.escape(str(Instruction(*fields)))}`.*{re.escape(fault)}"
    with pytest.raises(InvalidProgram, match=message):
        verify(ending_in(*fields), "host")


VALID = ending_in(Op.SHIFT_LEFT, (N, ZERO), INT64)
SUM = reduction_of([fold("sum", literal(0, FLOAT64), FLOAT64)])
NARROW = routine([literal(0, FLOAT32)])
MISFITS = {
    "a parameter of dtype float16": {"inputs": (*INPUTS, np.dtype("f2"))},
    "body returns (7,) of 7": {"body": VALID.body._replace(results=(7,))},
    "in place of (dtype('float32'),)": {"outputs": (FLOAT32,)},
    "in place of (dtype('float64'), dtype('float64'))": {"outputs": (np.dtype("c16"),)},
    "instruction 0 of empty": {"reduction": SUM._replace(empty=SUM.finish)},
    "instruction 0 of add": {"reduction": SUM._replace(add=VALID.body)},
    "instruction 1 of add": {"reduction": SUM, "body": VALID.body._replace(results=(N,))},
    "instruction 1 of finish": {"reduction": SUM._replace(finish=SUM.merge)},
    "add returns": {"reduction": SUM._replace(add=NARROW)},
    "merge returns": {"reduction": SUM._replace(merge=NARROW)},
    "finish returns": {"reduction": SUM._replace(finish=NARROW)},
}


@pytest.mark.parametrize("fault", MISFITS)
def test_routines_must_fit_each_other_and_the_outputs(fault):
    for valid in (VALID, VALID._replace(reduction=SUM)):
        verify(valid, "host")
    with pytest.raises(InvalidProgram, match=re.escape(fault)):
        verify(VALID._replace(**MISFITS[fault]), "host")


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_the_routines_that_the_generators_inline_are_valid(dtype):
    """They are in no program, so each is checked as the last routine of one."""
    body, state = routine([literal(0, dtype)]), routine(arguments([dtype] * 3))
    for op in (*FUNCTIONS, Op.FMOD):
        inlined = [*(series(op, dtype) or ()), correction(op, dtype), *(retry(op, dtype) or ())]
        for each in filter(None, inlined):
            reduction = Reduction(routine([literal(0, dtype)] * 3), state, state, each)
            verify(Program((), (), each.result_dtypes, body, reduction), "cuda")


@pytest.fixture
def faulty_tracer(monkeypatch):
    """Every sum of floats becomes an AND, which takes only integers."""
    lower = launch.lower

    def faulty(*args):
        body, scalars = lower(*args)
        wrong = (x._replace(op=Op.AND) if x.op is Op.ADD else x for x in body.instructions)
        return body._replace(instructions=tuple(wrong)), scalars

    monkeypatch.setattr(launch, "lower", faulty)


def test_each_target_verifies_what_it_compiles_and_caches_no_failure(rig, faulty_tracer):
    for _ in range(2):
        with pytest.raises(InvalidProgram, match=r"instruction 1 of body, `float64 and\(0, 0\)`"):
            rig.run(lambda x: x + x, np.ones(3))


def test_an_invalid_program_fails_its_task_in_the_tests(faulty_tracer):
    with pytest.raises(InvalidProgram):
        run(task_of((np.exp, (np.add, "a", "a"))), a=np.ones(3))


def test_outside_the_tests_its_steps_run_unfused(faulty_tracer, monkeypatch, caplog):
    monkeypatch.setattr("dask_devbuf._kernels.target.UNCAUGHT", IN_PRODUCTION)
    # The refusal is cached, so no other test may have this program.
    found, figures = run(task_of((np.sinh, (np.add, "a", "a"))), a=np.ones(3))
    np.testing.assert_array_equal(found, np.sinh(np.full(3, 2.0)))
    assert figures["unfused"] == {"failed to compile: InvalidProgram": 1}
    assert "instruction 1 of body" in caplog.text


def with_every_operation(target):
    """A program that uses each of the *target*'s operations on each kind of number it takes."""
    dtypes = {"b": BOOL, "i": INT64, "u": np.dtype("u2"), "f": FLOAT64}
    leaves = {k: Node(Op.INPUT, (), d, InputPart(i, 0)) for i, (k, d) in enumerate(dtypes.items())}
    nodes = [*leaves.values(), Node(Op.SCALAR, (), FLOAT64, 0), literal(1, FLOAT64)]
    for op in (op for op in Op if op.value.operands and target in op.value.targets):
        detail = ComplexPart(Op.EXP, 1) if op.value.detail is ComplexPart else None
        for kind in op.value.kinds:
            operands = tuple(leaves[kind if each == "T" else "b"] for each in op.value.operands)
            results = {"T": dtypes[kind], "?": BOOL, "U": INT64 if kind == "f" else FLOAT64}
            nodes.append(Node(op, operands, results[op.value.result], detail))
    # The body returns only its first input, so that the kernel has few parameters.
    body = routine(nodes)._replace(results=(0,))
    state = passing(Op.ARGUMENT, [BOOL], [0])
    reduction = Reduction(routine([literal(0, BOOL)]), state, state, state)
    used = {each.op for routine in (body, *reduction) for each in routine.instructions}
    assert used == {op for op in Op if target in op.value.targets}
    program = Program(tuple(dtypes.values()), (FLOAT64,), (BOOL,), body, reduction)
    return program, (Loop(64, (*(dtype.itemsize for dtype in program.inputs), 0), True),)


def test_the_host_compiles_every_operation():
    program, loops = with_every_operation("host")
    assert callable(prepare(Launch(program, (), (), (), loops, np.empty)))


def test_cuda_compiles_every_operation():
    (stage,) = plan_of(*with_every_operation("cuda"), (0,) * 5, False).stages
    assert cubin_of(*code_of(stage.form)).startswith(b"\x7fELF")
