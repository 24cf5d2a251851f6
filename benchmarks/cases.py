"""Every case that ``python -m benchmarks`` can run."""

from __future__ import annotations

from collections.abc import Collection

from benchmarks import arrays, frames, one_chunk, plumbing, stencils, unchanged, workflows
from benchmarks.harness import Case

#: The sides of one batch take their turns before the next starts, so that the times which are
#: compared lie close together, and an interrupted run has whole ratios.
BATCHES = [
    unchanged.WARM,
    unchanged.MORE,
    unchanged.ON_GPU,
    workflows.CASES,
    one_chunk.CASES,
    stencils.CASES,
    [*arrays.CASES, *plumbing.CASES, *frames.CASES, *unchanged.SMALL],
    unchanged.COLD,
]
CASES = [case for batch in BATCHES for case in batch]
GROUPS = list(dict.fromkeys(case.group for case in CASES))


def choose(names: Collection[str], backend: str) -> list[list[Case]]:
    """In batches, the cases and groups that *names* lists, or all, that can run on *backend*."""

    def wanted(case: Case) -> bool:
        named = not names or case.name in names or case.group in names
        return named and case.ours.runs_on(backend)

    return [chosen for batch in BATCHES if (chosen := list(filter(wanted, batch)))]
