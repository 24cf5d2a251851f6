import dask
import numpy as np
import pytest

import dask_devbuf as db
import dask_devbuf.array as dba
from tests.clusters import on_clusters
from tests.support import BACKENDS, values

pd = pytest.importorskip("pandas")
pa = pytest.importorskip("pyarrow")
dd = pytest.importorskip("dask.dataframe")

TABLE = pd.DataFrame(
    {
        "plain": np.arange(12),
        "real": np.where(np.arange(12) % 5, 0.5, np.nan),
        "nullable": pd.array([1, None, 3] * 4, "Int32"),
        "arrow": pd.array([None, 2.5] * 6, "float64[pyarrow]"),
        "flag": pd.array([True, None, False] * 4, "boolean"),
        "text": list("abcdefghijkl"),
    },
    index=pd.Index(np.arange(12) * 10, name="id"),
)
NUMERIC = list(TABLE.columns[:-1])

pytestmark = on_clusters(*BACKENDS)


def ragged(table):
    """With an empty partition and unknown divisions."""
    frame = dd.from_pandas(table, npartitions=4).clear_divisions()
    return frame[(frame.plain < 3) | (frame.plain > 6)], table[
        (table.plain < 3) | (table.plain > 6)
    ]


def test_columns_go_to_the_device_and_back_with_their_index(client):
    frame, table = ragged(TABLE)
    x = dba.asarray(frame[NUMERIC])
    assert x.chunks == ((3, 0, 2, 3), (5,))
    doubled = dba.to_host(dba.elementwise(np.multiply, x, 2))
    back = dd.from_dask_array(doubled, columns=NUMERIC, index=frame.index)
    pd.testing.assert_frame_equal(back.compute(), table[NUMERIC].astype(float) * 2)
    assigned = frame.assign(score=doubled[:, 0] + doubled[:, 2]).compute()
    expected = table.assign(score=2 * (table.plain + table.nullable.astype(float)))
    pd.testing.assert_frame_equal(assigned, expected, check_dtype=False)


def test_parquet_partitions_match_the_frame(client, tmp_path):
    dd.from_pandas(TABLE, npartitions=4).to_parquet(tmp_path)
    frame = dd.read_parquet(tmp_path)
    column = dba.asarray(frame.plain)
    assert (column.dtype, column.chunks) == (np.int64, ((3,) * 4,))
    result = frame.assign(square=dba.to_host(column * column))[["square"]].compute()
    pd.testing.assert_series_equal(result.square, TABLE.plain**2, check_names=False)


def test_a_text_column_is_named():
    for frame in (dd.from_pandas(TABLE, npartitions=2), TABLE, TABLE.text.astype("category")):
        with pytest.raises(TypeError, match="column 'text' holds"):
            dba.asarray(frame)


def test_pandas_frames_and_other_chunks_work(client):
    expected = TABLE[NUMERIC].astype(float).to_numpy()
    for frame in (TABLE, dd.from_pandas(TABLE, npartitions=3)):
        x = dba.asarray(frame[NUMERIC], (5, 2))
        assert x.chunks == ((5, 5, 2), (2, 2, 1))
        np.testing.assert_array_equal(values(x), expected)


@pytest.mark.parametrize("method", ["p2p", "tasks"])
def test_stock_merge_groupby_and_shuffle_are_unchanged(client, method):
    table = TABLE.assign(key=TABLE.plain % 3).reset_index()
    frame = dd.from_pandas(table, npartitions=3)
    sums = frame.groupby("key").plain.sum().to_frame("sum").reset_index()
    merged = frame.shuffle("key", shuffle_method=method).merge(sums, on="key").compute()
    expected = table.assign(sum=table.groupby("key").plain.transform("sum"))
    found = merged.sort_values("id").reset_index(drop=True)
    pd.testing.assert_frame_equal(found, expected, check_dtype=False)


STEPS = {
    "set_index": lambda frame: frame.set_index("key"),
    "shuffle": lambda frame: frame.shuffle("key"),
    "merge": lambda frame: frame.merge(frame[["key"]].drop_duplicates(), broadcast=False),
    "filter": lambda frame: frame[frame.key >= 0].assign(more=1),
}


@pytest.mark.slow
@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize("method", ["p2p", "tasks"])
def test_columns_go_back_to_their_own_rows(client, tmp_path, method, step):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.random((300, 12)), columns=list("abcdefghijkl"))
    frame = dd.from_pandas(table.assign(key=random.integers(40, size=300)), npartitions=4)
    # Of these, the optimiser would read a few columns into fewer partitions.
    frame.to_parquet(tmp_path)
    with dask.config.set({"dataframe.shuffle.method": method}):
        frame = step(dd.read_parquet(tmp_path) if method == "p2p" else frame)
        x = dba.asarray(frame[["a", "b"]])
        result = frame.assign(product=x[:, 0] * x[:, 1], twice=frame.a * 2)
        assert list(result.columns) == [*frame.columns, "product", "twice"]
        found = result[["a", "b", "product", "twice"]].compute()
    assert len(found) == 300
    np.testing.assert_array_equal(found["product"], found.a * found.b)
    np.testing.assert_array_equal(found.twice, found.a * 2)


@pytest.mark.parametrize("is_stored", [False, True])
def test_rows_in_no_fixed_order_are_refused(client, tmp_path, is_stored):
    frame = dd.from_pandas(TABLE, npartitions=2)
    frame.to_parquet(tmp_path)
    frame = dd.read_parquet(tmp_path) if is_stored else frame
    frame = frame.shuffle("plain", shuffle_method="disk")
    dba.asarray(dd.from_pandas(TABLE.plain, npartitions=1))
    with pytest.raises(ValueError, match="persist the frame first"):
        frame.assign(zero=dba.asarray(np.zeros(12), chunks=6))


def test_a_function_sees_the_columns_as_they_were_before_a_later_series(client, tmp_path):
    dd.from_pandas(TABLE[["plain"]], npartitions=2).to_parquet(tmp_path)
    frame = dd.read_parquet(tmp_path)
    frame = frame[frame.plain >= 0]
    x = dba.asarray(frame.plain)
    result = frame.assign(old=lambda f: f.plain, plain=frame.plain * 10, array=x).compute()
    assert result.old.tolist() == result["array"].tolist() == list(range(12))
    assert result.plain.tolist() == list(range(0, 120, 10))


def test_the_dtype_holds_what_the_partitions_have_whatever_the_meta_says(client):
    frame = dd.from_pandas(TABLE[["plain"]], npartitions=3)
    matches = pd.DataFrame({"plain": range(6), "count": range(6)})
    merged = dba.asarray(frame.merge(matches, how="left", on="plain")["count"])
    np.testing.assert_array_equal(values(merged), [*range(6), *[np.nan] * 6])
    halved = dba.asarray(frame.plain.where(frame.plain < 10, 0.5))
    np.testing.assert_array_equal(values(halved), [*range(10), 0.5, 0.5])


IDS = [2**62 + 1, -(2**53) - 1, 7]


@pytest.mark.parametrize("dtype", ["Int64", "int64[pyarrow]"])
def test_large_integers_keep_their_digits(client, dtype):
    column = pd.Series(IDS, dtype=dtype, name="serial")
    table = column.to_frame().assign(small=np.int8(1))
    for source in (column, column.array, pd.Index(column), dd.from_pandas(column, npartitions=2)):
        assert values(dba.asarray(source)).tolist() == IDS
    for source in (table, dd.from_pandas(table, npartitions=2), pa.table(table)):
        assert values(dba.asarray(source))[:, 0].tolist() == IDS


@pytest.mark.parametrize(
    ("table", "remedy"),
    [
        (pd.DataFrame({"serial": pd.array([*IDS, None], "Int64")}), "fillna"),
        (pd.DataFrame({"serial": IDS, "weight": 0.5}), "by itself"),
        (pd.DataFrame({"serial": np.array([2**64 - 1, 1], "u8"), "sign": -1}), "by itself"),
    ],
    ids=["null", "float", "unsigned"],
)
def test_digits_that_would_be_lost_are_refused(client, table, remedy):
    for source in (table, dd.from_pandas(table, npartitions=2), pa.table(table)):
        with pytest.raises(TypeError, match="column 'serial' has integers beyond"):
            values(dba.asarray(source))
    with pytest.raises(TypeError, match=remedy):
        db.DeviceBuffer.from_host(table)
    rounded = table.astype(float)
    np.testing.assert_array_equal(values(dba.asarray(rounded)), rounded)


def test_an_arrow_array_with_no_null_keeps_its_dtype():
    assert dba.asarray(pa.array([1, 2], pa.int16())).dtype == np.int16


def test_large_integers_that_a_float_holds_may_have_nulls(client):
    np.testing.assert_array_equal(values(dba.asarray(pa.array([2**60, None]))), [2.0**60, np.nan])
