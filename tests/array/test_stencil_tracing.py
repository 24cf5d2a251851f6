"""However a stencil is written, it is compiled and right, or it runs as it is and is counted."""

import functools
import random

import numpy as np
import pytest

import dask_devbuf.array as dba
from tests.array.stencils import computed, untraced, with_numpy

RANDOM = np.random.default_rng(0)
DATA = RANDOM.random((3, 14, 19))
MIDDLE = np.s_[:, 1:-1, 1:-1]


def into_a_copy(a):
    out = a.copy()
    out[MIDDLE] = 0.25 * (a[:, :-2, 1:-1] + a[:, 2:, 1:-1] + a[:, 1:-1, :-2] + a[:, 1:-1, 2:])
    return out


def through_a_view(a):
    out = np.zeros_like(a)
    view = out[..., ::-1][:, 1:]
    view += a[:, :-1, ::-1]
    view[1] **= 2
    np.subtract(out[0], a[2], out=out[2])
    return out


def over_itself(a):
    before = a[:, 1:]
    a[:, 1:] = a[:, :-1]
    a[:, :-1] -= before
    return a


def with_its_own_edges(a):
    out, rows = np.empty_like(a), a.shape[1]
    out[:, 1 : rows - 1] = a[:, 2:] - a[:, :-2]
    out[:, 0], out[:, -1] = a[:, 1], 7
    return out


def life(a):
    alive = (a > 0.5).astype("u1")
    wide = np.pad(alive, ((0, 0), (1, 1), (1, 1)))
    rows, columns = a.shape[1:]
    near = sum(wide[:, i : i + rows, j : j + columns] for i in range(3) for j in range(3))
    a[near == 3] = 1
    return np.where(near > 5, 0, a)


def unpacked(a):
    u, v, w = a
    return np.stack([v * w, np.maximum(u, v), np.gradient(u, axis=0)])


def components_last(a):
    cells = np.moveaxis(a, 0, -1)
    return (cells[..., ::-1] * np.array([1.0, 2.0, 3.0]) + cells.sum(-1, keepdims=True)).transpose(
        2, 0, 1
    )


def through_masks(a):
    out, low = np.diff(a, axis=1, append=0), a < 0.5
    out[low] += 2 * a[low] ** 2
    a[low] = np.sqrt(abs(out[low]))
    return a - out


def there_and_back(a):
    shifted, total = np.roll(a, (0, 2, -2), (0, 1, 2)), 0
    for _ in range(5):
        total, shifted = total + shifted, np.roll(shifted, (-1, 1), (1, 2))
    return total


def padded(mode):
    return lambda a: np.pad(a, ((0, 0), (2, 1), (1, 2)), mode)[:, :-3, 3:] - a


#: These read no further than two cells, even at an edge with no boundary.
LOCAL = {
    "into a copy": into_a_copy,
    "through a view": through_a_view,
    "over itself": over_itself,
    "with its own edges": with_its_own_edges,
    "life": life,
    "through masks": through_masks,
    "listed": lambda a: a[[2, 0, -2], :] * a.T[..., np.array([1, 1, 0])].T,
    "unpacked": unpacked,
    "components last": components_last,
    "gradient": lambda a: np.hypot(*np.gradient(a, 0.5, 2, axis=(1, 2))),
    "second gradient": lambda a: np.gradient(np.gradient(a, axis=1), axis=1),
    "gradient of order 2": lambda a: np.gradient((a * 99).astype(int), 3, axis=2, edge_order=2),
    "diff": lambda a: np.diff(np.diff(a, axis=1, prepend=0), axis=2, append=a[..., -1:]),
    "second diff": lambda a: np.pad(np.diff(a, 2), ((0, 0), (0, 0), (1, 1)), constant_values=3),
    "concatenate": lambda a: np.concatenate([a[:, 1:], a[:, -1:]], 1).clip(0.2, a),
    "complex": lambda a: abs(np.flip(a + 1j * a[0], 0) ** 2).real,
    "mean of a stack": lambda a: a - a.mean(axis=0) + np.max(a, axis=0),
    "pad edge": padded("edge"),
    "pad symmetric": padded("symmetric"),
    "pad reflect": padded("reflect"),
}
WRAPPING = {
    "roll": lambda a: sum(np.roll(a, by, axis) for by in (-2, 1) for axis in (0, 1, -1)),
    "roll of a roll": lambda a: np.roll(np.roll(a, (1, -1), (1, 2)) * a, 1, 1),
    "there and back": there_and_back,
    "pad wrap": padded("wrap"),
}


def both(func, boundary, steps=2):
    x, sides = dba.asarray(DATA, (3, 7, 10)), {"a": [(boundary, boundary)] * 3}
    found, reasons = computed(dba.stencil(func, x, (0, 2, 2), steps=steps, boundary=boundary))
    expected = with_numpy(lambda a: {"a": func(a)}, {"a": DATA}, (0, 2, 2), sides, steps)["a"]
    return found, expected, reasons


@pytest.mark.parametrize("name", [*LOCAL, *WRAPPING])
def test_the_inside_is_compiled(local, name):
    found, expected, reasons = both((LOCAL | WRAPPING)[name], "periodic")
    np.testing.assert_allclose(found, expected, rtol=1e-13, strict=True)
    assert not reasons


@pytest.mark.parametrize("backend", ["host"], indirect=True)
@pytest.mark.parametrize("name", LOCAL)
def test_an_edge_with_no_boundary_is_compiled_too(local, name):
    found, expected, reasons = both(LOCAL[name], "none")
    np.testing.assert_allclose(found, expected, rtol=1e-13, strict=True)
    assert not reasons


@pytest.mark.parametrize("backend", ["host"], indirect=True)
@pytest.mark.parametrize(
    ("func", "reason"),
    [
        (lambda a: np.cumsum(a, axis=0), "function cumsum"),
        (lambda a: a[np.ones(3, bool)], "indexing with an array"),
        (lambda a: a + a[a > 9].sum(), "this use of cells that a mask"),
        (lambda a: a + np.ones(a.shape), "an array of over 32 elements"),
        (lambda a: a if a[0, 0, 0] < 9 else -a, "branching on the data"),
        (lambda a: np.asarray(a) * 2, "conversion to an array"),
    ],
)
def test_what_cannot_be_traced_runs_as_it_is_and_is_counted(local, func, reason):
    found, expected, (counted,) = both(func, "reflect")
    np.testing.assert_array_equal(found, expected)
    assert counted.startswith(f"stencil: {reason}")


@pytest.mark.parametrize("way", [lambda func: func, untraced], ids=["traced", "untraced"])
def test_a_field_with_no_axes_can_be_set_to_a_number(local, way):
    step = way(lambda u, kick: {"u": u + kick, "kick": 0})
    found = dba.stencil(step, {"u": np.zeros(4), "kick": 2.5}, 1, steps=3)
    assert [computed(x)[0].tolist() for x in found.values()] == [[2.5] * 4, 0.0]


class Model:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __call__(self, a):
        return a + (self.generator.integers(10**6) == 0)

    def without_chance(self, a):
        return a + 1


def draw(generator):
    return generator.integers(1)


@pytest.mark.parametrize(
    "func",
    [
        lambda a: a + np.random.randint(1),
        lambda a: a + random.randrange(1),
        lambda a: a + draw(RANDOM),
        functools.partial(lambda a, generator: a + draw(generator), generator=RANDOM),
        Model(),
        Model().__call__,
    ],
)
def test_a_draw_is_not_frozen_even_if_it_gives_the_same_number_twice(local, func):
    _, reasons = computed(dba.stencil(func, dba.asarray(np.zeros(8), 4), 1, steps=3))
    assert reasons == {"stencil: it draws random numbers"}


def test_a_generator_that_is_not_used_is_no_obstacle(local):
    found, reasons = computed(dba.stencil(Model().without_chance, np.zeros(8), 1, steps=3))
    assert (found.tolist(), reasons) == ([3] * 8, set())
