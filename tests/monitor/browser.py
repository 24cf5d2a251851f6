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
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{found}.map({function})") or []

    def texts(self, selector):
        return [" ".join(text.split()) for text in self.each(selector, "e => e.textContent")]

    def boxes(self, selector):
        return self.each(selector, "e => e.getBoundingClientRect().toJSON()")

    def drag(self, selector, start, end):
        """Select from *start* to *end* in the last text of an element, with the mouse."""
        (points,) = self.each(
            selector,
            f"""e => [{start}, {end}].map(offset => {{
                const range = new Range(), text = e.lastChild
                range.setStart(text, offset < 0 ? text.length + offset + 1 : offset)
                const box = range.getClientRects()[0]
                return {{x: box.x, y: box.y + box.height / 2}}
            }})""",
        )
        events = (
            ("mousePressed", points[0]),
            ("mouseMoved", points[1]),
            ("mouseReleased", points[1]),
        )
        for kind, point in events:
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **point)

    def copy(self):
        """Press Ctrl+C, and give what that pastes."""
        self.call("Input.dispatchKeyEvent", type="keyDown", commands=["copy"])
        self.evaluate("document.onpaste = e => pasted = e.clipboardData.getData('text')")
        self.call("Input.dispatchKeyEvent", type="keyDown", commands=["paste"])
        return self.evaluate("pasted")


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
