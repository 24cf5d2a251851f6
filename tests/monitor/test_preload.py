"""How the page comes to be on a scheduler's dashboard."""

import json
import os
import re
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import contextmanager

import pytest
from distributed import Client, Worker

import dask_devbuf as db
from tests.monitor.browser import PAGE, chromium
from tests.support import eventually

pytestmark = pytest.mark.slow


def get(url):
    with urllib.request.urlopen(url, timeout=30) as response:
        return response.read().decode()


def test_page_is_in_the_menu_and_in_the_list_for_jupyterlab():
    pytest.importorskip("bokeh")
    with db.local_cluster(backend="host", n_workers=0, dashboard_address="127.0.0.1:0") as cluster:
        base = cluster.dashboard_link.removesuffix("/status")
        assert "Dask: Devbuf" in get(base + PAGE)
        assert PAGE in json.loads(get(f"{base}/individual-plots.json")).values()
        assert re.findall(rf'href="{PAGE[1:]}"[^>]*>\s*(\w+)', get(f"{base}/status")) == ["Devbuf"]


@contextmanager
def scheduler_command(folder, *arguments, hide=()):
    """``dask scheduler`` with the preload, in a Python that lacks the modules to *hide*."""
    file = folder / "scheduler.json"
    program = f"import sys; sys.modules.update(dict.fromkeys({hide!r})); "
    program += "from dask.__main__ import main; main()"
    command = [sys.executable, "-c", program, "scheduler", "--preload", "dask_devbuf.preload"]
    command += ["--host=127.0.0.1", "--port=0", "--dashboard-address=127.0.0.1:0"]
    with subprocess.Popen([*command, f"--scheduler-file={file}", *arguments]) as process:
        try:
            assert eventually(lambda: file.exists() and file.read_text().endswith("}"), 60)
            info = json.loads(file.read_text())
            with Client(info["address"], set_as_default=False) as client:
                yield client, f"http://127.0.0.1:{info['services']['dashboard']}"
        finally:
            process.terminate()


async def start_worker(scheduler):
    quiet = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    return await Worker(scheduler, name="late", plugins=[db.DevbufPlugin(backend="host")], **quiet)


def test_scheduler_preload_serves_the_page_under_a_prefix(tmp_path):
    with (
        chromium(tmp_path / "profile") as browser,
        scheduler_command(tmp_path, "--dashboard-prefix=/team/a") as (client, base),
    ):
        assert PAGE[1:] in get(f"{base}/team/a/status")
        browser.open(f"{base}/team/a")
        assert browser.texts(".facts li") == ["The cluster has no workers."]
        worker = client.sync(start_worker, client.scheduler.address)
        try:
            assert eventually(lambda: browser.texts(".name") == ["late"])
        finally:
            client.sync(worker.close)
        assert browser.errors == []


def test_scheduler_preload_needs_neither_bokeh_nor_prometheus(tmp_path):
    with scheduler_command(tmp_path, hide=("bokeh", "prometheus_client")) as (client, base):
        assert db.report(client).to_dict() == {}
        assert get(f"{base}/health") == "ok"
        with pytest.raises(urllib.error.HTTPError, match="404"):
            get(base + PAGE)


def test_worker_preload_does_not_import_bokeh():
    program = """
import asyncio, sys
from distributed import Scheduler, Worker

async def main():
    quiet = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    async with (
        Scheduler(port=0, **quiet) as scheduler,
        Worker(scheduler.address, preload=["dask_devbuf.preload"], **quiet) as worker,
    ):
        print("devbuf" in worker.plugins, "bokeh.models" in sys.modules)

asyncio.run(main())
"""
    environment = {**os.environ, "DASK_DEVBUF__BACKEND": "host"}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, timeout=60)
    assert output.split() == [b"True", b"False"]


def test_dashboard_starts_once_and_has_the_page_after_a_scheduler_without_one(monkeypatch):
    dashboard = pytest.importorskip("distributed.dashboard.scheduler", exc_type=ImportError)
    connect, started = dashboard.connect, []
    monkeypatch.setattr(dashboard, "connect", lambda *a, **k: started.append(connect(*a, **k)))
    monkeypatch.delitem(dashboard.applications, PAGE, raising=False)
    options = {"backend": "host", "n_workers": 0, "dashboard_address": "127.0.0.1:0"}
    db.local_cluster(scheduler_kwargs={"dashboard": False}, **options).close()
    with db.local_cluster(**options) as cluster:
        assert "Dask: Devbuf" in get(cluster.dashboard_link.replace("/status", PAGE))
    assert len(started) == 1
