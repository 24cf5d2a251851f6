"""A real browser, to look at the dashboard page with."""

import itertools
import json
import os
import select
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from tests.support import MiB, eventually, need

PAGE = "/individual-devbuf"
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


class Browser:
    """One tab of Chromium, driven through its DevTools pipe."""

    def __init__(self, process):
        self._process, self._ids, self._unread = process, itertools.count(), b""
        self._session, self.errors = {}, []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        self.call("Runtime.enable")
        self.resize(1280, 800)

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

    def resize(self, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)

    def open(self, dashboard):
        """Show our page of the dashboard that is at this URL."""
        self.call("Page.navigate", url="about:blank")
        self.call("Page.navigate", url=dashboard + PAGE)
        assert eventually(lambda: self.texts(".facts li"), 60)

    def each(self, selector, function):
        """What a JavaScript *function* gives for each element that matches."""
        found = f"{ELEMENTS}.filter(e => e.matches({json.dumps(selector)}))"
        return self.evaluate(f"{found}.map({function})") or []

    def texts(self, selector):
        return [" ".join(text.split()) for text in self.each(selector, "e => e.textContent")]

    def boxes(self, selector):
        return self.each(selector, "e => e.getBoundingClientRect().toJSON()")


@contextmanager
def chromium(profile):
    pytest.importorskip("bokeh")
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
