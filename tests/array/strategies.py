import numpy as np
from hypothesis import strategies as st


@st.composite
def chunkings(draw, shape, empty=True):
    """Uneven chunks, some of them empty."""
    chunks = []
    for length in shape:
        cuts = sorted(draw(st.lists(st.integers(0, length), max_size=3)))
        lengths = np.diff([0, *cuts, length]).tolist()
        chunks.append(tuple(lengths if empty else filter(None, lengths)) or (0,))
    return tuple(chunks)


def shapes(least=0, most=7, min_dims=0, max_dims=3):
    return st.lists(st.integers(least, most), min_size=min_dims, max_size=max_dims).map(tuple)


@st.composite
def data(draw, shape, dtypes=("f8", "f4", "i4", "u1", "?")):
    random = np.random.default_rng(draw(st.integers(0, 99)))
    array = np.array(random.integers(0, 9, shape), draw(st.sampled_from(dtypes)))
    if array.dtype.kind == "f" and array.size and draw(st.booleans()):
        array.flat[random.integers(array.size)] = np.nan
    return array
