from pathlib import Path

from tests import shares

ROOT = Path(__file__).parent.parent


def test_every_path_that_the_shares_name_exists():
    paths = (*shares.PINNED_ONLY, *shares.NEWEST_ONLY)
    assert [path for path in paths if not any(ROOT.glob(f"{path}*"))] == []
