import itertools

import numpy as np
import pytest

from dask_devbuf._kernels import target as targets
from dask_devbuf._kernels.errors import CannotFuse
from dask_devbuf._kernels.host.target import HostTarget
from dask_devbuf._kernels.launch import Runner
from dask_devbuf._kernels.library import NUMPY
from dask_devbuf._kernels.ops import Op
from dask_devbuf._kernels.tally import MOST_REASONS, Tally, note_unfused
from dask_devbuf._kernels.tracer import Trace
from tests.kernels.rig import ALL_DTYPES, assert_identical

SAMPLE = np.array([0, 1, 2, 3, 100])
UFUNCS = sorted({name for name, _ in NUMPY.ufuncs if isinstance(getattr(np, name, 0), np.ufunc)})


def traced(func, *arrays):
    return func(*map(Trace(HostTarget(), NUMPY).read, arrays))


def computed(func, *arrays):
    return Runner(HostTarget(), np.empty).evaluate([traced(func, *arrays)])[0]


class Recorder(HostTarget):
    def run(self, launch):
        self.launch = launch


def launch_of(func, *arrays):
    target = Recorder()
    Runner(target, np.empty).evaluate([traced(func, *arrays)])
    return target.launch


def test_ufuncs_promote_as_in_numpy_or_decline():
    operands = [*(np.ones(1, dtype) for dtype in ALL_DTYPES), True, 2, 2.5, 1j, np.float32(2)]
    for ufunc in (getattr(np, name) for name in UFUNCS):
        accepted = 0
        for args in itertools.product(operands, repeat=ufunc.nin):
            trace = Trace(HostTarget(), NUMPY)
            values = [trace.read(x) if type(x) is np.ndarray else x for x in args]
            if all(value is arg for value, arg in zip(values, args, strict=True)):
                continue
            try:
                dtype = ufunc(*values).dtype
            except CannotFuse:
                continue
            with np.errstate(all="ignore"):
                assert dtype == ufunc(*args).dtype, (ufunc, args)
            accepted += 1
        assert accepted >= 2, ufunc


def in_place(x):
    y = x * 2
    y += x
    y **= 2
    y[y > 50] = 7
    return y


def changes(alias):
    def func(x):
        y = alias(x)
        y += 1
        return x + y

    return func


def overwrites(x):
    y = np.zeros_like(x, "i2")
    y[...] = x / 2
    return y


TRACED = {
    "in place": in_place,
    "assignment": overwrites,
    "astype copies": changes(lambda x: x.astype(x.dtype)),
    "astype may not copy": changes(lambda x: x.astype(x.dtype, copy=False)),
    "copy copies": changes(lambda x: x.copy()),
    "a first power copies": changes(lambda x: x**1),
    "a real part does not": changes(lambda x: x.real),
}


@pytest.mark.parametrize("func", TRACED.values(), ids=TRACED)
def test_writes_have_the_effect_that_they_have_in_numpy(func):
    assert_identical(computed(func, SAMPLE.astype("f4")), func(SAMPLE.astype("f4")))


DECLINED = {
    "branching on the data": lambda x: x if x > 0 else -x,
    "conversion to an array": np.asarray,
    "conversion to a number": float,
    "function cumsum": np.cumsum,
    "function add.reduce": np.add.reduce,
    "function modf": np.modf,
    "function matmul": lambda x: x @ x,
    "function numpy.linalg.norm": np.linalg.norm,
    "dtype float16": lambda x: x.astype("f2"),
    "power of complex128": lambda x: x**1j,
    "operand of type ndarray": lambda x: x + SAMPLE,
    "operand of type list": lambda x: np.where(x > 0, x, [1]),
    "these arguments of add": lambda x: x.astype("u1") + 300,
    "these arguments of multiply": lambda x: np.multiply(x, 0.5, out=x.astype("i4")),
    "these arguments of exp": lambda x: np.exp(x, where=x > 0),
    "attribute shape": lambda x: x.shape,
    "indexing": lambda x: x[0],
    "writing to a view": lambda x: np.negative(x, out=(x * 1j).real),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_what_has_no_kernel_is_declined_with_the_reason(reason):
    with pytest.raises(CannotFuse) as refusal:
        traced(DECLINED[reason], SAMPLE * 1.0)
    assert str(refusal.value) == reason


@pytest.mark.parametrize("dtype", [">f8", "f2", "M8[s]", "U3", "g"])
def test_an_array_that_is_not_plain_numbers_is_declined(dtype):
    with pytest.raises(CannotFuse, match="dtype"):
        traced(abs, np.zeros(3, dtype))


def test_shapes_and_scalars_are_arguments_so_chunks_share_a_program():
    one = launch_of(lambda x: x * 2 + 0.5, np.ones((30, 40)))
    other = launch_of(lambda x: x * 3 + 7, np.ones((9, 5, 2)))
    assert one.program == other.program
    assert (one.scalars, other.scalars) == ((2, 0.5), (3, 7))
    assert [loop.length for loop in (*one.loops, *other.loops)] == [1200, 90]


def test_what_is_written_twice_is_computed_once():
    body = launch_of(lambda x: np.exp(x) / (np.exp(x) + x), np.ones(3)).program.body
    assert [each.op for each in body.instructions] == [Op.INPUT, Op.EXP, Op.ADD, Op.DIVIDE]


def test_a_chain_deeper_than_pythons_stack_runs_and_an_endless_one_is_declined():
    def chain(length):
        def func(x):
            for _ in range(length):
                x = -x
            return x

        return func

    assert_identical(computed(chain(1501), SAMPLE * 1.0), -(SAMPLE * 1.0))
    with pytest.raises(CannotFuse, match="too many steps"):
        computed(chain(5000), SAMPLE * 1.0)


def test_the_cache_is_bounded_and_remembers_a_failure(monkeypatch, caplog):
    monkeypatch.setattr(targets, "KERNELS_KEPT", 2)
    built, tally = [], Tally()
    cache = targets.KernelCache(lambda key: built.append(key) or 6 // key)
    assert [tally.count(cache.get, key) for key in (1, 2, 1, 3, 1, 2)] == [6, 3, 6, 2, 6, 3]
    for _ in range(2):
        with pytest.raises(CannotFuse, match="failed to compile: ZeroDivisionError"):
            tally.count(cache.get, 0)
    assert built == [1, 2, 3, 2, 0]
    assert tally.figures()["compiled"] == 4
    assert caplog.text.count("failed to compile") == 1


def test_reasons_are_counted_once_a_task_and_their_number_is_bounded():
    tally = Tally()
    for number in range(MOST_REASONS + 5):
        tally.count(list, map(note_unfused, [f"step {number}"] * 2))
    unfused = tally.figures()["unfused"]
    assert (len(unfused), unfused["step 0"], unfused["other reasons"]) == (MOST_REASONS + 1, 1, 5)


@pytest.mark.gpu
def test_cupys_ufuncs_are_traced_as_numpys_and_a_users_kernel_is_not():
    import cupy

    for name in ("add", "exp", "arctan2", "maximum", "isnan", "floor_divide", "absolute"):
        arrays = [SAMPLE * 1.0] * getattr(np, name).nin
        assert (
            launch_of(getattr(cupy, name), *arrays).program
            == launch_of(getattr(np, name), *arrays).program
        )
    body = launch_of(lambda x: cupy.where(x > 0, x, 1), SAMPLE).program.body
    assert body.instructions[-1].op is Op.SELECT
    with pytest.raises(CannotFuse, match="kernel square"):
        traced(cupy.ElementwiseKernel("T x", "T y", "y = x + 1", "square"), SAMPLE)
