"""The live page, and the report's HTML, in a real browser."""

import itertools
import json
import os
import re
import select
import shutil
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

import numpy as np
import pytest
from distributed import Client

import dask_devbuf as db
import dask_devbuf.array as dba
from dask_devbuf._monitor.kernel_counts import KernelCounts
from tests.support import MiB, count_task, eventually, need, values

pytestmark = pytest.mark.slow

PAGE = "/individual-devbuf"
HOSTILE = "<img src=x onerror=pwned=1>$$x$$"
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--remote-debugging-pipe",
    *["--no-sandbox"] * (os.geteuid() == 0),
]
#: Bokeh draws into shadow trees, which a query of the document does not enter.
ELEMENTS = """(function all(root) {
    const inside = e => e.shadowRoot ? all(e.shadowRoot) : []
    return [...root.querySelectorAll("*")].flatMap(e => [e, ...inside(e)])
})(document)"""
TEXTS = f"{ELEMENTS}.filter(e => !e.children.length).map(e => e.textContent)"
SOURCES = """[...window.Bokeh?.documents[0]?.all_models ?? []]
    .filter(m => m.type == "ColumnDataSource")
    .map(m => Object.fromEntries(Object.entries(m.data).map(([k, v]) => [k, [...v]])))"""


class Browser:
    """One tab of Chromium, driven through its DevTools pipe."""

    def __init__(self, process):
        self._process, self._ids, self._unread = process, itertools.count(), b""
        self._session, self.errors = {}, []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        self.call("Runtime.enable")
        size = {"width": 1200, "height": 640, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)

    def call(self, method, **params):
        request = {"id": next(self._ids), "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        self._process.stdin.flush()
        while (message := self._read()).get("id") != request["id"]:
            if message.get("method") == "Runtime.exceptionThrown":
                self.errors.append(message["params"])
        return message["result"]

    def _read(self):
        pipe = self._process.stdout.fileno()
        while b"\0" not in self._unread:
            assert select.select([pipe], [], [], 60)[0], "Chromium does not answer"
            more = os.read(pipe, MiB)
            assert more, "Chromium has exited"
            self._unread += more
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def evaluate(self, expression):
        result = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        return result["result"].get("value")

    def column(self, name, beside=None):
        """What the page's plots hold under *name*, in the source that has *beside* if given."""
        sources = self.evaluate(SOURCES) or ()
        return next((data[name] for data in sources if (beside or name) in data), [])


@contextmanager
def chromium(profile):
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    need("browser", None if program else "chromium is not on PATH")
    # Chromium reads commands on descriptor 3, and answers on 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", program, *FLAGS]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*command, f"--user-data-dir={profile}"], **pipes) as process:
        try:
            yield Browser(process)
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture(scope="module")
def client():
    pytest.importorskip("bokeh")
    options = {"backend": "simulated", "pool_limit": "64 MiB", "threads_per_worker": 1}
    with (
        db.local_cluster(n_workers=1, dashboard_address="127.0.0.1:0", **options) as cluster,
        Client(cluster) as client,
    ):
        cluster.worker_spec[HOSTILE] = cluster.new_spec
        cluster.scale(2)
        client.wait_for_workers(2)
        yield client


@pytest.fixture(scope="module")
def base(client):
    return client.dashboard_link.removesuffix("/status")


@pytest.fixture(scope="module")
def page(browser, base):
    browser.call("Page.navigate", url=base + PAGE)
    assert eventually(lambda: len(browser.column("limit")) == 2)
    return browser


def get(url):
    with urllib.request.urlopen(url, timeout=30) as response:
        return response.read().decode()


def test_page_is_in_the_menu_and_in_the_list_for_jupyterlab(base):
    assert "Dask: Devbuf" in get(base + PAGE)
    assert PAGE in json.loads(get(f"{base}/individual-plots.json")).values()
    assert re.findall(rf'href="{PAGE[1:]}"[^>]*>\s*(\w+)', get(f"{base}/status")) == ["Devbuf"]


def test_open_page_follows_memory_and_traffic(page, client):
    x = dba.asarray(np.ones((1024, 512)), chunks=(128, 512)).persist()
    assert values(dba.rechunk(x, (1024, 64)).sum()) == x.size

    def agrees():
        workers = db.report(client).to_dict().values()
        return page.column("in_use") == [w["pool"]["in_use"] for w in workers] and any(
            data.get("limit") and data["staged"] == [w["sent"]["staged"] for w in workers]
            for data in page.evaluate(SOURCES)
        )

    def peak_rate():
        return max(max(data["staged"]) for data in page.evaluate(SOURCES) if "time" in data)

    assert eventually(agrees)
    assert page.column("limit") == [64 * MiB] * 2
    assert sum(page.column("in_use")) >= x.nbytes
    assert eventually(lambda: peak_rate() > 0)
    assert any("2 workers, simulated backend" in text for text in page.evaluate(TEXTS))
    assert page.errors == []


def test_hostile_name_stays_text_in_the_tooltip(page):
    assert HOSTILE in page.column("name")
    heights = itertools.cycle(range(120, 320, 20))

    def hovered():
        page.call("Input.dispatchMouseEvent", type="mouseMoved", x=450, y=next(heights))
        time.sleep(0.05)
        return HOSTILE in page.evaluate(TEXTS)

    assert eventually(hovered)
    assert page.evaluate(f"{ELEMENTS}.filter(e => e.tagName == 'IMG').length") == 0
    assert page.evaluate("[typeof pwned, typeof MathJax]") == ["undefined"] * 2


def test_open_page_follows_kernels_and_keeps_a_reason_as_text(page, client):
    reason = f"unknown step {HOSTILE}"
    client.run(count_task, reasons=[reason], compile_seconds=0.5)
    counts = KernelCounts.total(db.report(client).to_dict().values())
    expected = [("ran a kernel", counts.tasks), *counts.reasons()]
    assert (reason, 2) in expected

    def drawn():
        return list(zip(page.column("text"), page.column("tasks"), strict=False))

    assert eventually(lambda: drawn() == expected)
    assert any(f"{counts.compiled} kernels compiled" in text for text in page.evaluate(TEXTS))
    plot = "[...Bokeh.index.all_views()].find(v => v.model.title?.text?.startsWith('Tasks'))"
    x, y = page.evaluate(
        f"""(v => [
            v.el.getBoundingClientRect().x + v.frame.x_scale.compute(1),
            v.el.getBoundingClientRect().y + v.frame.y_scale.compute(
                {json.dumps(page.column("label", beside="tasks")[expected.index((reason, 2))])}),
        ])({plot})"""
    )

    def hovered():
        page.call("Input.dispatchMouseEvent", type="mouseMoved", x=x, y=y)
        return reason in page.evaluate(TEXTS)

    assert eventually(hovered)
    assert page.evaluate("[typeof pwned, typeof MathJax]") == ["undefined"] * 2
    assert page.errors == []


def test_summary_takes_the_heartbeat_of_a_release_without_kernels():
    dashboard = pytest.importorskip("dask_devbuf._monitor.dashboard", exc_type=ImportError)
    older = dict.fromkeys(dashboard._SIZES, 0) | {"backend": "host", "route": "direct"}
    kernels = {"tasks": 9, "compiled": 1, "compile_seconds": 0.5, "unfused": {}}
    text = dashboard.summary([older, older | {"kernels": kernels}], absent=0)
    assert text.endswith("1 kernel compiled in 0.50 s")


def test_hostile_name_stays_text_in_the_reports_html(page, client):
    markup = json.dumps(db.report(client)._repr_html_())
    page.evaluate(f"box = document.createElement('div'); box.innerHTML = {markup}")
    cells = page.evaluate("[...box.querySelector('table').rows].map(r => r.cells[0].textContent)")
    assert cells == ["worker", "0", HOSTILE]
    assert page.evaluate("box.querySelectorAll('img').length") == 0


def test_page_counts_the_workers_without_the_plugin(client):
    from dask_devbuf._monitor.dashboard import Devbuf

    async def remove_plugin(dask_worker):
        await dask_worker.plugin_remove("devbuf")

    async def call(func, *args):
        return func(*args)

    # On the scheduler's loop, as in the server: Dask's pages switch a global of Bokeh's there.
    view = client.sync(call, Devbuf, client.cluster.scheduler)

    def summary():
        client.sync(call, view.update)
        return view.summary.text

    assert eventually(lambda: summary().startswith("2 workers"))
    first, second = client.nthreads()
    client.run(remove_plugin, workers=[first])
    assert eventually(lambda: summary().endswith("1 without the plugin"))
    client.run(remove_plugin, workers=[second])
    assert eventually(lambda: summary() == "No worker has the dask-devbuf plugin.")
    assert view.workers.data["label"] == []
    client.register_plugin(db.DevbufPlugin(backend="simulated", pool_limit="64 MiB"))


def test_labels_are_short_and_distinct():
    dashboard = pytest.importorskip("dask_devbuf._monitor.dashboard", exc_type=ImportError)
    labels = dashboard.labels(["0", "0", *(f"{'a' * 40}{n}{'z' * 40}" for n in range(2))])
    assert len(set(labels)) == 4
    assert max(map(len, labels)) < 32


def test_rates_survive_late_heartbeats_restarts_and_departures():
    dashboard = pytest.importorskip("dask_devbuf._monitor.dashboard", exc_type=ImportError)
    rates = dashboard.Rates()

    def direct(time, sent):
        return rates.update({"w": {"time": time, "direct": sent, "staged": 0}})["direct"]

    assert [direct(1, 900), direct(3, 1100), direct(3, 1100), direct(4, 0)] == [0, 100, 100, 0]
    assert direct(5, 50) == 50
    assert rates.update({}) == {"direct": 0, "staged": 0}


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


def test_scheduler_preload_serves_the_page_under_a_prefix(tmp_path):
    pytest.importorskip("bokeh")
    with scheduler_command(tmp_path, "--dashboard-prefix=/team/a") as (_, base):
        assert "Dask: Devbuf" in get(f"{base}/team/a{PAGE}")
        assert PAGE[1:] in get(f"{base}/team/a/status")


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
