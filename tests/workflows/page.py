"""Writes and reads docs/calls.md, which says where each call runs."""

import re
from pathlib import Path

from tests.workflows.table import SECTIONS, Call

PATH = Path(__file__).parents[2] / "docs" / "calls.md"
INTRODUCTION = """\
# Which calls run on the device

`make calls` writes this page. It runs each call on device arrays, compares the result with that of
NumPy-backed Dask, and notes the steps that [ran on the host](libraries.md#steps-on-the-host). It
uses the simulated backend, which follows CuPy's rules; none of this has run on a GPU.
[GPUs](gpu.md#what-has-run) says how much of it has run on CuPy itself.

All {total} calls are right, and {on_host} of them have a step on the host.

| Names | Are |
|---|---|
| `x`, `y`, `v`, `n`, `gaps`, `square`, `image`, `labels` | Dask arrays on the device |
| `ds`, `t` | a Dataset on the device, and one of its variables |
| `row`, `mask`, `climate`, `region` | NumPy arrays, and DataArrays that hold them |
| `threads` | Dask's threaded scheduler, for files that it cannot send to a cluster |
"""
_ROW = re.compile(r"\| `(.*)` \| (device|host)")


def write(host_steps):
    """*host_steps* has the names of the steps that ran on the host, for each call."""
    on_host = sum(map(bool, host_steps.values()))
    lines = [INTRODUCTION.format(total=len(host_steps), on_host=on_host)]
    for library in SECTIONS:
        lines += [f"## {library}", "", "| Call | Runs on |", "|---|---|"]
        for call, steps in host_steps.items():
            if call.library == library:
                place = "host: " + ", ".join(f"`{step}`" for step in steps) if steps else "device"
                lines.append(f"| `{call.code}` | {place} |")
        lines.append("")
    PATH.write_text("\n".join(lines))


def read():
    """For each call, "device" or "host"."""
    places = {}
    for section in PATH.read_text().split("\n## ")[1:]:
        library = section.partition("\n")[0]
        places |= {Call(library, code): place for code, place in _ROW.findall(section)}
    return places
