import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dask_devbuf import MemAlloc

counts = st.integers(0, 2**50)
allocs = st.builds(MemAlloc, counts, counts, counts)


def test_constructors_count_their_own_kind():
    made = [MemAlloc.zero(), MemAlloc.host(1), MemAlloc.device(2), MemAlloc.host_device(3)]
    assert list(map(str, made)) == ["0 0 0", "1 0 0", "0 2 0", "3 3 0"]
    assert str(MemAlloc.zero_copy(np.int64(4))) == "0 0 4"


def test_megabytes_are_rounded_down():
    held = MemAlloc(2**20 - 1, 2**20, 5 * 2**20 + 7)
    assert (held.host_mbytes, held.device_mbytes, held.zero_copy_mbytes) == (0, 1, 5)


@given(st.lists(allocs, min_size=1))
def test_sums_add_each_kind_and_survive_text(items):
    summed = sum(items)
    assert summed.device_bytes == sum(item.device_bytes for item in items)
    assert MemAlloc.parse(f" {summed}\r\n") == summed


def test_adding_in_place_leaves_the_original():
    first = held = MemAlloc.host(1)
    held += MemAlloc.device(2)
    assert (str(first), str(held)) == ("1 0 0", "1 2 0")
    with pytest.raises(dataclasses.FrozenInstanceError):
        held.host_bytes = 0


@pytest.mark.parametrize("text", ["", "1 2", "1 2 3 4", "1.5 2 3", "a b c", "-1 0 0"])
def test_bad_text_is_refused(text):
    with pytest.raises(ValueError, match=r"three byte counts|negative"):
        MemAlloc.parse(text)


def test_only_counts_are_accepted():
    with pytest.raises(TypeError):
        MemAlloc.host(1.5)
    with pytest.raises(TypeError):
        MemAlloc.zero() + 1
