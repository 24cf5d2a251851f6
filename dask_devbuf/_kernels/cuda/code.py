"""Writes a kernel's CUDA C++: its program's functions, among the templates that call them."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from importlib import resources
from pathlib import Path
from typing import NamedTuple

from dask_devbuf._kernels.cuda.expressions import c_type, statements
from dask_devbuf._kernels.cuda.form import THREADS, TILE, Access, Form
from dask_devbuf._kernels.nodes import DType, part_dtype
from dask_devbuf._kernels.ops import ComplexPart
from dask_devbuf._kernels.program import LONGEST_CHAIN, Program, Reduction, Routine
from dask_devbuf._kernels.verifier import verify

KERNEL_NAME = "devbuf_kernel"
#: One of CuPy's headers. Only a kernel with a complex function needs it.
COMPLEX_HEADER = "#include <cupy/complex.cuh>"


class CudaCode(NamedTuple):
    """A kernel's C++. Its parameters are the inputs, outputs, scalars and geometry, in order."""

    text: str
    #: The options for NVRTC.
    options: tuple[str, ...]


def code_of(form: Form) -> CudaCode:
    program = form.program
    verify(program, "cuda")
    has_complex_function = any(type(x.detail) is ComplexPart for x in program.body.instructions)
    items = "tiles" if form.tile_loops else "packs"
    pieces = [COMPLEX_HEADER] if has_complex_function else []
    pieces += [_constants(form), template("common"), template(items)]
    pieces += [template("complex")] if has_complex_function else []
    pieces += [*_memory(form), *_body(program)]
    if program.reduction:
        pieces += [template("lanes"), *_reduction(program.reduction, len(program.body.results))]
        pieces += [_put(program, "Results"), template("reduce"), template(f"reduce_{items}")]
    else:
        pieces += [_put(program, "Values"), template(f"map_{items}")]
    pieces.append(_entry(program))
    # NumPy and CuPy round after every ufunc, so no product may be contracted into a sum.
    options = ("--std=c++17", "--fmad=false", f"--ftz={str(form.flushes_denormals).lower()}")
    return CudaCode("\n\n".join(pieces) + "\n", options)


def header_options(cupy_file: str) -> tuple[str, ...]:
    """Return the options that find `COMPLEX_HEADER`. CuPy's own helpers differ by release."""
    folder = Path(cupy_file).parent / "_core/include"
    libraries = (folder / "cupy/_cccl" / name for name in ("thrust", "libcudacxx"))
    return tuple(f"-I{path}" for path in (folder, *libraries))


@functools.lru_cache(maxsize=16)
def template(name: str) -> str:
    return (resources.files(__package__) / "templates" / f"{name}.cuh").read_text().strip()


def _constants(form: Form) -> str:
    numbers = {
        "THREADS": THREADS,
        "ARRAYS": len(form.accesses),
        "WIDTH": form.width,
        "DEPTH": form.depth,
        "KEPT_LOOPS": form.kept_loops,
        "REDUCED_LOOPS": form.reduced_loops,
    }
    if form.program.reduction:
        numbers |= {"STATES": form.states, "CHAIN": LONGEST_CHAIN}
    if form.tile_loops:
        turned_bytes = max(form.program.inputs[position].itemsize for position in _turned(form))
        numbers |= {"TILE": TILE, "TURNED_BYTES": turned_bytes}
        numbers["COLUMN_LOOP"], numbers["ROW_LOOP"] = form.tile_loops
    else:
        numbers["HAS_TAIL"] = int(form.has_tail)
    integer = "long long" if form.wide else "int"
    lines = [f"using Index = {integer};", f"using Count = unsigned {integer};"]
    return "\n".join([*lines, *(f"constexpr int {name} = {n};" for name, n in numbers.items())])


def _turned(form: Form) -> list[int]:
    return [position for position, access in enumerate(form.accesses) if access is Access.TURNED]


def _stored_type(dtype: DType) -> str:
    if dtype.kind == "c":
        return f"Parts<{c_type(part_dtype(dtype))}>"
    # A view can put any byte in an array of booleans, and C++ allows only 0 and 1.
    return "unsigned char" if dtype.kind == "b" else c_type(dtype)


def _block(heading: str, lines: Iterable[str], end: str = "") -> str:
    return "\n".join([f"{heading} {{", *(f"    {line}" for line in lines), f"}}{end}"])


def _struct(name: str, members: Iterable[str]) -> str:
    return _block(f"struct {name}", (f"{member};" for member in members), ";")


def _function(signature: str, lines: Iterable[str]) -> str:
    return _block(f"__device__ __forceinline__ {signature}", lines)


def _numbers(name: str, dtypes: Sequence[DType]) -> str:
    return _struct(name, (f"{c_type(dtype)} n{i}" for i, dtype in enumerate(dtypes)))


def _operands(program: Program) -> dict[str, str]:
    """Return the C++ type of each input, output and scalar, by its name."""
    inputs = {f"in{i}": f"const {_stored_type(d)}*" for i, d in enumerate(program.inputs)}
    outputs = {f"out{i}": f"{_stored_type(d)}*" for i, d in enumerate(program.outputs)}
    return inputs | outputs | {f"scalar{i}": c_type(d) for i, d in enumerate(program.scalars)}


def _memory(form: Form) -> list[str]:
    program = form.program
    inputs, outputs = list(enumerate(program.inputs)), list(enumerate(program.outputs))
    how = [f"<{access.value}, {position}>" for position, access in enumerate(form.accesses)]
    reads = [f"inputs.in{i} = item.read{how[i]}(operands.in{i});" for i, _ in inputs]
    writes = [
        f"item.write{how[len(inputs) + i]}(operands.out{i}, outputs.out{i});" for i, _ in outputs
    ]
    given = "const Operands& operands, const Item& item"
    pieces = [
        _struct("Operands", (f"{kind} {name}" for name, kind in _operands(program).items())),
        _struct("Inputs", (f"Pack<{_stored_type(dtype)}> in{i}" for i, dtype in inputs)),
        _struct("Outputs", (f"Pack<{_stored_type(dtype)}> out{i}" for i, dtype in outputs)),
        _function(f"Inputs load({given})", ["Inputs inputs;", *reads, "return inputs;"]),
        _function(f"void store({given}, const Outputs& outputs)", writes),
    ]
    if form.tile_loops:
        turns = (f"turn(inputs.in{position});" for position in _turned(form))
        pieces.append(_function("void turn_all(Inputs& inputs)", turns))
    return pieces


def _parts(array: str, dtype: DType) -> list[str]:
    """Return the C++ names of the parts of element i in the pack of *array*."""
    return [f"{array}.at[i]{part}" for part in ((".real", ".imag") if dtype.kind == "c" else [""])]


def _body(program: Program) -> list[str]:
    scalars = [f"operands.scalar{i}" for i in range(len(program.scalars))]
    inputs = [_parts(f"inputs.in{i}", dtype) for i, dtype in enumerate(program.inputs)]
    signature = "Values body(const Operands& operands, const Inputs& inputs, int i)"
    return [
        _numbers("Values", program.body.result_dtypes),
        _function(signature, statements(program.body, scalars, inputs)),
    ]


def _put(program: Program, results: str) -> str:
    """Write ``put``, which copies the last routine's results to element i of the outputs."""
    places = [x for i, d in enumerate(program.outputs) for x in _parts(f"outputs.out{i}", d)]
    lines = (f"{place} = results.n{n};" for n, place in enumerate(places))
    return _function(f"void put(Outputs& outputs, int i, const {results}& results)", lines)


def _reduction(reduction: Reduction, value_count: int) -> list[str]:
    size = len(reduction.empty.results)
    arguments = [f"state.n{i}" for i in range(size)]
    arguments += [f"other.n{i}" for i in range(max(size, value_count))]

    def function(signature: str, routine: Routine) -> str:
        return _function(signature, statements(routine, arguments, ()))

    swaps = [f"state.n{i} = swapped<IN_WARP>(state.n{i}, bit);" for i in range(size)]
    swap_state = _function("State swap_state(State state, unsigned bit)", [*swaps, "return state;"])
    return [
        _numbers("State", reduction.empty.result_dtypes),
        _numbers("Results", reduction.finish.result_dtypes),
        function("State empty()", reduction.empty),
        function("State add(const State& state, const Values& other)", reduction.add),
        function("State merge(const State& state, const State& other)", reduction.merge),
        function("Results finish(const State& state)", reduction.finish),
        f"template <bool IN_WARP>\n{swap_state}",
    ]


def _entry(program: Program) -> str:
    operands = _operands(program)
    parameters = [
        f"{kind} __restrict__ {name}" if kind.endswith("*") else f"{kind} {name}"
        for name, kind in operands.items()
    ]
    listed = ",\n    ".join([*parameters, "const Geometry geometry"])
    heading = f'extern "C" __global__ void __launch_bounds__(THREADS) {KERNEL_NAME}(\n    {listed})'
    return _block(heading, [f"run(Operands{{{', '.join(operands)}}}, geometry);"])
