"""Finding and running the programs that these tests need."""

import atexit
import contextlib
import itertools
import os
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PATH = os.pathsep.join([str(ROOT / ".tools" / "bin"), os.environ.get("PATH", os.defpath)])


def unavailable(reason):
    """Skip, or fail where DEVBUF_REQUIRE says that these tests must run."""
    if "kubernetes" in map(str.strip, os.environ.get("DEVBUF_REQUIRE", "").split(",")):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def require(*programs):
    if missing := [name for name in programs if not shutil.which(name, path=PATH)]:
        unavailable(f"needs {', '.join(missing)}: run .ci/kubernetes-tools")


def environment(kubeconfig=os.devnull):
    """Leave out HELM_* and the real kubeconfig, so that no test can reach a real cluster."""
    return {"PATH": PATH, "KUBECONFIG": str(kubeconfig)}


def run(*command, check=True, **options):
    command = [str(word) for word in command]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    if check:
        assert result.returncode == 0, f"{command}\n{result.stdout}\n{result.stderr}"
    return result


def free_ports(count):
    """Ports that nothing else will take before a program that starts later listens on them.

    They lie below the range from which the kernel serves ``bind`` to port 0 and ``connect``.
    """
    first_automatic = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    candidates = range(first_automatic - 1, 1023, -1)
    ports = list(itertools.islice(filter(_reserve, candidates), count))
    assert len(ports) == count, f"no free port is left below {first_automatic}"
    return ports


def _reserve(port):
    """Claim *port* against other test processes, by a name that lasts as long as this one."""
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(f"\0dask-devbuf-test-port-{port}")
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
    except OSError:
        claim.close()
        return False
    atexit.register(claim.close)
    return True


def wait_until(condition, what, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.1)
    return result


class Daemon:
    """A process with a log file, which takes its children with it when the block ends."""

    def __init__(self, command, log, **options):
        self.log = log
        # In a session of its own it would outlive a pytest that is killed.
        if setpriv := shutil.which("setpriv"):
            command = [setpriv, "--pdeathsig=KILL", *command]
        with log.open("w") as output:
            self.process = subprocess.Popen(
                command, stdout=output, stderr=output, start_new_session=True, **options
            )

    def wait_until(self, condition, what):
        def check():
            assert self.process.poll() is None, "the process has ended"
            return condition()

        try:
            wait_until(check, what)
        except AssertionError as error:
            error.add_note(self.log.read_text()[-5000:])
            raise

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
