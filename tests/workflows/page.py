"""Writes and reads docs/calls.md, which says where each call runs."""

import ast
import re
import textwrap
from pathlib import Path

from tests.workflows.table import CALLS, SECTIONS

PATH = Path(__file__).parents[2] / "docs" / "calls.md"
INTRODUCTION = """\
# Which calls run on the device

`make calls` runs [{total} calls](../tests/workflows/calls.py) on the simulated backend, which
follows CuPy's rules, and writes this page. None has run on a GPU. All give the result of
NumPy-backed Dask. The {on_host} in the tables have
[steps on the host](libraries.md#steps-on-the-host). The rest stay on the device, including
operators, indexing and assignment.
"""
_ROW = re.compile(r"^\| `(.*)` \| `(.*)` \|$", re.MULTILINE)


def _functions(call):
    """The names of the functions and methods in *call*, other than NumPy's and Python's."""
    called = (node.func for node in ast.walk(ast.parse(call.code)) if isinstance(node, ast.Call))
    return {
        func.attr
        for func in called
        if isinstance(func, ast.Attribute) and ast.unparse(func.value) != "np"
    }


def _section(library, host_steps):
    calls = [call for call in CALLS if call.library == library]
    on_device = [call for call in calls if not host_steps[call]]
    names = ", ".join(f"`{name}`" for name in sorted(set().union(*map(_functions, on_device))))
    lines = [f"## {library}", ""]
    lines += [*textwrap.wrap(f"{len(on_device)} calls stay on the device. They use {names}.", 100)]
    if on_host := [call for call in calls if host_steps[call]]:
        lines += ["", "| Call | Steps on the host |", "|---|---|"]
        lines += [f"| `{call.code}` | `{'`, `'.join(host_steps[call])}` |" for call in on_host]
    return "\n".join(lines) + "\n"


def write(host_steps):
    """*host_steps* has the names of the steps that ran on the host, for each call."""
    on_host = sum(map(bool, host_steps.values()))
    introduction = INTRODUCTION.format(total=len(host_steps), on_host=on_host)
    sections = [_section(library, host_steps) for library in SECTIONS]
    PATH.write_text("\n".join([introduction, *sections]))


def read():
    """For each call, "device" or "host". A section that is out of date gives none of its calls."""
    places = {}
    for section in PATH.read_text().split("\n## ")[1:]:
        library = section.partition("\n")[0]
        rows = {code: steps.split("`, `") for code, steps in _ROW.findall(section)}
        host_steps = {call: rows.get(call.code) for call in CALLS if call.library == library}
        if f"## {section}" == _section(library, host_steps):
            places |= {call: "host" if steps else "device" for call, steps in host_steps.items()}
    return places
