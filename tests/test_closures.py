"""The one walk over what a function can reach."""

import dataclasses
import functools
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest

from dask_devbuf._closures import Walk, captured, held_by, named_globals, references
from dask_devbuf._kernels.stencil.uses_random import may_draw

SCALE = 2.5
real = "not the attribute"


def test_a_walk_yields_each_object_once_and_ends_on_a_cycle():
    inner = []
    outer = [inner, inner]
    inner.append(outer)
    found = []
    for value in (walk := Walk([outer])):
        found.append(id(value))
        walk.follow(value)
    assert found == [id(outer), id(inner)]


def test_an_object_that_only_the_walk_holds_does_not_hide_a_later_one():
    count = 0
    for _ in (walk := Walk([[]])):
        if (count := count + 1) < 100:
            walk.follow([[]])
    assert count == 100


def test_a_variable_with_no_value_yet_is_left_out():
    early = "early"

    def func(x=1, *, y=2):
        return early, late

    assert captured(func) == ["early", 1, 2]
    late = "late"
    assert captured(func) == ["early", "late", 1, 2]


def test_only_the_globals_that_are_read_are_named():
    def func(x):
        return abs(x), lambda: x.real * SCALE

    assert named_globals(func) == [SCALE, abs]


def test_references_follow_the_named_attributes_and_held_by_follows_all():
    used, unused = object(), object()
    model = SimpleNamespace(used=used, unused=unused)
    func = functools.partial(lambda: model.used)
    named = {id(each) for each in references(func)}
    assert (id(used) in named, id(unused) in named) == (True, False)
    held = set()
    for value in (walk := Walk([func])):
        held.add(id(value))
        walk.follow(held_by(value))
    assert {id(used), id(unused)} <= held


rng = np.random.default_rng(0)


@dataclasses.dataclass(slots=True)
class Slotted:
    source: object
    unset: object = dataclasses.field(init=False)


def through_an_import():
    from tests import test_closures

    return test_closures.rng.uniform()


@pytest.mark.parametrize("kind", [Slotted, namedtuple("Named", "source"), SimpleNamespace])
def test_a_generator_is_found_in_any_kind_of_field(kind):
    model = kind(source=np.random.default_rng(1))
    assert may_draw(lambda: model.source.uniform() + model.unset)
    assert not may_draw(lambda: model.unset)


def test_a_generator_is_found_through_an_import_in_the_function():
    assert may_draw(through_an_import)
