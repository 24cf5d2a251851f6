"""Processes that are killed, with all their children, when their time is up."""

from __future__ import annotations

import os
import resource
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from benchmarks.harness import ROOT

POLL_SECONDS = 0.05
#: How long a job whose time is up has to print where its threads are.
TRACEBACK_SECONDS = 1.0
NO_TIME = "out of time"


class Job:
    """Runs *command* until the monotonic clock reaches `deadline`."""

    def __init__(
        self,
        command: Sequence[str],
        log: Path,
        deadline: float,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.deadline = deadline
        self.log = log
        talkative = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
        # An abort would otherwise dump gigabytes of pinned memory. Children inherit this.
        resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
        with log.open("w") as output:
            self._process = subprocess.Popen(
                command,
                cwd=ROOT,
                env={**os.environ, **talkative, **(environment or {})},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self._ended = False
        #: None until it has ended by itself.
        self.exit_code: int | None = None

    def running(self) -> bool:
        if not self._ended:
            self.exit_code = self._process.poll()
            if self.exit_code is not None:
                self.kill()
            elif time.monotonic() >= self.deadline:
                with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(self._process.pid, signal.SIGABRT)
                    self._process.wait(TRACEBACK_SECONDS)
                self.kill()
        return not self._ended

    def wait(self) -> None:
        while self.running():
            time.sleep(POLL_SECONDS)

    def kill(self) -> None:
        if self._ended:
            return
        self._ended = True
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        # A process that is stuck in the driver may never end.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)

    def __enter__(self) -> Job:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.kill()
