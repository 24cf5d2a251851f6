"""What the speed of a kernel rests on, as its machine code for an H100 shows it."""

import numpy as np
import pytest

from dask_devbuf._kernels.cuda.cupy_library import CUPY
from dask_devbuf._kernels.cuda.pieces import CopyForm, code_of_copying
from tests.kernels.cuda.cubins import cubin_of, disassembled, machine_code
from tests.kernels.cuda.harness import Case, codes_of, fenced
from tests.kernels.cuda.shapes import SHAPES
from tests.kernels.cuda.test_shapes import WIDE, far_apart

pytestmark = pytest.mark.slow

#: With 40 registers a thread, 75% of a multiprocessor's threads fit, and with 128, 25%.
FEW_REGISTERS, MOST_REGISTERS = 40, 128
WIDE_LOAD, WIDE_STORE = r"LDG\.E\.128\.CONSTANT", r"STG\.E\.128"


def chain(x):
    return (x * 2 + 1) * x - x * 0.3


def typical_cases(dtype):
    x = (np.broadcast_to(np.zeros((), dtype), (2048, 512)),)
    square = (x[0][:512],)
    return {
        "map": Case(chain, x),
        "map with a row": Case(np.subtract, x, lambda x: (x, x[0])),
        "map with a transpose": Case(np.add, square, lambda x: (x, x.T)),
        "sum": Case(chain, x, reductions=("sum",)),
        "sum of rows": Case(chain, x, reductions=("sum",), axes=(1,)),
        "sum of columns": Case(chain, x, reductions=("sum",), axes=(0,)),
        "sum with a transpose": Case(np.add, square, lambda x: (x, x.T), ("sum",)),
    }


def uninitialised(values):
    return fenced(values.shape, values.dtype)


@pytest.fixture(scope="module", params=["f4", "f8"])
def typical(request, tmp_path_factory):
    """The machine code of each case's stages."""
    stages = {
        name: codes_of(lambda runner, case=case: case.run(runner, uninitialised))
        for name, case in typical_cases(request.param).items()
    }
    codes = list({code: None for each in stages.values() for code in each})
    compiled = machine_code(codes, tmp_path_factory.mktemp("cubins"))
    return {name: [compiled[code] for code in each] for name, each in stages.items()}


def every_kernel(typical):
    return [(name, kernel) for name, stages in typical.items() for kernel in stages]


def test_typical_kernels_have_few_registers_and_no_stack(typical):
    for name, kernel in every_kernel(typical):
        assert kernel.registers <= FEW_REGISTERS, name
        assert kernel.stack == kernel.count("LDL|STL") == 0, name


def test_every_load_is_global_and_read_only(typical):
    for name, kernel in every_kernel(typical):
        assert kernel.count(r"LDG\S*\.CONSTANT") == kernel.count(r"LDG|LD\b") > 0, name


@pytest.mark.parametrize("name", ["map", "map with a row", "sum", "sum of rows", "sum of columns"])
def test_several_loads_of_16_bytes_are_in_flight(typical, name):
    assert typical[name][0].loads_in_flight(WIDE_LOAD) >= 3


@pytest.mark.parametrize("name", ["map", "map with a row"])
def test_each_pack_is_one_store_of_16_bytes(typical, name):
    (kernel,) = typical[name]
    assert kernel.count(WIDE_STORE) >= 2
    # The one narrow store belongs to the tail.
    assert kernel.count("STG") - kernel.count(WIDE_STORE) <= 1


@pytest.mark.parametrize("name", ["map with a transpose", "sum with a transpose"])
def test_a_transposed_operand_goes_through_a_shared_tile(typical, name):
    kernel = typical[name][0]
    assert kernel.shared >= 32 * 33 * 4
    assert min(kernel.count("STS"), kernel.count("LDS"), kernel.loads_in_flight()) >= 4


def test_no_product_is_merged_into_a_sum(typical):
    assert typical["map"][0].count("[FD]MUL")
    for name, kernel in every_kernel(typical):
        assert not kernel.count("[FD]FMA"), name


def test_reductions_shuffle_and_have_no_atomics(typical):
    assert len(typical["sum"]) == len(typical["sum of columns"]) == 2
    for name, kernel in every_kernel(typical):
        assert bool(kernel.count("SHFL")) == name.startswith("sum"), name
        assert not kernel.count(r"ATOM|RED\b|REDG"), name


def test_a_map_divides_with_a_multiplication_of_32_bits(typical):
    (kernel,) = typical["map with a row"]
    assert kernel.count(r"IMAD\.HI\.U32")
    assert not kernel.count("MUFU|CALL")


def test_no_shape_of_kernel_spills(tmp_path):
    jobs = [case.run for case in SHAPES.values()]
    jobs += [lambda runner, case=case: case.run(runner, far_apart) for case in WIDE.values()]
    for code, kernel in machine_code(codes_of(*jobs), tmp_path).items():
        assert kernel.stack == 0 and kernel.registers <= MOST_REGISTERS, code.text


@pytest.mark.parametrize("form", [CopyForm(2, wide=False), CopyForm(4, wide=True)], ids=str)
def test_pieces_are_copied_with_several_wide_loads_in_flight(form, tmp_path):
    code = code_of_copying(form)
    (kernel,) = disassembled(cubin_of(code.text, code.options), tmp_path).values()
    assert kernel.stack == 0 and kernel.registers <= MOST_REGISTERS
    assert kernel.loads_in_flight(r"LDG?\.E\.128") >= 3


def test_denormals_are_flushed_for_cupys_programs_and_not_for_numpys(tmp_path):
    case = Case(np.add, (np.ones(8, "f4"),) * 2)
    flushed = []
    for each in (case, case._replace(library=CUPY)):
        (kernel,) = machine_code(codes_of(each.run), tmp_path).values()
        flushed.append(kernel.count(r"FADD\.FTZ") / kernel.count("FADD"))
    assert flushed == [0, 1]


def test_nvrtc_merges_the_products_that_cupys_library_expects(tmp_path):
    """CuPy's own code and options give as many fused multiply-adds as the table has."""
    text = """#include <cupy/complex.cuh>
        extern "C" __global__ void product(complex<double>* z) { z[2] = z[0] * z[1]; }
        extern "C" __global__ void rest(double* x) { x[2] = x[0] - floor(x[3]) * x[1]; }"""
    kernels = disassembled(cubin_of(text, ["--std=c++17", "--ftz=true"]), tmp_path)
    counts = {name: [k.count(op) for op in ("DFMA", "DMUL", "DADD")] for name, k in kernels.items()}
    assert counts == {"product": [2, 2, 0], "rest": [1, 0, 0]}
