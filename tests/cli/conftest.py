import socket

import dask
import pytest
from click.testing import CliRunner
from distributed import Client, LocalCluster

from dask_devbuf._cli import connection, devbuf
from tests.clusters import IN_PROCESS, NO_DASHBOARD, forking_workers

SMALL = {"n_workers": 2, "threads_per_worker": 1, **NO_DASHBOARD}


@pytest.fixture
def run():
    """Runs ``dask devbuf`` in this process."""
    return lambda *arguments: CliRunner().invoke(
        devbuf, list(map(str, arguments)), catch_exceptions=False
    )


@pytest.fixture(scope="package")
def client():
    """Two simulated devices, whose plugin comes from the preload as in the Helm chart."""
    config = {"devbuf.backend": "simulated", "devbuf.pool-limit": "64 MiB"}
    with forking_workers(), dask.config.set(config):
        cluster = LocalCluster(preload="dask_devbuf.preload", **SMALL)
    with cluster, Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture
def bare():
    """Two workers in this process, without the plugin."""
    with (
        LocalCluster(**IN_PROCESS, **SMALL) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(params=["refuses", "is silent"])
def dead_address(request, monkeypatch):
    monkeypatch.setattr(connection, "CONNECT_SECONDS", 0.3)
    monkeypatch.setattr(connection, "HANDSHAKE_SECONDS", 0.3)
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        if request.param == "is silent":
            held.listen()
        yield f"tcp://127.0.0.1:{held.getsockname()[1]}"
