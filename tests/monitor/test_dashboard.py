"""The live page, and the report's HTML, in a real browser."""

import json
import os
import re
import signal
from itertools import pairwise

import numpy as np
import pytest
from dask.utils import format_bytes, parse_bytes
from distributed import Event, wait

import dask_devbuf as db
import dask_devbuf.array as dba
from dask_devbuf._monitor.report import Report
from tests.clusters import cluster_client, forking_workers
from tests.monitor.browser import chromium
from tests.monitor.recorded import beat, heard, slowed, worker
from tests.probes import address, ask, drop_everything, run, status
from tests.support import MiB, count_task, eventually, values
from tests.tasks import hold, make, take

pytestmark = pytest.mark.slow

HOSTILE = "<img src=x onerror=pwned=1>$$x$$"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture(scope="module")
def cluster():
    options = {"n_workers": 1, "threads_per_worker": 2, "scheduler_kwargs": {}}
    with cluster_client("simulated", **options) as client:
        add_worker(client, HOSTILE)
        yield client


def add_worker(client, name):
    count = len(client.nthreads()) + 1
    client.cluster.worker_spec[name] = client.cluster.new_spec
    with forking_workers():
        client.cluster.scale(count)
        client.wait_for_workers(count)


@pytest.fixture
def client(cluster):
    cluster.register_plugin(db.DevbufPlugin(backend="simulated", pool_limit="64 MiB"))
    yield cluster
    drop_everything(cluster)


@pytest.fixture
def tab(browser):
    yield browser
    browser.resize(1280, 800)
    browser.evaluate("getSelection().empty(), scrollTo(0, 0)")
    assert browser.evaluate("[typeof pwned, typeof MathJax]") == ["undefined"] * 2
    assert browser.boxes("img") == browser.errors == []


@pytest.fixture
def page(tab, cluster):
    """The dashboard page, which is loaded only if no earlier test has left it open."""
    if not tab.texts(".facts li"):
        tab.open(cluster.dashboard_link.removesuffix("/status"))
    return tab


@pytest.fixture
def showing(page, monkeypatch):
    """Has the open page show other workers than the cluster's."""

    def show(*workers):
        found = heard(*workers)
        monkeypatch.setattr("dask_devbuf._monitor.dashboard.read_heartbeats", lambda *_: found)
        assert eventually(lambda: page.texts(".name")[-1:] == [workers[-1]["name"]])

    return show


def column(page, label):
    return page.texts(f'.row [data-label="{label}"]')


def traffic(page):
    """The present rate of the staged route, or None if the chart has none of it."""
    found = page.texts("#traffic .key:has(.staged)")
    return parse_bytes(found[0].removeprefix("staged").removesuffix("/s")) if found else None


def test_a_new_workers_first_transfer_is_in_the_traffic(tab, client):
    # A page that is loaded afresh has no earlier traffic in its chart.
    (page := tab).open(client.dashboard_link.removesuffix("/status"))
    add_worker(client, "late")
    sent = run(client, make, 0, 32, on="late")
    assert run(client, len, sent, on=0).result() == 4 * MiB
    assert eventually(lambda: traffic(page) == 0)
    # A rate is the mean of two seconds, so the peak is half way up the chart.
    assert page.texts("#traffic .axis")[0] == "0 to 32.00 MiB/s"
    assert page.each("#traffic polygon", "e => Math.min(...[...e.points].map(p => p.y))") == [50]
    assert column(page, "sent") == ["0 B", "0 B", "32.00 MiB"]
    client.cluster.worker_spec.pop("late")
    client.cluster.scale(2)
    assert eventually(lambda: page.texts(".name") == ["0", HOSTILE])


def test_open_page_follows_memory_and_traffic(page, client):
    x = dba.asarray(np.ones((1024, 512)), chunks=(128, 512)).persist()
    assert values(dba.rechunk(x, (1024, 64)).sum()) == x.size

    def agrees():
        workers = db.report(client).to_dict().values()
        pools = [f"{format_bytes(w['pool']['in_use'])} of 64.00 MiB" for w in workers]
        sent = [format_bytes(w["sent"]["staged"]) for w in workers]
        return [column(page, "pool"), column(page, "sent")] == [pools, sent]

    assert eventually(agrees)
    assert page.texts(".name") == ["0", HOSTILE]
    assert page.texts(".facts li")[:3] == [
        "2 workers, simulated backend",
        "2 on the staged route",
        "4.00 MiB of 128.00 MiB in use",
    ]


def test_it_shows_who_is_spilling_and_how_much_is_out_now(page, client):
    futures = [run(client, make, n, 8, on=0) for n in range(12)]
    wait(futures)
    assert eventually(lambda: [cell == "0 B/s" for cell in column(page, "spilling")] == [0, 1])
    assert eventually(lambda: column(page, "spilled now") == ["48.00 MiB", "0 B"])
    assert page.boxes("#spilling polygon.spill")
    del futures
    assert eventually(lambda: "0 B spilled now" in page.texts(".facts li"))
    assert status(client)["spill"]["to_host"] >= 48 * MiB


def test_a_stuck_job_gets_the_reports_verdict_and_its_holder_is_named(page, client):
    holder = run(client, hold, 48, holding := Event(), go := Event(), on=0)
    assert holding.wait(60)
    waiter = run(client, take, 32, on=0)

    def said(texts):
        return [re.sub(r"\d+%|\d+ s so", "", text) for text in texts]

    def agrees():
        shown = said(page.texts(".banner:not(.stale)"))
        return len(shown) == 2 and shown == said(str(db.report(client)).splitlines()[3:5])

    try:
        assert eventually(agrees)
        verdict, alert = page.texts(".banner:not(.stale)")
        assert column(page, "waiting") == ["1", "0"]
    finally:
        go.set()
    assert verdict.startswith("Waiting for memory took")
    assert alert.endswith("take (1). It is held by hold (48.00 MiB).")
    assert client.gather([holder, waiter]) == [True, 32 * MiB]


def test_a_stopped_worker_is_marked_and_its_traffic_ends(page, client):
    pid, sent = ask(client, os.getpid), run(client, make, 0, 16, on=0)
    at = address(client, 0)

    def is_sending():
        client.gather(sent, direct=True)
        return traffic(page)

    assert eventually(is_sending)
    os.kill(pid, signal.SIGSTOP)
    try:
        assert eventually(lambda: re.fullmatch(r"0 is silent for \d+ s", page.texts(".name")[0]))
        assert traffic(page) == 0
        assert f"({at}, pid {pid})" in page.texts(".alert")[0]
    finally:
        os.kill(pid, signal.SIGCONT)
    assert eventually(lambda: page.texts(".name")[0] == "0")


def test_open_page_follows_kernels_and_keeps_a_reason_as_text(page, client):
    reason = f"unknown step {HOSTILE}"
    client.run(count_task, reasons=[reason], compile_seconds=0.5)
    lines = ["ran a kernel", "2", "", reason, "2", ""]
    assert eventually(lambda: page.texts("#kernels .line > span") == lines)
    assert "2 kernels compiled in 1.00 s" in page.texts(".facts li")


def test_a_selected_remedy_is_copied_whatever_the_page_does_meanwhile(page, showing):
    showing(slowed("a", "spilling", 15.0))
    page.drag("[role=status]", 1, -1)
    remedy = page.copy()
    assert remedy.startswith("The results do not fit") and remedy.endswith("raise pool_limit.")

    showing(worker(beat("a"), age=41), slowed("b", "spilling", 24.0))
    assert page.texts("[role=status] strong")[0].startswith("Spilling took 80%")
    assert (page.copy(), page.boxes(".held")) == (remedy, [])

    showing(slowed("c", "waiting", 24.0))
    assert [text.split()[0] for text in page.texts("[role=status]")] == ["Waiting", "Spilling"]
    assert page.copy() == remedy and page.boxes(".held")

    page.evaluate("getSelection().empty()")
    assert eventually(lambda: len(page.texts("[role=status]")) == 1 and not page.boxes(".held"))


def test_a_selected_figure_stays_while_its_row_moves_and_the_others_change(page, showing):
    def sized(names, mib):
        return [beat(n, outside_pool=mib * MiB, process_memory=mib * MiB) for n in names]

    showing(*sized("be", 1))
    page.drag('[data-key="worker b"] [data-label="process"]', 0, -1)
    showing(*sized("abd", 2))
    assert page.texts(".name") == list("abd")
    assert column(page, "process") == ["2.00 MiB", "1.00 MiB", "2.00 MiB"]
    assert column(page, "outside pool") == ["2.00 MiB"] * 3
    assert page.copy() == "1.00 MiB"


def test_a_refresh_keeps_the_scroll_position_and_the_element_under_the_pointer(page, showing):
    page.resize(600, 400)
    showing(*troubled(8))
    page.evaluate("scrollTo(0, 300), pointed = document.querySelector('.name')")
    showing(*troubled(9))
    assert page.evaluate("[scrollY, pointed.isConnected]") == [300, True]


def test_equal_flows_do_not_hide_each_other(page, showing):
    showing(beat("both", rates__spill=MiB, rates__restore=MiB))
    out, back = page.boxes("#spilling svg")
    assert out["bottom"] <= back["top"]


def troubled(count):
    full = {"pool__in_use": 60 * MiB, "sent__direct": 999 * MiB, "spilled_now__disk": 999 * MiB}
    full |= {
        "rates__spill": 999 * MiB,
        "process_memory": 900 * MiB,
        "outside_pool": 900 * MiB,
        "spilled_now__pinned": 900 * MiB,
        "memory__zero_copy": 900 * MiB,
        "kernels__unfused": {"x" * 100: 1},
    }
    return [slowed(f"tcp://10.0.0.{n}:40123", "small_chunks", 20.0, **full) for n in range(count)]


@pytest.mark.parametrize("width", [400, 600, 1200, 1280])
def test_in_a_pane_the_bars_are_wide_and_nothing_leaves_the_screen(page, showing, width):
    page.resize(width, 700)
    showing(beat("a" * 200), *troubled(4))
    assert min(box["width"] for box in page.boxes('[data-label="pool"] .bar')) >= min(width / 3, 60)
    assert width > 600 or min(box["width"] for box in page.boxes(".row .bar")) > width / 3
    assert max(box["right"] for box in page.boxes("div, span, p, li, svg")) <= width


def test_the_names_of_32_workers_are_whole_and_apart(page, showing):
    showing(*(workers := troubled(32)))
    assert page.texts(".name") == [each["name"] for each in workers]
    boxes = page.boxes(".name")
    assert all(upper["bottom"] <= lower["top"] for upper, lower in pairwise(boxes))
    assert all(13 <= box["height"] < 26 for box in boxes)


def luminance(colour):
    channels = [float(part) for part in re.findall(r"[\d.]+", colour)]
    assert len(channels) == 3, f"{colour} is not opaque"
    return np.dot((np.array(channels) / 255) ** 2.2, [0.2126, 0.7152, 0.0722])


@pytest.mark.parametrize("scheme", ["dark", "light"])
def test_the_text_has_a_ground_of_its_own_whatever_the_frame(page, showing, scheme):
    page.call(
        "Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}]
    )
    showing(*troubled(2))
    (ground,) = page.each(".page", "e => getComputedStyle(e).backgroundColor")
    (box,) = page.boxes(".page")
    assert (box["left"], box["top"]) == (0, 0) and box["height"] >= 800 and box["width"] > 1260
    for ink in set(page.each("h2, li, span, .name, .figure", "e => getComputedStyle(e).color")):
        darker, lighter = sorted(map(luminance, (ink, ground)))
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5


def test_a_page_that_is_no_longer_refreshed_says_so(page, monkeypatch):
    def warning_shows_after(seconds):
        skip = f"e.getAnimations().forEach(a => a.currentTime += {seconds * 1000})"
        return page.each(".stale", f"e => ({skip}, getComputedStyle(e).visibility == 'visible')")

    assert warning_shows_after(0) == [False]
    with monkeypatch.context() as patch:
        patch.setattr("dask_devbuf._monitor.page.render", lambda *_: {})
        assert warning_shows_after(10) == [True]
    assert eventually(lambda: warning_shows_after(0) == [False])


def test_the_reports_html_keeps_names_as_text_and_stays_in_its_box(page):
    names = [HOSTILE, "n" * 200]
    markup = Report({name: slowed(name, "waiting", 20.0) for name in names} | {"x" * 200: None})
    page.evaluate(
        f"""box = document.createElement('div'); box.style.width = '500px'
        box.innerHTML = {json.dumps(markup._repr_html_())}; document.body.append(box)"""
    )
    cells = (
        "[...box.querySelector('table').rows].map(r => r.cells[0].title || r.cells[0].innerText)"
    )
    assert page.evaluate(cells) == ["worker", *names]
    assert page.evaluate("box.scrollWidth") == 500
    page.evaluate("box.remove()")
