"""What the page and the report say of clusters that are made from a recorded heartbeat."""

import html
import re

import pytest
from distributed.core import Status

from dask_devbuf._monitor.history import History
from dask_devbuf._monitor.overview import Overview
from dask_devbuf._monitor.report import Report
from dask_devbuf._monitor.silence import REMEDY
from dask_devbuf._monitor.words import short_names
from tests.monitor.recorded import OLD_BEAT, beat, heard, slowed, worker
from tests.support import MiB

page = pytest.importorskip("dask_devbuf._monitor.page", exc_type=ImportError)


def markup(*workers, **options):
    return page.render(heard(*workers, **options), History(), 0.0)


def words(*workers, **options):
    """The text of each part of the page."""
    return {
        part: " ".join(html.unescape(re.sub("<[^>]*>", " ", text)).split())
        for part, text in markup(*workers, **options).items()
    }


def report(*beats):
    return str(Report(dict(enumerate(beats))))


def verdict(*beats, any_silent=False):
    return Overview(beats, any_silent=any_silent).verdict


def test_no_workers_is_not_taken_for_no_plugin():
    assert words()["summary"] == "The cluster has no workers."
    bare = worker(None, name="bare")
    assert words(bare)["summary"] == "No worker has the dask-devbuf plugin."
    assert words(bare, beat(0))["summary"].endswith("1 without the plugin")
    starting = worker(None, age=60, name="new", status=Status.init)
    assert words(starting)["summary"] == "1 worker starting"
    assert words(bare, plugins=["devbuf"])["summary"] == "1 worker starting"
    failed = worker(None, name="failed", status=Status.paused)
    assert "No worker has" in words(failed, plugins=["devbuf"])["summary"]


def test_what_was_sent_is_added_up_by_route():
    beats = beat(0, sent__direct=MiB, sent__staged=MiB), beat(1, sent__direct=2 * MiB)
    for text in (words(*beats)["summary"], report(*beats)):
        assert "3.00 MiB direct, 1.00 MiB staged" in text


def test_the_parts_of_what_is_spilled_add_up_to_it():
    places = {"pinned": MiB, "host": 2 * MiB, "disk": 4 * MiB}
    assert "7.00 MiB 1.00 MiB 2.00 MiB 4.00 MiB" in words(beat(0, spilled_now=places))["workers"]


def test_long_names_keep_the_part_in_which_they_differ():
    names = [f"{'cluster-' * 4}{zone}{'-worker' * 6}" for zone in ("east", "west")]
    beats = [beat(name, paused=True, reruns={name: 1}) for name in names]
    shown = words(*beats)
    lines = report(*beats).splitlines()
    for text in (shown["workers"], shown["summary"], "".join(lines[1:3]), lines[3], lines[5]):
        assert "east" in text and "west" in text and names[0] not in text


def test_no_two_names_are_shortened_alike():
    names = [f"{'x' * 20}{a}{'x' * 40}{b}{'x' * 40}" for a in "ab" for b in "ab"]
    names += ["y" * 60, "y" * 61, "short"]
    assert len(set(short_names(names).values())) == len(names)


@pytest.mark.parametrize("count", [12, 100])
def test_a_shared_pool_counts_once(count):
    shared = {"pool_id": "one", "pool_workers": count, "pool__in_use": 16 * MiB}
    beats = [beat(n, **shared, memory__zero_copy=MiB, sent__direct=MiB) for n in range(count)]
    shown = words(*beats)
    assert "16.00 MiB of 64.00 MiB in use 1.00 MiB pinned" in shown["summary"]
    assert shown["workers"].count("of 64.00 MiB") == report(*beats).count("64.00 MiB") == 1
    assert Overview(beats, any_silent=False).total["sent"]["direct"] == count * MiB


def test_a_silent_worker_keeps_its_levels_with_their_age_and_loses_the_rest():
    busy = {"rates__staged": 9 * MiB, "waiting__tasks": {"fit": 1}, "pool__in_use": MiB}
    stuck = slowed("frozen", "waiting", 30.0, **busy)
    assert "staged 9.00 MiB/s" in words(stuck)["charts"]
    shown = words(worker(stuck, age=41), beat("well"))
    assert "frozen is silent for 41 s 1.00 MiB of 64.00 MiB" in shown["workers"]
    assert "Silent: worker frozen (tcp://frozen:1, pid 4321) for 41 s" in shown["verdict"]
    assert REMEDY in shown["verdict"]
    assert "MiB/s" not in shown["charts"]
    assert "fit" not in shown["summary"] and "Waiting" not in shown["verdict"]


def test_a_late_heartbeat_ends_the_rates_before_it_is_called_silence():
    shown = words(worker(beat(0, rates__direct=MiB), age=2))
    assert "MiB/s" not in shown["charts"] and not shown["verdict"]


def test_silence_allows_for_slower_heartbeats_and_for_a_stalled_scheduler():
    assert heard(worker(beat(0), age=8)).silent
    assert not heard(worker(beat(0), age=8), stalled=8).silent
    assert not heard(*[worker(beat(0), age=8)] * 512).silent


def test_a_route_that_carried_nothing_gets_no_colour():
    parts = markup(beat(0, sent__direct=MiB, rates__direct=MiB))
    drawn = re.findall(r'<(?:i|polygon) class="(\w+)" (?:style|points)', "".join(parts.values()))
    assert drawn == ["direct", "direct"]


@pytest.mark.parametrize("plugins", [[], ["devbuf"]], ids=["preloaded", "registered"])
def test_a_worker_on_an_older_release_counts_as_one_without_the_plugin(plugins):
    old = worker(OLD_BEAT, name="old")
    assert words(old, plugins=plugins)["summary"] == "No worker has the dask-devbuf plugin."
    shown = words(old, slowed("new", "spilling", 20.0), plugins=plugins)
    assert shown["summary"].endswith("1 without the plugin") and "old" not in shown["workers"]
    assert shown["verdict"].startswith("Spilling took 67%")


def test_a_status_that_lacks_any_one_key_breaks_neither_the_page_nor_the_report():
    whole = slowed("a", "spilling", 20.0, spill__to_host=MiB, kernels__tasks=1)
    for missing in whole:
        status = {key: value for key, value in whole.items() if key != missing}
        is_shown = "Spilling took" in words(worker(status, name="a"))["verdict"]
        assert is_shown == ("does not have the plugin" not in report(status)), missing


def test_of_512_workers_the_worst_are_named_and_the_others_summed():
    beats = [beat(f"w{n}", pool__in_use=MiB, sent__staged=MiB) for n in range(509)]
    beats.insert(300, beat("spiller", spilled_now__disk=5 * MiB))
    beats.insert(400, slowed("slow", "waiting", 9.0))
    shown = words(*beats, worker(beat("gone"), age=90))["workers"]
    assert re.findall("gone|slow|spiller", shown) == ["gone", "slow", "spiller"]
    assert shown.endswith(
        "502 others 502.00 MiB of 31.38 GiB 0 B 0 B 0 B 0 B 0 B 0 B 0 B 0 B/s 0 502.00 MiB"
    )
    lines = report(*beats).splitlines()
    assert len(lines) < 40
    assert [line.split()[0] for line in lines[1:3]] == ["slow", "spiller"]
    assert lines[11].startswith("501 others")


def test_many_absent_workers_take_a_few_lines_of_the_report():
    answers = {f"s{n}": TimeoutError() for n in range(300)} | dict.fromkeys("abcdefgh")
    lines = str(Report(answers)).splitlines()
    assert len(lines) == 12
    assert lines[5].startswith("295 more workers did not answer. Such a worker is stopped")
    assert lines[11] == "3 more workers do not have the plugin"


def test_a_paused_worker_is_named():
    beats = beat("a"), beat("b", paused=True)
    for text in (words(*beats)["summary"], report(*beats)):
        assert (
            "Dask has paused worker b, as it does when a process is near its memory_limit" in text
        )


def test_the_oldest_task_is_named_once_it_is_long():
    def running(name, seconds):
        return beat(name, longest_task={"prefix": f"fit_{name}", "seconds": seconds})

    beats = running("a", 6.0), running("b", 540.0), beat("c")
    for text in (words(*beats)["summary"], report(*beats)):
        assert "the oldest task, fit_b on worker b, has run for 9 min" in text
    assert "oldest" not in report(running("a", 4.0))


def test_the_verdict_is_the_costliest_cause_in_the_same_words_everywhere():
    beats = slowed("a", "spilling", 16.0), slowed("b", "waiting", 24.0)
    said = words(*beats)["verdict"]
    assert said.startswith("Waiting for memory took 40% of the workers' busy time in the last 30 s")
    assert "most of it on worker b" in said
    assert report(*beats).splitlines()[3] == said


@pytest.mark.parametrize(
    ("count", "seconds", "busy"),
    [(1, 0.0, 0.0), (1, 7.0, 30.0), (1, 0.9, 0.9), (512, 0.5, 1.0)],
    ids=["idle", "a small share", "a short job", "a short job on many workers"],
)
def test_there_is_no_verdict_for_a_cost_that_does_not_matter(count, seconds, busy):
    assert verdict(*[slowed(0, "spilling", seconds, busy)] * count) is None


def test_a_fetch_from_a_silent_worker_is_not_blamed_on_its_route():
    fetching = slowed(0, "staged", 30.0)
    assert verdict(fetching).cause == "staged"
    assert verdict(fetching, any_silent=True) is None


@pytest.mark.parametrize(
    ("cause", "name", "changes", "advice"),
    [
        ("spilling", "dask", {"spill__to_host": MiB}, "memory_limit"),
        ("spilling", "", {}, "pool_limit"),
        ("staged", "full", {"route": "direct"}, "had no room"),
        ("staged", "sender", {"route": "direct"}, "spilled or staged on its sender"),
        ("unfused", "dtype float16", {}, "astype('float32')"),
        ("unfused", "dtype >f8", {}, "byte order"),
        ("unfused", "elementwise: dtype datetime64", {}, "page on kernels"),
        ("unfused", "stencil: branching on the data", {}, "numpy.where"),
        ("unfused", "stencil: it draws random numbers", {}, "Draw them beforehand"),
        ("unfused", "elementwise: np.seterr", {}, "leave them as warnings"),
        ("unfused", "elementwise: failed to compile: KeyError", {}, "logs"),
        ("unfused", "a product of floats", {}, "library's own speed"),
        ("waiting", "", {"pool_is_automatic": True}, "memory_limit"),
        ("spilling", "", {"pool_is_automatic": True, "backend": "cuda"}, "more GPU memory"),
        ("staged", "route", {"route_reason": "route='staged' was asked for"}, "Leave that option"),
        ("staged", "route", {}, "Start the cluster with that protocol"),
        ("staged", "route", {"route_reason": "a test transfer failed"}, "doctor"),
        ("small_chunks", "", {"pool__limit": 8 * MiB}, 'chunks="512 KiB"'),
        ("small_chunks", "", {"pool__limit": 2**36}, 'chunks="auto"'),
        ("unfused", "", {}, "too many reasons"),
        ("small_chunks", "", {"backend": "cuda", "pool__limit": 2**36}, '"1024 MiB"'),
    ],
)
def test_the_advice_fits_the_costliest_case(cause, name, changes, advice):
    costliest = {f"recent__costliest__{cause}": {name: 19.0, "another": 1.0}}
    assert advice in verdict(slowed(0, cause, 20.0, **costliest, **changes)).fix


def test_the_holders_of_a_shared_pool_are_those_that_the_waiting_worker_gives():
    waiting = {"waiting__tasks": {"fit": 1}, "waiting__holders": {"load": MiB}}
    shown = words(beat(0, pool_id="one"), beat(1, pool_id="one", **waiting))
    assert "fit (1). It is held by load (1.00 MiB)." in shown["summary"]


def test_the_chart_forgets_what_is_older_than_a_minute():
    history = History()
    history.add(0.0, {"direct": 3 * MiB})
    history.add(30.0, {"direct": MiB})
    assert history.chart(["direct"]) == (
        4 * MiB,
        {"direct": "50.0,100 50.0,25.0 100.0,75.0 100,100"},
    )
    history.add(91.0, {})
    assert history.chart(["direct"]).areas == {}
