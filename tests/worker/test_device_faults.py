"""A kernel writes to an illegal address, after which its process cannot use the GPU."""

import os
import pickle
import subprocess
import sys
import time

import numpy as np
import pytest
from distributed import Event, wait

from tests.backends.stand_in import HERE
from tests.clusters import IN_PROCESS, cluster_client, on_clusters
from tests.probes import ask, run
from tests.support import eventually
from tests.worker.test_faults import PATIENT, both_are_back

NO_STEALING = {"distributed.scheduler.work-stealing": False}

pytestmark = [
    pytest.mark.gpu,
    on_clusters("cuda", threads_per_worker=2, config=PATIENT | NO_STEALING),
    pytest.mark.filterwarnings("ignore:dask-devbuf. worker . has had a GPU fault"),
]

WILD_WRITE = 'extern "C" __global__ void wild(int* at) { at[1ll << 44] = 1; }'


def fault():
    import cupy

    cupy.RawKernel(WILD_WRITE, "wild")((1,), (1,), (cupy.empty(1, "i4"),))


def filled(value):
    import cupy

    return cupy.asarray(np.full(2**16, value))


def last(array):
    return int(array[-1])


def prefer(worker, client, func, *args, **options):
    """A restarted worker has a new address, so a task that is bound to the old one never runs."""
    return run(client, func, *args, on=worker, allow_other_workers=True, **options)


def said(client):
    return [pickle.loads(event["message"]) for _, event in client.get_events("warn")]


def test_the_task_fails_with_that_error_and_the_rest_is_computed_again(client):
    results = [prefer(0, client, filled, value) for value in range(3)]
    wait(results)
    pid = ask(client, os.getpid)
    with pytest.raises(RuntimeError, match="cudaErrorIllegalAddress"):
        run(client, fault, on=0, key="culprit").result(timeout=60)
    assert client.gather([run(client, last, result) for result in results]) == [0, 1, 2]
    assert both_are_back(client)
    assert ask(client, os.getpid) != pid
    assert "in 'culprit': cudaErrorIllegalAddress" in said(client)[-1]
    assert "nanny restarts it" in said(client)[-1]


def bystander():
    """The first time, it is still running when the other task's kernel fails."""
    if not Event("started").is_set():
        Event("started").set()
        time.sleep(60)
    return last(filled(7))


def fault_beside_it():
    Event("started").wait()
    fault()


@on_clusters("cuda", n_workers=1, threads_per_worker=2, config=PATIENT)
def test_tasks_that_run_or_wait_beside_it_do_not_fail(client):
    def deaths_counted(keys, dask_scheduler):
        return [dask_scheduler.tasks[key].suspicious for key in keys]

    running = run(client, bystander, priority=2)
    culprit = run(client, fault_beside_it, priority=1)
    waiting = run(client, filled, 8)
    assert "cudaErrorIllegalAddress" in str(culprit.exception(timeout=90))
    assert running.result(timeout=90) == 7
    assert run(client, last, waiting).result(timeout=90) == 8
    assert client.run_on_scheduler(deaths_counted, [running.key, waiting.key]) == [0, 0]
    assert any("will run again one by one" in message for message in said(client))


def fault_outside_a_task():
    import cupy

    fault()
    with pytest.raises(RuntimeError):
        cupy.cuda.Device().synchronize()


@pytest.mark.parametrize(("holder", "reader"), [(0, 0), (0, 1), (1, 0)])
def test_whatever_next_meets_a_fault_that_no_task_caused_does_not_fail(client, holder, reader):
    result = prefer(holder, client, filled, 5)
    wait(result)
    pid = ask(client, os.getpid)
    ask(client, fault_outside_a_task)
    assert prefer(reader, client, last, result).result(timeout=90) == 5
    assert both_are_back(client)
    assert ask(client, os.getpid) != pid


def workers_in_the_users_process():
    with cluster_client("cuda", **IN_PROCESS) as client:
        print(repr(client.submit(fault).exception(timeout=60)))
        assert eventually(lambda: not client.nthreads())
        print(*said(client), sep="\n")
    print("The script goes on.")


def test_with_no_nanny_the_workers_close_and_say_why_and_the_process_lives():
    script = f"import {__name__} as scenarios; scenarios.workers_in_the_users_process()"
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=HERE.parents[2], capture_output=True, text=True, timeout=100)
    error, *messages, end = done.stdout.splitlines()
    assert "cudaErrorIllegalAddress" in error, done.stderr
    assert ["It has no nanny, so it closes" in message for message in messages] == [True] * 2
    assert (end, done.returncode) == ("The script goes on.", 0), done.stderr
