"""One run of a traced program: its CUDA source, its arguments and its grid.

Thread (k, lane) folds the reduced elements lane, lane + lanes, ... of kept element k
into ``out[k, lane]``. Without a reduction there is one lane and one element. The kernel
needs no header and no shared memory, so tests also compile and run it as plain C++.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dask_devbuf._backends.tracing import C_TYPES, Program, Step, expression_of

KERNEL_NAME = "devbuf_fused"
#: NumPy rounds after every step, so the compiler may not merge a product into a sum.
NVRTC_OPTIONS = ("--fmad=false",)
BLOCK_THREADS = 256
#: About what the largest GPUs run at once.
RESIDENT_THREADS = 2**18
#: A lane folds at least this many elements, which keeps the partial results small.
ELEMENTS_PER_LANE = 32

FOLDS = {"sum": np.add, "min": np.minimum, "max": np.maximum}

_HELPERS = """
template <typename T> __device__ T float_remainder(T a, T b) {
    T r = fmod(a, b);
    return r == 0 ? copysign(r, b) : (r < 0) != (b < 0) ? r + b : r;
}
template <typename T> __device__ T int_remainder(T a, T b) {
    if (b == 0 || (b < 0 && b == T(-1))) return 0;
    T r = a % b;
    return r != 0 && (r < 0) != (b < 0) ? r + b : r;
}
template <typename T> __device__ T int_floor_divide(T a, T b) {
    if (b == 0) return 0;
    if (b < 0 && b == T(-1)) return -(unsigned long long)a;
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}
"""

#: A loop's length, and each input's stride along it in bytes.
Loop = tuple[int, tuple[int, ...]]


def count_lanes(shape: Sequence[int], axes: Sequence[int]) -> int:
    """How many threads share the reduction over *axes* of each kept element."""
    reduced = math.prod(shape[axis] for axis in axes)
    kept = math.prod(shape) // reduced
    return max(1, min(reduced // ELEMENTS_PER_LANE, RESIDENT_THREADS // kept))


@dataclass(frozen=True)
class Launch:
    """*inputs* share one non-empty shape; *out* is C-ordered, (kept elements, lanes)."""

    program: Program
    inputs: tuple[Any, ...]
    out: Any
    fold: str | None = None
    axes: tuple[int, ...] = ()

    def without_arrays(self) -> Launch:
        return replace(self, inputs=(), out=None)

    def run_with_numpy(self, inputs: Sequence[Any], out: Any) -> None:
        """Give what the kernel gives, once the lanes are folded."""
        values = np.broadcast_to(self.program.evaluate(inputs), inputs[0].shape)
        if self.fold:
            values = FOLDS[self.fold].reduce(values, axis=self.axes, dtype=out.dtype)
        out[...] = np.reshape(values, (-1, 1))
        if self.fold == "sum":
            out[:, 1:] = 0

    @property
    def blocks(self) -> int:
        return -(-min(int(self.out.size), 8 * RESIDENT_THREADS) // BLOCK_THREADS)

    def source(self) -> str:
        kept, reduced = self._loops()
        lanes_inner = self.inputs[0].ndim - 1 in self.axes
        return _source(
            self.program.steps, len(kept), len(reduced), self.fold, self.out.dtype, lanes_inner
        )

    def arguments(self, addresses: Sequence[int]) -> tuple[np.generic, ...]:
        """The kernel's arguments, given the *addresses* of the inputs and then of *out*."""
        kept, reduced = self._loops()
        numbers = [*addresses, *self.out.shape, math.prod(length for length, _ in reduced)]
        for length, strides in (*kept, *reduced):
            numbers += [length, *strides]
        return (*map(np.int64, numbers), *self.program.constants)

    def _loops(self) -> tuple[list[Loop], list[Loop]]:
        """The kept and the reduced loops, innermost first, merged where memory allows."""
        kept: list[Loop] = []
        reduced: list[Loop] = []
        for axis, length in reversed(list(enumerate(self.inputs[0].shape))):
            if length == 1:
                continue
            loops = reduced if axis in self.axes else kept
            strides = tuple(array.strides[axis] for array in self.inputs)
            if loops and strides == tuple(loops[-1][0] * stride for stride in loops[-1][1]):
                loops[-1] = (loops[-1][0] * length, loops[-1][1])
            else:
                loops.append((length, strides))
        return kept, reduced


def _walk(index: str, loops: range, inputs: range, pointer: str) -> list[str]:
    """C that moves each input's *pointer* to the element that *index* counts to."""
    lines = [f"long long rest = {index}, at;"] if loops else []
    for loop in loops:
        lines.append(
            "at = rest;" if loop == loops[-1] else f"at = rest % n{loop}; rest /= n{loop};"
        )
        lines += [f"{pointer}{i} += at * s{loop}_{i};" for i in inputs]
    return ["{", *lines, "}"]


@functools.lru_cache(maxsize=256)
def _source(
    steps: tuple[Step, ...],
    kept: int,
    reduced: int,
    fold: str | None,
    dtype: np.dtype[Any],
    lanes_inner: bool,
) -> str:
    inputs = range(sum(step.name == "input" for step in steps))
    numbers = [*(f"in{i}" for i in inputs), "out", "kept", "lanes", "reduced"]
    for loop in range(kept + reduced):
        numbers += [f"n{loop}", *(f"s{loop}_{i}" for i in inputs)]
    parameters = [f"long long {name}" for name in numbers]

    compute = []
    for i, step in enumerate(steps):
        kind = C_TYPES[step.dtype]
        if step.name == "constant":
            parameters.append(f"{kind} v{i}")
        elif step.name == "input":
            compute.append(f"const {kind} v{i} = *(const {kind}*)q{i};")
        else:
            expression = step.expression.format(*(f"v{j}" for j in step.operands))
            compute.append(f"const {kind} v{i} = ({kind})({expression});")

    total = C_TYPES[dtype]
    folding = expression_of(FOLDS[fold].__name__, [dtype]) if fold else "{1}"
    folded = folding.format("total", "value")
    # Neighbouring threads should read neighbouring elements.
    split = "k = t / lanes, lane = t % lanes" if lanes_inner else "k = t % kept, lane = t / kept"
    lines = [
        _HELPERS,
        f'extern "C" __global__ void {KERNEL_NAME}({", ".join(parameters)}) {{',
        "const long long threads = (long long)gridDim.x * blockDim.x;",
        "long long t = (long long)blockIdx.x * blockDim.x + threadIdx.x;",
        "for (; t < kept * lanes; t += threads) {",
        f"const long long {split if fold else 'k = t, lane = 0'};",
        *(f"long long p{i} = in{i};" for i in inputs),
        *_walk("k", range(kept), inputs, "p"),
        f"{total} total = 0;",
        "for (long long r = lane; r < reduced; r += lanes) {",
        *(f"long long q{i} = p{i};" for i in inputs),
        *_walk("r", range(kept, kept + reduced), inputs, "q"),
        *compute,
        f"const {total} value = v{len(steps) - 1};",
        f"total = r == lane ? value : ({total})({folded});",
        "}",
        f"(({total}*)out)[k * lanes + lane] = total;",
        "}",
        "}",
    ]
    return "\n".join(lines)
