"""Python processes that are killed, with all their children, when their time is up."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from benchmarks.harness import ROOT

POLL_SECONDS = 0.05


class Job:
    """Runs ``python *arguments`` until the monotonic clock reaches `deadline`."""

    def __init__(
        self,
        arguments: Sequence[str],
        log: Path,
        deadline: float,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.deadline = deadline
        self.log = log
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-u", *arguments],
                cwd=ROOT,
                env={**os.environ, **(environment or {})},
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
            if self.exit_code is not None or time.monotonic() >= self.deadline:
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
