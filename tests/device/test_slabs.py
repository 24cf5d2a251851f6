"""Pinned blocks carved from slabs, over a driver that hands out bare addresses."""

import math
import random
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dask_devbuf._device.slabs import MIN_SLAB, Slabs
from tests.support import MiB

GiB = 2**30


class Driver:
    """Puts each slab right after the last, so that joining holes across slabs would show."""

    def __init__(self, capacity=math.inf):
        self.capacity, self.held, self.calls, self._next = capacity, {}, 0, 4096

    def allocate(self, nbytes):
        self.calls += 1
        if sum(self.held.values()) + nbytes > self.capacity:
            raise MemoryError("the driver has no more")
        ptr, self._next = self._next, self._next + nbytes
        self.held[ptr] = nbytes
        return ptr

    def free(self, ptr, nbytes):
        self.calls += 1
        assert self.held.pop(ptr) == nbytes


def make(limit, capacity=math.inf):
    driver = Driver(capacity)
    slabs = Slabs(driver.allocate, driver.free)
    slabs.limit = limit
    return slabs, driver


def check(slabs, driver, live):
    assert all(a + size <= b for (a, size), (b, _) in pairwise(sorted(live)))
    assert slabs.nbytes == sum(driver.held.values())
    used = set()
    for ptr, nbytes in live:
        (home,) = (at for at, size in driver.held.items() if at <= ptr <= at + size - nbytes)
        assert ptr % 256 == 0
        used.add(home)
    assert slabs.idle_bytes == sum(size for at, size in driver.held.items() if at not in used)


sizes = st.integers(1, 64).map(lambda n: n * 256) | st.integers(1, 24).map(lambda n: n * MiB)
limits = st.integers(0, 200).map(lambda n: n * MiB + n)
steps = st.one_of(
    st.tuples(st.just("allocate"), sizes),
    st.tuples(st.just("free"), st.integers(0, 100)),
    st.tuples(st.sampled_from(["trim", "limit"]), limits),
)


@given(limits, limits | st.just(math.inf), st.lists(steps, min_size=20, max_size=80))
def test_blocks_stay_apart_and_within_the_limit_and_all_coalesce(limit, capacity, steps):
    (slabs, driver), live = make(limit, capacity), []
    for step, value in steps:
        total, idle, calls = slabs.nbytes, slabs.idle_bytes, driver.calls
        if step == "allocate":
            try:
                live.append((slabs.allocate(value), value))
            except MemoryError:
                assert total - idle + value > min(slabs.limit, capacity)
        elif step == "free" and live:
            slabs.free(*live.pop(value % len(live)))
            assert driver.calls == calls
        elif step == "trim":
            assert slabs.trim() == idle == total - slabs.nbytes
        elif step == "limit":
            slabs.limit = value
        assert slabs.nbytes <= max(total, slabs.limit)
        check(slabs, driver, live)
    for block in live:
        slabs.free(*block)
    total = slabs.nbytes
    assert slabs.idle_bytes == slabs.trim() == total
    assert (slabs.nbytes, slabs.idle_bytes, driver.held) == (0, 0, {})


@pytest.mark.parametrize("limit, most_live", [(GiB, 3), (GiB, 4), (6 * GiB, 5), (6 * GiB, 24)])
@pytest.mark.parametrize("seed", range(5))
def test_chunks_of_varying_size_seldom_reach_the_driver_or_are_refused(limit, most_live, seed):
    (slabs, driver), rng, live, refused = make(limit), random.Random(seed), [], 0
    for _ in range(1000):
        if len(live) == most_live:
            slabs.free(*live.pop(rng.randrange(most_live)))
        nbytes = rng.randrange(96 * MiB, 160 * MiB, 256)
        try:
            live.append((slabs.allocate(nbytes), nbytes))
        except MemoryError:
            refused += 1
    assert driver.calls < 20
    assert refused < 20


def test_nothing_is_pinned_until_there_is_a_limit():
    driver = Driver()
    with pytest.raises(MemoryError, match="of the 0 allowed"):
        Slabs(driver.allocate, driver.free).allocate(256)
    assert not driver.calls


def test_slabs_grow_with_the_total_and_so_stay_few():
    slabs, driver = make(4 * GiB)
    slabs.allocate(MiB)
    assert slabs.nbytes == MIN_SLAB
    for _ in range(4095):
        slabs.allocate(MiB)
        if slabs.nbytes == 4 * GiB:
            break
    assert slabs.nbytes == 4 * GiB
    assert driver.calls < 30


def test_the_smallest_hole_that_fits_is_used():
    slabs, _ = make(GiB)
    large, _, small, _ = (slabs.allocate(n * MiB) for n in (3, 1, 2, 1))
    slabs.free(large, 3 * MiB)
    slabs.free(small, 2 * MiB)
    assert slabs.allocate(MiB) == small


def test_empty_slabs_make_way_for_a_larger_one_but_not_for_a_hopeless_request():
    slabs, driver = make(40 * MiB)
    slabs.free(slabs.allocate(256), 256)
    with pytest.raises(MemoryError):
        slabs.allocate(41 * MiB)
    assert driver.calls == 1
    slabs.allocate(30 * MiB)
    assert list(driver.held.values()) == [40 * MiB]


def test_the_bare_request_is_tried_when_the_driver_refuses_a_slab():
    slabs, driver = make(GiB, capacity=40 * MiB)
    slabs.free(slabs.allocate(256), 256)
    slabs.allocate(30 * MiB)
    with pytest.raises(MemoryError, match="driver"):
        slabs.allocate(30 * MiB)
    assert list(driver.held.values()) == [slabs.nbytes] == [30 * MiB]


@pytest.mark.parametrize("nbytes", [0, -256, 100])
def test_a_size_that_would_misalign_blocks_is_refused(nbytes):
    with pytest.raises(ValueError, match="multiple of 256"):
        make(GiB)[0].allocate(nbytes)


def test_a_block_is_freed_once_and_whole():
    slabs, _ = make(GiB)
    ptr = slabs.allocate(512)
    with pytest.raises(ValueError, match="no block"):
        slabs.free(ptr, 256)
    slabs.free(ptr, 512)
    with pytest.raises(ValueError, match="no block"):
        slabs.free(ptr, 512)
