"""Random arrays in random layouts, and random expressions over them."""

import operator
from typing import NamedTuple

import numpy as np
from dask.array.chunk import astype
from hypothesis import strategies as st

from tests.kernels.rig import special_values

LENGTHS = [1, 2, 3, 7, 8, 17, 33, 70, 300]
MOST_ELEMENTS = 30000


@st.composite
def shapes(draw):
    shape = [draw(st.sampled_from(LENGTHS))]
    for _ in range(draw(st.integers(0, 3))):
        room = MOST_ELEMENTS // np.prod(shape)
        shape.append(draw(st.sampled_from([length for length in LENGTHS if length <= room])))
    return tuple(draw(st.permutations(shape)))


class Operand(NamedTuple):
    """An array in C order, and the view of it that is the operand."""

    base: np.ndarray
    index: tuple
    axes: tuple

    def view(self, base):
        return base[self.index].transpose(self.axes)

    @property
    def array(self):
        return self.view(self.base)

    def __repr__(self):
        return f"<{self.base.dtype} {self.array.shape} with strides {self.array.strides}>"


def random_values(random, shape, dtype, special):
    values = random.normal(size=shape) * 20
    if dtype.kind == "c":
        values = values + 20j * random.normal(size=shape)
    if dtype.kind in "biu":
        values = values > 0 if dtype.kind == "b" else values.astype("i8")
    chosen = random.choice(special_values(dtype), shape)
    return np.where(random.random(shape) < special, chosen, values.astype(dtype))


@st.composite
def operands(draw, shape, dtypes, *, broadcast=False, special=0.2):
    if broadcast and draw(st.booleans()):
        rest = shape[draw(st.integers(0, len(shape) - 1)) :]
        shape = tuple(draw(st.sampled_from([length, 1])) for length in rest)
    order = list(range(len(shape)))
    steps = [1] * len(shape)
    if draw(st.booleans()):
        order = draw(st.permutations(order))
    if draw(st.booleans()):
        steps = [draw(st.sampled_from([1, 1, -1, 2])) for _ in shape]
    lengths = [shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
    random = np.random.default_rng(draw(st.integers(0, 99)))
    base = random_values(random, lengths, np.dtype(draw(st.sampled_from(dtypes))), special)
    index = tuple(slice(None, None, step) for step in steps)
    return Operand(base, index, tuple(np.argsort(order).tolist()))


#: All of these are exact on real numbers.
UNARY = [operator.neg, abs, operator.invert, np.sqrt, np.floor, np.isnan, np.sign, np.square]
BINARY = [
    *(getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod")),
    *(getattr(operator, name) for name in ("lt", "ge", "eq", "ne", "and_", "xor", "rshift")),
    *(np.minimum, np.maximum, np.logical_or),
]
SCALARS = [True, 2, -3, 300, 0.1, -0.0, np.nan, np.int16(5), np.float32(0.7), np.float64(3)]


def expressions(count):
    """Trees of tuples, each a function and its arguments. A string names one of the arrays."""

    def grown(trees):
        others = trees | st.sampled_from(SCALARS)
        return st.one_of(
            st.tuples(st.sampled_from(UNARY), trees),
            st.tuples(st.sampled_from(BINARY), trees, others),
            st.tuples(st.sampled_from(BINARY), others, trees),
            st.tuples(st.just(np.where), trees, others, others),
            st.tuples(st.just(astype), trees, st.sampled_from([bool, np.float32, np.float64])),
        )

    return grown(st.recursive(st.sampled_from("abc"[:count]), grown, max_leaves=5))


def evaluate(tree, *arrays):
    if type(tree) is tuple:
        return tree[0](*(evaluate(each, *arrays) for each in tree[1:]))
    return arrays["abc".index(tree)] if type(tree) is str else tree
