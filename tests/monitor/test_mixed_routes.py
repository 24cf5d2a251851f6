"""A cluster over UCX in which some workers are direct and one is staged."""

import pytest
from distributed import wait

import dask_devbuf as db
from dask_devbuf._monitor.overview import Overview
from tests.clusters import cluster_client
from tests.monitor.browser import chromium
from tests.probes import ask, run, sent, status
from tests.support import MiB, eventually
from tests.tasks import make, matches

pytestmark = [pytest.mark.slow, pytest.mark.ucx]


async def stage(dask_worker):
    plugin = db.DevbufPlugin(backend="simulated", pool_limit="256 MiB", route="staged")
    await dask_worker.plugin_add(plugin, "devbuf", catch_errors=False)


def test_each_transfer_is_shown_by_the_route_that_it_took(tmp_path):
    with (
        chromium(tmp_path) as page,
        cluster_client("simulated", n_workers=3, protocol="ucx", scheduler_kwargs={}) as client,
    ):
        ask(client, stage, on=2)
        page.open(client.dashboard_link.removesuffix("/status"))

        def send(mib, sender, receiver):
            array = run(client, make, 0, mib, on=sender)
            assert run(client, matches, array, 0, mib, on=receiver).result()

        def colours():
            return page.each(
                '[data-label="sent"]', "e => [...e.querySelectorAll('i')].map(i => i.className)"
            )

        send(8, 0, 1)
        assert eventually(lambda: colours() == [["direct"], [], []])
        assert page.boxes("polygon.staged") == []
        assert status(client, 1)["cost_seconds"]["staged"] == 0

        send(4, 0, 2)
        send(2, 2, 1)
        assert sent(client) == 14 * MiB
        assert [status(client, name)["sent"] for name in range(3)] == [
            {"direct": 8 * MiB, "staged": 4 * MiB},
            {"direct": 0, "staged": 0},
            {"direct": 0, "staged": 2 * MiB},
        ]
        assert eventually(lambda: colours() == [["direct", "staged"], [], ["staged"]])
        assert "2 on the direct route, 1 on the staged route" in page.texts(".facts li")

        def verdict():
            buffer = run(client, db.DeviceBuffer, 64 * MiB, on=0)
            wait(run(client, lambda same: same, buffer, on=2))
            return Overview(list(db.report(client).to_dict().values()), any_silent=False).verdict

        advice = "staged on 1 worker (route='staged' was asked for)"
        assert advice in eventually(verdict, 60).fix
        assert eventually(lambda: advice in "".join(page.texts(".banner")))
        assert page.errors == []
