"""Each row of the table is true of the installed Dask and NumPy, and any other call is unsafe."""

import functools
import operator
import pkgutil

import dask.array as da
import numpy as np
import pytest
from dask._task_spec import convert_legacy_graph
from dask.array.reductions import arg_chunk
from dask.task_spec import DataNode, Task
from tlz import curry

from dask_devbuf._fusion.reductions.moments import SKIPS_NAN
from dask_devbuf._steps.calls import contents, record_of_task
from dask_devbuf._steps.recognition import WRAPPERS, label, path_of, recognise, record_of
from dask_devbuf._steps.record import Kind
from dask_devbuf._steps.table import MERGED_FOLD, OWN, RECORDS, UNKNOWN
from dask_devbuf.array._chunks import on_host
from tests.fusion.rig import run, task_of


def function_at(path):
    func = pkgutil.resolve_name(path)
    return func.func if isinstance(func, curry) else func


def function_of(record):
    func = function_at(record.path)
    return functools.partial(func, *map(function_at, record.bound)) if record.bound else func


def name_of(record):
    return "-".join([record.path, *record.bound])


def test_each_row_is_found_from_its_own_function():
    assert [name_of(r) for r in RECORDS if record_of(function_of(r)) is not r] == []


def test_the_other_paths_are_functions_of_this_dask_and_numpy():
    for path in set(WRAPPERS).union(*SKIPS_NAN):
        assert path_of(function_at(path)) == path


def test_a_compiled_step_is_pure_and_only_a_reduction_has_a_planner():
    for record in RECORDS:
        assert record.is_pure or not record.is_compiled, record
        assert bool(record.planner) == (record.kind is Kind.REDUCTION), record


def test_a_step_of_which_nothing_is_known_is_unsafe():
    claims = "is_compiled is_pure exact only_reads may_reuse_handles mixes_devices"
    assert [claim for claim in claims.split() if getattr(UNKNOWN, claim)] == []


@pytest.mark.parametrize(
    ("func", "count", "kwargs"),
    [
        (lambda x: x, 1, {}),
        (functools.wraps(np.clip)(lambda *args: None), 3, {}),
        (np.frompyfunc(abs, 1, 1), 1, {}),
        (np.add, 3, {}),
        (np.add, 2, {"out": None}),
        (functools.partial(np.sum, out=None), 1, {}),
        (functools.partial(np.add, 1), 1, {}),
        (np.nan_to_num, 1, {"copy": False}),
        (arg_chunk, 5, {}),
        (functools.partial(arg_chunk, np.max, np.argmin), 3, {}),
    ],
)
def test_a_call_that_differs_from_its_row_is_unknown(func, count, kwargs):
    assert recognise(func, count, kwargs) is UNKNOWN


def test_a_step_of_this_package_is_its_own():
    assert recognise(functools.partial(on_host), 1, {}) is OWN


@pytest.mark.parametrize("name", ["sum", "nanmin", "max", "mean", "argmax", "nanargmin"])
def test_a_reduction_is_named_as_the_user_wrote_it(name):
    graph = getattr(da, name)(da.ones((4, 4), chunks=2), axis=0).dask
    nodes = convert_legacy_graph(dict(graph)).values()
    tasks = [each for node in nodes for each in contents(node) if isinstance(each, Task)]
    steps = [(record_of_task(task), label(task.func, task.kwargs)) for task in tasks]
    assert {word for record, word in steps if record.is_compiled} == {name}
    if name in ("sum", "nanmin", "max"):
        assert MERGED_FOLD in dict(steps)


def arguments_for(record):
    """A call of the step on the arrays "a" and "b"."""
    func, name = function_of(record), record.path.rpartition(".")[2]
    if record.bound:
        return func, "a", DataNode(None, (1,)), 0
    if record.fold:
        return functools.partial(func, axis=(1,), keepdims=True), (operator.neg, "a")
    special = {
        "where": (func, (operator.gt, "a", 0), "a", "b"),
        "_select": (func, (operator.gt, "a", 0), "b"),
        "clip": (func, "a", -3, "b"),
        "astype": (functools.partial(func, astype_dtype="f4"), "a"),
        "round": (func, "a", 2),
        "around": (func, "a", 2),
    }
    is_unary = name in ("neg", "pos", "abs", "invert", "_sqrt") or record.most_arguments == 1
    return special.get(name, (func, *"ab"[: 1 if is_unary else 2]))


@pytest.mark.parametrize("record", [r for r in RECORDS if r.exact], ids=name_of)
def test_the_kernel_of_an_exact_step_gives_the_librarys_values(record):
    random = np.random.default_rng(0)
    a, b = random.normal(size=(2, 6, 50)) * 10.0 ** random.integers(-2, 5, (2, 6, 50))
    task, kernels = task_of(arguments_for(record)), 0
    for dtype in ("f8", "i8"):
        data = {"a": a.astype(dtype), "b": b.astype(dtype)}
        with np.errstate(all="ignore"):
            try:
                expected = task(data)
            except TypeError:  # NumPy has no loop for this dtype.
                continue
            found, figures = run(task, **data)
        np.testing.assert_array_equal(found, expected, strict=True)
        kernels += figures["tasks"]
    assert kernels
