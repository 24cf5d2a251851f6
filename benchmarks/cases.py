"""Every case that ``python -m benchmarks`` can run."""

from benchmarks import arrays, frames, plumbing

CASES = [*arrays.CASES, *plumbing.CASES, *frames.CASES]
