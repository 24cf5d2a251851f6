import pytest

from dask_devbuf._monitor.report import Report
from dask_devbuf._monitor.verdict import set_chunks
from dask_devbuf._worker.timing.chunk_advice import ChunkAdvisor, SmallTasks
from tests.clusters import on_clusters
from tests.probes import status
from tests.support import MiB

GiB = 2**30
H100 = 3.35e12
POOL = 68 * GiB


def advice(*runs, bandwidth=H100, pool=POOL):
    """Each run is a count of tasks, their seconds, and the sizes of their inputs and result."""
    advisor = ChunkAdvisor(bandwidth)
    for count, seconds, sizes in runs:
        for _ in range(count):
            advisor.record(seconds, sizes)
    return advisor.advice(pool)


DEFAULT = 400, 0.0005, [128 * MiB] * 2
TREE = 130, 0.0002, [8] * 5


def test_dasks_default_chunks_on_a_fast_card_get_the_advice():
    assert advice(DEFAULT) == {"chunk_bytes": 128 * MiB, "advised_bytes": GiB, "cost_ratio": 19}


def test_a_reductions_small_tasks_do_not_hide_the_size_of_the_chunks():
    assert advice(DEFAULT, TREE)["chunk_bytes"] == pytest.approx(128 * MiB)


def test_the_advised_chunks_fit_the_pool():
    assert advice(DEFAULT, pool=8 * GiB)["advised_bytes"] == 512 * MiB


@pytest.mark.parametrize(
    ("runs", "options"),
    [
        ([(400, 0.001, [GiB] * 2), TREE], {}),
        ([(400, 0.05, [128 * MiB] * 2), TREE], {}),
        ([(20, *DEFAULT[1:])], {}),
        ([(400, 0.0005, [0])], {}),
        ([DEFAULT, (1000, 0.001, [GiB] * 2)], {}),
        ([DEFAULT], {"bandwidth": 3e11}),
        ([DEFAULT], {"bandwidth": None}),
        ([DEFAULT], {"pool": 2 * GiB}),
    ],
    ids=[
        "large chunks",
        "long kernels",
        "few tasks",
        "host data",
        "it was followed",
        "a slow card",
        "no GPU",
        "a small pool",
    ],
)
def test_there_is_none_where_larger_chunks_would_not_help(runs, options):
    assert advice(*runs, **options) is None


@pytest.mark.parametrize("mib", [1, 16, 128])
def test_dasks_setting_is_not_offered_where_its_default_is_large_enough(mib):
    assert "dask.config.set" not in set_chunks(mib * MiB)
    assert "128" not in set_chunks(mib * MiB)


def test_tiny_chunks_in_a_tiny_pool_are_charged():
    tasks = SmallTasks("host")
    assert [tasks.judge(0.0005, 800, 8 * MiB) for _ in range(100)][-1]


@on_clusters("simulated", n_workers=1)
def test_the_report_names_the_setting_and_the_size_once(client):
    quiet = status(client)
    assert quiet["chunk_advice"] is None and "chunk" not in str(Report({"a": quiet}))
    advised = quiet | {"chunk_advice": advice(DEFAULT)}
    (note,) = (
        line for line in str(Report({"a": advised, "b": advised})).splitlines() if "chunk" in line
    )
    assert "128.00 MiB" in note and "19 times its kernel" in note
    assert 'dask.config.set({"array.chunk-size": "1024 MiB"})' in note


@pytest.mark.parametrize(
    ("backend", "chunk", "seconds", "is_small"),
    [
        ("cuda", 128 * MiB, 0.0005, True),
        ("cuda", GiB, 0.0005, False),
        ("host", MiB, 0.0005, True),
        ("host", MiB, 0.05, False),
        ("host", 16 * MiB, 0.002, False),
    ],
)
def test_only_a_long_row_of_small_quick_tasks_is_charged(backend, chunk, seconds, is_small):
    tasks = SmallTasks(backend)
    # Each chunk's task is followed by some that merge its partial result.
    found = [tasks.judge(seconds, size, POOL) for size in [chunk, 8, 8, 8] * 50]
    assert not any(found[:99])
    assert set(found[99:]) == {is_small}
