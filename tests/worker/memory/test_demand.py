import pytest
from dask.task_spec import DataNode, Task

from dask_devbuf._worker.memory.demand import MOST_KINDS, RUNS_REMEMBERED, Demand, Demands
from tests.support import MiB


def test_the_peak_is_unknown_until_a_task_has_run():
    demand = Demand()
    assert demand.peak is None
    demand.record(0)
    assert demand.peak == 0


def test_a_peak_stands_until_enough_smaller_runs_have_followed():
    demand = Demand()
    demand.record(100)
    for _ in range(RUNS_REMEMBERED - 1):
        demand.record(1)
    assert demand.peak == 100
    demand.record(2)
    assert demand.peak == 2


@pytest.mark.parametrize(
    ("first", "second", "are_alike"),
    [
        (("add-0123abcd", 0, 0), ("add-0123abcd", 3, 1), True),
        (("add-0123abcd", 0), ("add-4567cdef", 0), True),
        ("load-1", "load-2", True),
        (("add-0123abcd", 0), ("sum-0123abcd", 0), False),
        (1, 2.5, True),
    ],
)
def test_tasks_are_of_one_kind_if_their_names_have_one_prefix(first, second, are_alike):
    demands = Demands()
    assert (demands.of(first, None, MiB) is demands.of(second, None, MiB)) == are_alike


def test_inputs_of_twice_the_size_make_another_kind():
    demands = Demands()
    demand = demands.of("add", None, 4 * MiB)
    assert demands.of("add", None, 5 * MiB) is demand
    assert demands.of("add", None, 8 * MiB) is not demand


def test_lambdas_are_told_apart():
    demands = Demands()
    small = Task("lambda-1", lambda: 1)
    large = Task("lambda-2", lambda: 2)
    assert demands.of(small.key, small, 0) is demands.of(large.key, small, 0)
    assert demands.of(small.key, small, 0) is not demands.of(large.key, large, 0)


@pytest.mark.parametrize("spec", [Task("x", len, ()), DataNode("x", 1), None])
def test_a_task_with_no_python_function_has_a_kind_too(spec):
    demands = Demands()
    assert demands.of("x", spec, 0) is demands.of("x", spec, 0)


def test_the_kind_that_was_seen_longest_ago_is_forgotten():
    demands = Demands()
    old, busy = demands.of("old", None, 0), demands.of("busy", None, 0)
    for number in range(MOST_KINDS):
        demands.of(f"kind{number}", None, 0)
        assert demands.of("busy", None, 0) is busy
    assert demands.of("old", None, 0) is not old
