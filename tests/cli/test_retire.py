"""The preStop hook, beside a scheduler that cannot run this release's functions."""

import asyncio
import pickle

import click
import pytest

from dask_devbuf._cli import lifecycle

#: Each turns the hook's pickled function into what it amounts to on such a scheduler.
SCHEDULERS = {
    "lacks the package": lambda function: function.replace(b"dask_devbuf", b"dask_absent"),
    "lacks the module": lambda function: function.replace(b"handover", b"handback"),
    "takes other arguments": lambda function: pickle.dumps(divmod),
    "runs no functions": None,
}


@pytest.fixture(params=SCHEDULERS)
def retire(request, bare, monkeypatch):
    scheduler, change = bare.cluster.scheduler, SCHEDULERS[request.param]

    def run_function(comm, function, **message):
        if b"handover" in function:
            function = change(function)
        return scheduler.run_function(comm, function, **message)

    if change:
        monkeypatch.setitem(scheduler.handlers, "run_function", run_function)
    else:
        monkeypatch.setattr(scheduler, "blocked_handlers", ["run_function"])
    return lambda worker: asyncio.run(
        lifecycle.perform(lifecycle.retire, scheduler.address, [worker], 30)
    )


def test_dask_still_hands_the_data_over_and_a_failure_is_still_explained(bare, retire, capsys):
    first, last = bare.nthreads()
    scattered = bare.scatter(123, workers=[first])
    retire(first)
    assert "could not run copy_ahead" in capsys.readouterr().err
    assert list(bare.nthreads()) == [last]
    assert scattered.result() == 123

    with pytest.raises(click.ClickException, match=r"no other worker can take .* cannot say what"):
        retire(last)
    assert scattered.result() == 123
