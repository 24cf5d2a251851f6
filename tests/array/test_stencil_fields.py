"""Stencils over several fields, compiled and not."""

import dask
import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_devbuf.array as dba
from dask_devbuf._device.scheduler import current_device
from dask_devbuf.array._stencil import outcomes, rounds, tiles, tilings
from dask_devbuf.array._stencil.probe import Probe
from tests.array.stencils import computed, untraced, with_numpy
from tests.array.strategies import chunkings, shapes
from tests.support import examples, values

RANDOM = np.random.default_rng(0)
both_ways = pytest.mark.parametrize(
    "way", [lambda func: func, untraced], ids=["traced", "untraced"]
)
KINDS = st.sampled_from(["reflect", "nearest", 0, 3])


def leapfrog(depths):
    """It reads a corner of two fields, hands one on, and has a clock and a profile."""

    def step(u, before, k, profile, time):
        inner, up, down = (
            tuple(
                slice(d + sign * d, max(n - d + sign * d, 0))
                for n, d in zip(u.shape, depths, strict=True)
            )
            for sign in (0, 1, -1)
        )
        after = u - before + time
        after[inner] += u[up] * k[down] - u[down] / 4
        return {"u": after * profile, "before": u, "time": time + 1}

    return step


@st.composite
def boundaries(draw, names):
    """Those of one axis, by field."""
    kind = draw(st.sampled_from(["periodic", "mixed", "own", "bare below", "same"]))
    if kind == "same":
        return dict.fromkeys(names, (draw(KINDS), draw(KINDS)))
    pairs = {name: ("none" if kind == "bare below" else draw(KINDS), draw(KINDS)) for name in names}
    wrapping = {"periodic": names, "mixed": names[:1]}.get(kind, [])
    return pairs | dict.fromkeys(wrapping, ("periodic", "periodic"))


@pytest.mark.slow
@both_ways
@settings(max_examples=examples(12))
@given(st.data(), shapes(1, 9, min_dims=1, max_dims=2), st.integers(1, 5))
def test_values_are_those_of_stepping_the_whole_arrays(
    local, monkeypatch, way, draws, shape, steps
):
    if local == "simulated":
        # The probe's thousands of small steps are five times as slow on simulated arrays, and are
        # not the subject here. test_stencil_checks.py runs them on the device.
        monkeypatch.setattr(outcomes, "Probe", lambda scheme, upload: Probe(scheme, np.copy))
    check_leapfrog(monkeypatch, way, draws.draw, shape, steps)


@settings(max_examples=examples(20))
@given(st.data(), shapes(3, 9, min_dims=1, max_dims=3), st.integers(1, 5))
def test_a_wavefront_gives_the_same_values(monkeypatch, draws, shape, steps):
    monkeypatch.setattr(tilings, "FEWEST_AXES", 1)
    monkeypatch.setattr(tilings, "SMALLEST_PLANE", 1)
    with dask.config.set({"devbuf.backend": "host", "scheduler": "sync"}):
        check_leapfrog(monkeypatch, lambda func: func, draws.draw, shape, steps)


def test_a_wave_in_three_dimensions_at_a_size_that_takes_a_wavefront(monkeypatch):
    fronts, stock = [], tilings.Wavefront
    monkeypatch.setattr(tilings, "Wavefront", lambda *args: fronts.append(args) or stock(*args))
    fields = {name: RANDOM.random((100, 130, 70)) for name in ("u", "before", "k")}
    fields |= {"profile": RANDOM.random(70), "time": np.array(2)}
    sides = dict.fromkeys(fields, (("reflect", 1), ("periodic",) * 2, (0, "nearest")))
    with dask.config.set({"devbuf.backend": "host"}):
        given = fields | {"u": dba.asarray(fields["u"], (64, 65, -1))}
        found, reasons = computed(
            dba.stencil(leapfrog([1] * 3), given, 1, steps=7, boundary=sides)["u"]
        )
    assert fronts and not reasons
    np.testing.assert_array_equal(
        found, with_numpy(leapfrog([1] * 3), fields, [1] * 3, sides, 7)["u"]
    )


def check_leapfrog(monkeypatch, way, draw, shape, steps):
    monkeypatch.setattr(current_device().backend, "tile_size", draw(st.sampled_from([60, 9999])))
    monkeypatch.setattr(tiles, "HALOS_PER_TILE", 1)
    monkeypatch.setattr(tiles, "SHORTEST_ROW", 1)
    monkeypatch.setattr(tiles, "POOL_SHARE", draw(st.sampled_from([1e-7, 0.25])))
    monkeypatch.setattr(rounds.statistics, "median_high", lambda lengths: 24)
    depths = [draw(st.integers(0, 2)) for _ in shape]
    random = np.random.default_rng(0)
    fields = {name: random.random(shape) for name in ("u", "before", "k")}
    fields |= {"profile": random.random(shape[-1]), "time": np.array(2)}
    by_axis = [draw(boundaries(list(fields))) for _ in shape]
    sides = {name: [axis[name] for axis in by_axis] for name in fields}
    given = fields | {name: dba.asarray(fields[name], draw(chunkings(shape))) for name in "uk"}
    found = dba.stencil(way(leapfrog(depths)), given, depths, steps=steps, boundary=sides)
    expected = with_numpy(leapfrog(depths), fields, depths, sides, steps)
    assert list(found) == list(fields)
    for name in ("u", "time", "before")[: steps + 1]:
        assert found[name].dtype == expected[name].dtype
        np.testing.assert_array_equal(values(found[name]), expected[name], strict=True)


@both_ways
def test_a_field_that_is_not_returned_stays_as_it_is_even_if_it_is_written_to(local, way):
    def step(u, k):
        k *= 2
        return {"u": u + k}

    fields = {"u": da.zeros(40, chunks=20), "k": np.ones(40)}
    found = dba.stencil(way(step), fields, 1, steps=3)
    assert (values(found["u"]) == 6).all()
    assert (values(found["k"]) == 1).all()


@both_ways
def test_a_vector_gives_position_and_can_change_too(local, way):
    def step(u, y, x):
        return {"u": u + 10 * y + np.roll(x, 1), "y": y + 1}

    fields = {"u": np.zeros((8, 12)), "y": np.arange(8)[:, None], "x": np.arange(12)}
    chunked = fields | {"u": dba.asarray(fields["u"], 4)}
    found = dba.stencil(way(step), chunked, 1, steps=2, boundary="periodic")
    expected = 20 * fields["y"] + 10 + 2 * np.roll(fields["x"], 1)
    np.testing.assert_array_equal(values(found["u"]), expected)
    np.testing.assert_array_equal(values(found["y"]), fields["y"] + 2, strict=True)


@both_ways
def test_an_axis_of_one_chunk_and_no_depth_is_given_whole(local, monkeypatch, way):
    def step(stack):
        return np.stack([np.roll(stack[1], 1, 0), stack[0] + stack[-1], stack[2]])

    monkeypatch.setattr(current_device().backend, "tile_size", 64)
    monkeypatch.setattr(tiles, "POOL_SHARE", 1e-6)
    array = RANDOM.random((3, 40, 40))
    result = dba.stencil(way(step), dba.asarray(array, (3, 20, 40)), {1: 1}, boundary="periodic")
    np.testing.assert_array_equal(values(result), step(array))


@both_ways
def test_a_mirror_may_be_deeper_than_its_axis(local, way):
    def spread(a):
        return sum(np.roll(a, k) * (k + 6) for k in range(-5, 6))

    array = np.array([1.0, 10.0])
    found = values(dba.stencil(way(spread), dba.asarray(array, 1), 5))
    np.testing.assert_array_equal(found, spread(np.pad(array, 5, "symmetric"))[5:-5])


def test_a_field_that_the_boundary_does_not_name_follows_the_others(local):
    def step(u, k):
        return {"u": u + np.roll(k, (1, 1), (0, 1))}

    k = RANDOM.random((6, 6))
    fields = {"u": da.zeros((6, 6), chunks=3), "k": k}
    found, reasons = computed(dba.stencil(step, fields, 1, boundary={"u": ("periodic", 5)})["u"])
    np.testing.assert_array_equal(found, np.roll(k, 1, 0)[:, [0, 0, 1, 2, 3, 4]])
    assert not reasons


def test_one_pack_has_the_fields_that_change_and_one_more_serves_every_round():
    fields = {name: da.ones((400, 400), chunks=100, name=name) for name in ("u", "v", "k")}
    result = dba.stencil(lambda u, v, k: {"u": v * k, "v": u}, fields, 1, steps=48)
    names = [key[0].rpartition("-")[0] for key in result["u"].dask if key[1:] == (0, 0)]
    assert (names.count("devbuf-halo"), names.count("stencil-faces")) == (3, 1)
    assert result["k"] is fields["k"]


def test_with_a_dict_of_dtypes_the_function_is_not_tried(local):
    calls = []

    def step(u, v):
        calls.append(None)
        return {"u": u + v}

    fields = {"u": da.ones(6, chunks=3), "v": 0.5}
    result = dba.stencil(step, fields, 1, steps=2, dtype={"u": "f4"})["u"]
    assert not calls
    np.testing.assert_array_equal(values(result), np.full(6, 2, "f4"), strict=True)
    with pytest.raises(ValueError, match="func returned 'u', which the graph was built to leave"):
        values(dba.stencil(step, fields, 1, dtype={"v": "f4"})["v"])


@pytest.mark.parametrize(
    ("step", "options", "message"),
    [
        (lambda u, v: u, {}, "must return a dict of the fields that change"),
        (lambda u, v: {"w": u}, {}, "func returned 'w', but the fields are u, v"),
        (lambda u, v: {"v": u}, {}, "must return an array of the shape"),
        (lambda u: {"u": u}, {}, "unexpected keyword argument 'v'"),
        (dict, {"boundary": {"w": 0}}, "boundary names 'w', but the fields are u, v"),
        (dict, {"boundary": {"u": "none", "v": 0}}, "that of every field or of none"),
        (dict, {"dtype": {"w": "f4"}}, "dtype names 'w'"),
        (dict, {"x": {"u": np.ones(3), "v": np.ones(4)}}, r"broadcast: u \(3,\), v \(4,\)"),
        (dict, {"x": {}}, "at least one field"),
    ],
)
def test_bad_calls_get_clear_errors(step, options, message):
    call = {"x": {"u": da.ones((8, 8), chunks=4), "v": np.ones(8)}, "depth": 1} | options
    with pytest.raises((TypeError, ValueError), match=message):
        dba.stencil(step, **call)
