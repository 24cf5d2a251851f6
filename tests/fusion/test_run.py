"""What the steps of one task see, in which order, and in how much memory."""

import dataclasses
import functools
import tracemalloc
from operator import add, gt, mul, neg, sub

import numpy as np
import pytest
from dask.array.chunk import astype
from dask.array.reductions import arg_chunk, mean_agg
from dask.task_spec import List, Task

from dask_devbuf._fusion.gain import MOST_WAITING
from dask_devbuf._kernels.host import target
from dask_devbuf._kernels.target import KernelCache
from tests.fusion.rig import fused, run, task_of

A = np.arange(12.0).reshape(3, 4)
total = functools.partial(np.sum, axis=(0, 1), keepdims=True)


@pytest.fixture
def launches(monkeypatch):
    seen, real = [], target.HostTarget.run
    monkeypatch.setattr(
        target.HostTarget,
        "run",
        lambda self, launch: seen.append(launch.program) or real(self, launch),
    )
    return seen


@pytest.fixture
def broken_compiler(monkeypatch):
    monkeypatch.setattr(target, "_kernels", KernelCache(lambda variant: 1 / 0))


def test_a_chain_and_its_reduction_are_one_kernel(launches):
    found, figures = run(fused(b=(mul, "a", 2), c=(add, "b", "a"), d=(total, "c")), a=A)
    assert (found.tolist(), len(launches), figures["tasks"]) == ([[198]], 1, 1)


def test_an_unknown_step_gets_real_arrays_exactly_once(launches):
    seen = []

    def peek(x, y):
        seen.append((type(x), type(y), x.sum(), y.sum()))
        return x - y

    task = fused(b=(mul, "a", 3), c=(neg, "a"), d=(peek, "b", "c"), e=(add, "d", 1))
    found, figures = run(task, a=A)
    np.testing.assert_array_equal(found, A * 4 + 1)
    assert seen == [(np.ndarray, np.ndarray, 198, -66)]
    assert [len(program.outputs) for program in launches] == [2, 1]
    assert figures["unfused"] == {"unknown step peek": 1}


def test_a_wrapper_that_bears_a_known_name_is_unknown():
    @functools.wraps(np.clip)
    def clip(x, low, high):
        assert type(x) is np.ndarray
        return x

    np.testing.assert_array_equal(run(task_of((clip, (neg, "a"), 0, 1)), a=A)[0], -A)


def test_an_operand_of_another_type_never_meets_a_traced_value():
    class Other:
        __array_ufunc__ = None

        def __radd__(self, x):
            return type(x)

    assert run(task_of((add, (neg, "a"), Other())), a=A)[0] is np.ndarray


def test_an_exception_that_cannot_be_changed_comes_out_as_it_is():
    @dataclasses.dataclass(frozen=True)
    class Refusal(Exception):
        code: int

    def refuse(x):
        raise Refusal(3)

    with pytest.raises(Refusal):
        run(task_of((refuse, (neg, "a"))), a=A)


def wipe(x):
    x[...] = 0
    return x


WRITERS = {
    "a function": (wipe, "a"),
    "a ufunc's output": (np.multiply, "a", 0, "a"),
    "clip's output": (np.clip, "a", 0, 0, "a"),
    "a keyword": (functools.partial(np.nan_to_num, copy=False), "a"),
}


@pytest.mark.parametrize("writer", WRITERS.values(), ids=WRITERS)
def test_a_step_that_writes_does_so_after_the_steps_before_it(writer):
    task, ours, dasks = task_of((sub, (add, "a", 1), writer)), *np.full((2, 3), [1, np.nan, 2])
    np.testing.assert_array_equal(run(task, a=ours)[0], task({"a": dasks}))
    np.testing.assert_array_equal(ours, dasks)


def test_a_step_that_gives_its_operand_back_still_does():
    same = functools.partial(astype, astype_dtype="f8", copy=False)
    assert run(task_of((same, "a")), a=A)[0] is A
    one, other = run(fused(b=(neg, "a"), c=(same, "b"), d=(lambda *x: x, "b", "c")), a=A)[0]
    assert one is other


def test_a_small_operand_is_computed_once_and_not_for_each_element(launches):
    found, _ = run(task_of((mul, "a", (np.exp, "b"))), a=A, b=np.zeros(4))
    np.testing.assert_array_equal(found, A)
    assert [str(x.op) for x in launches[-1].body.instructions] == ["input", "input", "multiply"]


def test_a_long_chain_is_cut_into_equal_kernels(launches):
    steps = {f"s{i + 1}": (add, f"s{i}", i) for i in range(3 * MOST_WAITING)}
    np.testing.assert_array_equal(run(fused(**steps), s0=A)[0], A + sum(range(len(steps))))
    assert (len(launches), len(set(launches))) == (3, 1)


def test_a_failure_to_compile_runs_each_step_once_as_dask_made_it(broken_compiler):
    calls = []
    steps = {"b": (mul, "a", 2), "c": (lambda x: calls.append(1) or x + 1, "b")}
    task = fused(**steps, d=(mul, "c", "b"), e=(total, "d"), f=(add, "e", "d"))
    found, figures = run(task, a=A)
    assert calls == [1]
    np.testing.assert_array_equal(found, task({"a": A}))
    assert figures["tasks"] == 0
    assert figures["unfused"]["failed to compile: ZeroDivisionError"] == 1


def peak(func):
    func()
    tracemalloc.start()
    try:
        func()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def load(dtype="f8"):
    return np.ones((512, 512), dtype)


def running_sum(count):
    loads = {f"a{i}": (load,) for i in range(count)}
    return fused(
        s0=(load,), **loads, **{f"s{i + 1}": (add, f"s{i}", f"a{i}") for i in range(count)}
    )


def partial_mean():
    return {"n": load()[None], "total": load()[None]}


MERGE = Task(
    None,
    functools.partial(mean_agg, axis=(0,), keepdims=False),
    List(*[Task(None, partial_mean)] * 3),
)
TALL = Task(None, np.ones, (2**17, 2))
SINGLE = (load, np.float32)
HUNGRY = {
    "many loads": running_sum(8),
    "a temporary that NumPy reuses": task_of((add, (load,), (load,))),
    "a narrow value": fused(a=(load,), b=(gt, "a", 0), c=(np.where, "b", (load,), 0)),
    "a wide result": fused(a=SINGLE, b=SINGLE, c=(add, "a", "b"), d=(mul, "c", np.complex128(1))),
    "a waiting value beside loads": fused(
        a=(load,), b=(mul, "a", 2), c=(lambda *x: x[0][0, 0], "b", (load,), (load,))
    ),
    "a position": Task(None, functools.partial(arg_chunk, np.max, np.argmax), TALL, (1,), 0),
    "a merge": task_of((np.where, (gt, MERGE, 0), np.complex128(1), (load,))),
    "a reduction": fused(a=(load,), b=(mul, "a", 2), c=(add, "b", 1), d=(total, "c")),
}


@pytest.mark.parametrize("compiles", [True, False])
@pytest.mark.parametrize("task", HUNGRY.values(), ids=HUNGRY)
def test_a_fused_task_needs_no_more_memory(task, compiles, request):
    if not compiles:
        request.getfixturevalue("broken_compiler")
    np.testing.assert_array_equal(run(task)[0], task({}))
    # The slack is for Python's own objects, and a quarter of the smallest array.
    assert peak(lambda: run(task)) < peak(lambda: task({})) + 2**16


def test_a_chain_on_an_input_needs_no_temporary():
    task, a = fused(b=(mul, "a", 2), c=(add, "b", "a"), d=(total, "c")), load()
    assert peak(lambda: run(task, a=a)) < a.nbytes / 16
