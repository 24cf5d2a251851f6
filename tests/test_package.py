import re
from pathlib import Path

import pytest

import dask_devbuf
import dask_devbuf.array

REFERENCE = (Path(__file__).parent.parent / "docs" / "api.md").read_text()
MODULES = (dask_devbuf, dask_devbuf.array)
#: Their members are those of the classes of Dask and Python that they extend.
SUBCLASSES = ("DevbufPlugin", "OutOfDeviceMemory")
CLASSES = [
    value
    for module in MODULES
    for name in module.__all__
    if isinstance(value := getattr(module, name), type) and name not in SUBCLASSES
]


def documented_members(name):
    """The members that begin a code span under the heading of the class *name*."""
    (part,) = re.findall(rf"^### `{name}\b.*?\n(.*?)(?=^#+ |\Z)", REFERENCE, re.M | re.S)
    spans = re.findall(r"`([^`]+)`", part)
    return {found[1] for span in spans if (found := re.match(rf"(?:{name})?\.(\w+)", span))}


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_the_public_names_are_those_of_the_reference(module):
    public = {name for name in vars(module) if not name.startswith("_")}
    assert public - {"array", "preload", "xarray"} == set(module.__all__)
    assert [name for name in module.__all__ if not re.search(rf"`{name}\b", REFERENCE)] == []


@pytest.mark.parametrize("cls", CLASSES, ids=lambda cls: cls.__name__)
def test_each_member_is_in_the_reference_under_its_own_class(cls):
    names = [*dir(cls), *getattr(cls, "__dataclass_fields__", ())]
    members = {name for name in names if not name.startswith("_")}
    assert members - documented_members(cls.__name__) == set()
