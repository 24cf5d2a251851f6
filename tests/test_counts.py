import pytest

from benchmarks.counts import OPERATIONS, count

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_larger_cluster_gives_no_worker_more_bytes_and_the_graph_stays_small(operation):
    small, large = (count(operation, 400, workers) for workers in (4, 200))
    assert large.peak_bytes <= small.peak_bytes
    assert 0 < large.moved / 200 < small.moved / 4
    assert large.tasks < 40 * 400


def test_on_a_small_cluster_a_rechunk_moves_only_what_changes_worker():
    assert count("rechunk", 400, 4).moved == pytest.approx(3 / 4)
