"""The rows of the table, the part that each belongs to, and the cluster that each side needs."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from benchmarks import arrays, stencils, unchanged
from benchmarks.gpu_check import kernels, trials
from benchmarks.harness import OURS, Case, Side


class Setup(NamedTuple):
    """A cluster of two workers on one card: dask-cuda's with an RMM pool, or ours."""

    stock: bool
    protocol: str = "tcp"
    route: str = "staged"
    #: Whether the workers' device memory together holds only half of an array.
    tight: bool = False
    #: Whether a worker's pinned memory holds only a quarter of what it spills.
    little_pinned: bool = False
    #: Whether UCX unmaps a peer's pool after each transfer, so that it can be freed.
    unmapping: bool = False

    @property
    def name(self) -> str:
        switches = [name for name in self._fields[3:] if getattr(self, name)]
        return "-".join(["stock" if self.stock else self.route, self.protocol, *switches])


#: By the names of the case and of the side.
SETUPS: dict[tuple[str, str], Setup] = {}
PARTS: defaultdict[str, list[Case]] = defaultdict(list)

_STAGED, _STOCK = Setup(stock=False), Setup(stock=True)
_TIGHT, _STOCK_TIGHT = Setup(stock=False, tight=True), Setup(stock=True, tight=True)
_DIRECT = Setup(False, "ucx", "direct")
#: In `mixed` rows, sizes lie up to this share above and below the usual one.
_SPREAD = 0.25
_ALLOCATORS = {
    "cudaMalloc": 20,
    "rmm_cupy_allocator": 1,
    "RMM's pool": None,
    "CuPy's pool": None,
    "RMM's async resource": None,
}


def _add(part: str, case: Case, *setups: Setup) -> None:
    for side, setup in zip(case.sides, setups, strict=True):
        SETUPS[case.name, side.label] = setup
    PARTS[part].append(case)


def _row(
    part: str, name: str, *sides: tuple[str, Any, float | None, Setup], **options: Any
) -> None:
    """Each side is a label, how to prepare it, the target and its cluster. Ours is first."""
    ours, *others = (
        Side(
            label,
            prepare,
            setup.stock,
            target=(target,) if target else (),
            watch_lag=part == "memory",
        )
        for label, prepare, target, setup in sides
    )
    _add(part, Case(name, name, ours, others, **options), *(side[-1] for side in sides))


def _memory_row(name: str, prepare: Any, ours: Setup, stock: Setup) -> None:
    _row("memory", name, (OURS, prepare, None, ours), ("dask-cuda", prepare, 2, stock))


def _general_row(part: str, case: Case, name: str | None = None, **changes: Any) -> None:
    """A case of the general benchmarks, beside its first stock side."""
    stock = replace(case.others[0], **changes)
    _add(part, replace(case, name=name or case.name, others=[stock]), _STAGED, _STOCK)


def _in_task(timed: Any, *args: Any) -> Any:
    return partial(trials.in_task, partial(timed, *args))


def _add_kernels() -> None:
    for dtype, tolerance in {"float32": 1e-4, "float64": 1e-9}.items():
        for name, kernel in kernels.KERNELS.items():
            ours = OURS, _in_task(kernels.fused, kernel, dtype), None, _STAGED
            copy = "a copy on the device", _in_task(kernels.copy, kernel, dtype), 0.8, _STAGED
            _row("kernels", f"{name}/{dtype}", ours, copy, tolerance=tolerance)


def _add_programs() -> None:
    general = {case.name: case for case in (*arrays.CASES, *stencils.CASES)}
    for case in sorted(unchanged.ON_GPU, key=lambda case: case.group != "card-chunks"):
        _general_row("programs", case, label="dask-cuda", target=(), mean_target=(2.5,))
    _general_row("programs", general["stencil"], target=(10,))
    _general_row("operations", general["chain"], "elementwise", target=(2.5,))
    _general_row("operations", general["rechunk"], target=(2,))
    for name in ("gray-scott", "wave"):
        _general_row("operations", general[name], target=())


def _add_memory() -> None:
    _memory_row("tcp", trials.transfer, _STAGED, _STOCK)
    _memory_row("tcp/mixed", partial(trials.transfer, count=8, spread=_SPREAD), _STAGED, _STOCK)
    _memory_row("spill", trials.spill_cycle, _TIGHT, _STOCK_TIGHT)
    _memory_row("spill/mixed", partial(trials.spill_cycle, spread=_SPREAD), _TIGHT, _STOCK_TIGHT)
    beyond = _TIGHT._replace(little_pinned=True)
    _memory_row("spill/beyond-pinned", trials.spill_cycle, beyond, _STOCK_TIGHT)
    _row(
        "memory",
        "out-of-core",
        (OURS, partial(trials.transpose_sum, False), None, _TIGHT),
        ("dask-cuda", partial(trials.transpose_sum, True), 2, _STOCK_TIGHT),
    )


def _add_plumbing() -> None:
    _row(
        "plumbing",
        "serialize",
        (OURS, _in_task(trials.round_trip), None, _STAGED),
        ("Dask's CuPy serializers", _in_task(trials.round_trip), 3, _STOCK),
    )
    _row(
        "plumbing",
        "download",
        (OURS, _in_task(trials.download), None, _STAGED),
        ("a bare pinned copy", _in_task(trials.bare_download), 0.85, _STOCK),
    )
    _row(
        "plumbing",
        "allocate",
        (OURS, _in_task(trials.allocations, OURS), None, _STAGED),
        *(
            (name, _in_task(trials.allocations, name), target, _STOCK)
            for name, target in _ALLOCATORS.items()
        ),
    )
    _row(
        "plumbing",
        "ucx",
        (OURS, trials.transfer, None, _DIRECT),
        ("dask-cuda", trials.transfer, 1, Setup(True, "ucx")),
        ("dask-devbuf, staged", trials.transfer, 1, Setup(False, "ucx")),
        ("UCX_CUDA_IPC_CACHE=n", trials.transfer, None, _DIRECT._replace(unmapping=True)),
    )


for _add_some in (_add_kernels, _add_programs, _add_memory, _add_plumbing):
    _add_some()
CASES = [case for cases in PARTS.values() for case in cases]
