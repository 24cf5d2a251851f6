import pytest

from dask_devbuf._timesheet import MOST_NAMES, Cause, Cost, Timesheet
from dask_devbuf._worker.memory.dasks_disk import DasksDisk
from dask_devbuf._worker.timing.recent import Recent

WAITING, SPILLING, STAGED = Cost(Cause.WAITING), Cost(Cause.SPILLING), Cost(Cause.STAGED)


class Time:
    now = 100.0

    def __call__(self):
        return self.now


@pytest.fixture
def time():
    return Time()


@pytest.fixture
def sheet(time):
    return Timesheet(time)


def test_a_second_is_divided_among_the_tasks_and_counts_while_they_run(sheet, time):
    time.now += 50
    clocks = [sheet.task() for _ in range(4)]
    clocks[0].interrupt(WAITING)
    time.now += 8
    assert sheet.read() == (8, {WAITING: 2})
    for clock in clocks[1:]:
        clock.stop()
    time.now += 1
    assert sheet.read() == (9, {WAITING: 3})


def test_a_fetch_costs_nothing_behind_a_task(sheet, time):
    task = sheet.task()
    sheet.fetch().begin_step(STAGED)
    time.now += 5
    task.stop()
    time.now += 2
    assert sheet.read() == (7, {STAGED: 2})


def test_only_the_latest_interruption_is_charged_in_whatever_order_they_end(sheet, time):
    step, clock = Cost(Cause.UNFUSED, "f"), sheet.task()
    clock.begin_step(step)
    changes = (clock.interrupt, SPILLING), (clock.interrupt, WAITING), (clock.resume, SPILLING)
    for change, cost in (*changes, (clock.resume, WAITING)):
        change(cost)
        time.now += 1
    assert sheet.read() == (4, {SPILLING: 1, WAITING: 2, step: 1})


def test_a_cause_at_the_end_gets_only_the_tasks_own_ordinary_time(sheet, time):
    clock, _other = sheet.task(), sheet.task()
    time.now += 4
    clock.interrupt(WAITING)
    time.now += 2
    clock.stop(Cost(Cause.SMALL_CHUNKS))
    assert sheet.read() == (6, {WAITING: 1, Cost(Cause.SMALL_CHUNKS): 2})


def test_a_seceded_task_counts_only_while_it_is_interrupted(sheet, time):
    clock = sheet.task()
    clock.set_aside()
    time.now += 60
    clock.interrupt(WAITING)
    time.now += 1
    clock.resume(WAITING)
    sheet.fetch().begin_step(STAGED)
    time.now += 2
    assert sheet.read() == (3, {WAITING: 1, STAGED: 2})


@pytest.mark.parametrize(
    ("busy", "charged", "expected"),
    [(0, 0, (6, 6)), (3, 0, (8, 6)), (10, 0, (8, 0)), (10, 7, (3, 0))],
)
def test_dasks_time_on_its_disk_never_makes_a_second_count_twice(time, busy, charged, expected):
    totals = {("disk-write", "seconds"): 100.0}
    disk = DasksDisk(totals, time)
    time.now += 10
    totals |= {("disk-write", "seconds"): 106.0, ("disk-read", "seconds"): 2.0}
    disk.update(busy, charged)
    assert (disk.seconds, disk.busy_seconds) == expected


def test_a_stopped_clock_stays_stopped(sheet, time):
    clock = sheet.task()
    clock.interrupt(WAITING)
    clock.stop()
    clock.resume(WAITING)
    clock.begin_step(STAGED)
    time.now += 9
    assert sheet.read() == (0, {WAITING: 0})


def test_names_are_bounded_and_no_time_is_lost(sheet, time):
    clock = sheet.task()
    for number in range(3 * MOST_NAMES):
        clock.begin_step(Cost(Cause.UNFUSED, str(number)))
        time.now += 1
    busy, costs = sheet.read()
    assert len(costs) == MOST_NAMES + 1
    assert sum(costs.values()) == busy


def test_recent_gains_count_from_zero_and_fall_out_of_the_period(time):
    recent = Recent(10, time)

    def after(seconds, total):
        time.now += seconds
        return recent.gains({"sent": total})["sent"]

    assert [after(1, 500), after(4, 600), after(6, 600), after(4, 600)] == [500, 600, 100, 0]
    # With no reading for longer than the period, the gain is spread over the gap.
    assert after(40, 1000) == 100


def test_frequent_readings_are_not_all_kept(time):
    recent = Recent(1, time)
    for total in range(10_000):
        time.now += 0.001
        gain = recent.gains({"sent": total})["sent"]
    assert gain == pytest.approx(1000)
    assert len(recent._readings) < 8
