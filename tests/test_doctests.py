"""Runs the examples in the package's docstrings."""

import doctest
import importlib
from pathlib import Path

import dask
import pytest

ROOT = Path(__file__).parent.parent
#: Only the modules that have an example, because some others import a GPU library.
MODULES = sorted(
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in (ROOT / "dask_devbuf").rglob("*.py")
    if ">>> " in path.read_text()
)


@pytest.mark.parametrize("name", MODULES)
def test_the_examples_in_a_module_print_what_they_show(name):
    with dask.config.set({"devbuf.backend": "host"}):
        result = doctest.testmod(importlib.import_module(name), optionflags=doctest.ELLIPSIS)
    assert not result.failed
