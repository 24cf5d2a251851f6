"""The choice of kernels and grids, at sizes that only a GPU could run."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

from dask_devbuf._kernels.cuda.form import THREADS, Access
from dask_devbuf._kernels.cuda.geometry import reciprocal
from dask_devbuf._kernels.cuda.plan import plan_of
from dask_devbuf._kernels.errors import CannotFuse
from dask_devbuf._kernels.launch import Runner
from dask_devbuf._kernels.program import LONGEST_CHAIN
from tests.kernels.cuda.harness import Case, NumpyTarget, codes_of, fenced
from tests.kernels.cuda.shapes import SHAPES, whole


def phantom(shape, dtype="f4"):
    """An array in C order with no memory behind it."""
    strides = [
        math.prod(shape[axis + 1 :]) * np.dtype(dtype).itemsize for axis in range(len(shape))
    ]
    return as_strided(fenced((1,), dtype), shape, strides)


def plan_for(case):
    launches = []
    target = NumpyTarget(None)
    target.run = launches.append
    case.run(Runner(target, phantom), upload=lambda array: array)
    (launch,) = launches
    misalignments = tuple(x.ctypes.data % 16 for x in (*launch.inputs, *launch.outputs))
    return plan_of(launch.program, launch.loops, misalignments, False)


def plan_of_sum(shape, axes):
    return plan_for(Case(np.negative, (phantom(shape),), reductions=("sum",), axes=axes))


def lanes_and_span(stage):
    words = stage.geometry.view("u8" if stage.form.wide else "u4")
    return int(words[7]), int(words[9])


LARGE = [
    (shape, axes)
    for shape in [(2**14, 2**14), (2**26, 3), (3, 2**26), (2**21, 100), (100, 2**21), (9999, 9999)]
    for axes in [(0,), (1,), (0, 1)]
]
LARGE += [((2**10, 2**8, 2**10), axes) for axes in [(1,), (0, 2)]]
LARGE += [((2**20, 64, 3), (0, 2)), ((64, 2**20, 3), (1,))]


@pytest.mark.parametrize(("shape", "axes"), LARGE)
def test_a_large_reduction_fills_a_card_with_little_scratch(shape, axes):
    plan = plan_of_sum(shape, axes)
    first = plan.stages[0]
    elements = math.prod(shape)
    assert len(plan.stages) <= 2
    # An H100 runs about a thousand blocks at once.
    assert first.blocks >= 1000
    assert first.blocks * THREADS <= elements / 2
    assert plan.scratch_bytes <= 4 * elements / 100


@pytest.mark.parametrize(("shape", "axes"), [*LARGE, ((2**36,), (0,))])
def test_a_thread_has_no_more_chains_than_it_may_merge_in_a_row(shape, axes):
    for stage in plan_of_sum(shape, axes).stages:
        lanes, span = lanes_and_span(stage)
        elements = span // lanes * stage.form.width // stage.form.states
        assert 0 < elements < LONGEST_CHAIN**2


@pytest.mark.parametrize(("length", "wide"), [(2**30, False), (2**31, True)])
def test_indices_have_64_bits_only_where_they_must(length, wide):
    (stage,) = plan_for(Case(np.negative, (phantom((length,)),))).stages
    assert stage.form.wide is wide


@pytest.mark.parametrize("bits", [32, 64])
@given(data=st.data())
def test_a_multiplication_and_a_shift_divide_exactly(bits, data):
    largest = 2 ** (bits - 1) - 1
    divisor = data.draw(st.integers(1, largest))
    multiplier, shift = reciprocal(divisor, bits)
    assert 0 < multiplier < 2**bits
    last = largest // divisor * divisor
    for number in (0, last - 1, last, largest, data.draw(st.integers(0, largest))):
        assert ((number * multiplier >> bits) + number) >> shift == number // divisor


def test_the_cases_have_the_shapes_that_their_names_say():
    for name, case in SHAPES.items():
        arrays = tuple(phantom(array.shape, array.dtype) for array in case.arrays)
        forms = [stage.form for stage in plan_for(case._replace(arrays=arrays)).stages]
        if "two stages" in name:
            assert len(forms) == 2, name
        if forms:
            assert (Access.TURNED in forms[0].accesses) == ("tiles" in name or "turned" in name)


def test_alignment_changes_the_loads_and_not_the_order_of_a_sum():
    x = phantom((2**20 + 1,))
    aligned, shifted = (
        plan_for(Case(np.negative, (view,), reductions=("sum",))).stages[0]
        for view in (x[:-1], x[1:])
    )
    assert (aligned.form.accesses[0], shifted.form.accesses[0]) == (Access.PACKED, Access.STRIDED)
    assert replace(aligned.form, accesses=()) == replace(shifted.form, accesses=())
    assert aligned.geometry == shifted.geometry


def test_shapes_and_scalars_are_arguments_so_chunks_share_a_kernel():
    cases = [Case(lambda x, n=n: x * n, (whole(n, n + 1),)) for n in (2, 9, 100)]
    assert len(codes_of(*(case.run for case in cases))) == 1


def test_programs_with_the_same_reduction_share_their_second_stage():
    cases = [Case(func, (whole(100_000),), reductions=("sum",)) for func in (abs, np.negative)]
    assert len(codes_of(*(case.run for case in cases))) == 3


def test_more_operands_than_a_kernel_has_room_for_are_refused():
    arrays = tuple(phantom((8,)) for _ in range(200))
    assert plan_for(Case(lambda *xs: sum(xs), arrays[:100])).stages
    with pytest.raises(CannotFuse, match="too many operands"):
        plan_for(Case(lambda *xs: sum(xs), arrays))


def test_more_blocks_than_a_grid_has_room_for_are_refused():
    with pytest.raises(CannotFuse, match="too many elements"):
        plan_for(Case(np.negative, (phantom((2**44,)),)))


def test_strides_that_split_an_element_are_refused():
    with pytest.raises(CannotFuse, match="unaligned"):
        plan_for(Case(np.negative, (as_strided(phantom((8,)), (4,), (6,)),)))


def test_nothing_is_queued_if_a_later_stage_fails_to_compile():
    built, queued = [], []

    def build(code):
        built.append(code)
        if len(built) == 2:
            raise RuntimeError("no room for another module")
        return lambda *args: queued.append(args)

    runner = Runner(NumpyTarget(build), fenced)
    for _ in range(2):
        with pytest.raises(CannotFuse, match="failed to compile"):
            SHAPES["reduction of everything in two stages"].run(runner)
    assert (len(built), queued) == (2, [])
