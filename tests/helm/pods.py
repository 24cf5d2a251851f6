"""Running rendered Pods as local processes.

Commands, variables, probes, hooks and Secrets are used as rendered. Only what a container would
get from its namespaces is substituted: mount paths become temporary directories, ports become
free ones, and every address becomes 127.0.0.1.
"""

import base64
import contextlib
import http.client
import os
import re
import sys
from pathlib import Path

from tests.helm.programs import Daemon, free_ports, run


class Pod:
    def __init__(self, name, spec, directory, secret=None, services=None):
        [self.container] = spec["containers"]
        self.name = name
        self.grace_seconds = spec.get("terminationGracePeriodSeconds", 30)
        self.directory = directory / name
        self.directory.mkdir()

        declared = self.container.get("ports", [])
        self.ports = dict(
            zip((p["name"] for p in declared), free_ports(len(declared)), strict=True)
        )
        self.local = {str(p["containerPort"]): str(self.ports[p["name"]]) for p in declared}
        self.local["0.0.0.0"] = "127.0.0.1"
        self.local.update(services or {})
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        for mount in self.container["volumeMounts"]:
            self.local[mount["mountPath"]] = self._mount(volumes[mount["name"]], secret)

        fields = {"metadata.name": name, "status.podIP": "127.0.0.1"}
        self.env = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.defpath])}
        for entry in self.container.get("env", []):
            if "valueFrom" in entry:
                self.env[entry["name"]] = fields[entry["valueFrom"]["fieldRef"]["fieldPath"]]
            else:
                self.env[entry["name"]] = self._localise(entry["value"])

    def _mount(self, volume, secret):
        path = self.directory / volume["name"]
        path.mkdir()
        if source := volume.get("secret"):
            assert source["secretName"] == secret["metadata"]["name"]
            for item in source["items"]:
                (path / item["path"]).write_bytes(base64.b64decode(secret["data"][item["key"]]))
        return str(path)

    def _localise(self, text):
        pattern = "|".join(map(re.escape, self.local))
        return re.sub(rf"(?<![\w.])({pattern})\b", lambda match: self.local[match[0]], text)

    @property
    def command(self):
        """The container's command. Kubernetes expands $(NAME) here, but not in probes or hooks."""
        return self.command_of(self.container)

    def command_of(self, container):
        return [
            re.sub(r"\$\((\w+)\)", lambda match: self.env[match[1]], self._localise(word))
            for word in container["command"]
        ]

    def start(self):
        self.daemon = Daemon(self.command, self.directory / "log", env=self.env, cwd=self.directory)
        return self.daemon

    def run(self, command=None):
        return run(*(command or self.command), env=self.env, cwd=self.directory, check=False)

    def execute(self, handler):
        return self.run([self._localise(word) for word in handler["exec"]["command"]])

    def get(self, port, path):
        """Return the body of a page, or None if it is not served."""
        connection = http.client.HTTPConnection("127.0.0.1", self.ports[port], timeout=30)
        with contextlib.closing(connection), contextlib.suppress(ConnectionError):
            connection.request("GET", path)
            response = connection.getresponse()
            if response.status == 200:
                return response.read().decode()
        return None

    def passes(self, probe):
        handler = self.container[probe]
        if request := handler.get("httpGet"):
            return self.get(request["port"], request["path"]) is not None
        return self.execute(handler).returncode == 0

    def wait_until_ready(self):
        # An exec probe imports Dask, so polling with one from the start would slow the Pod down.
        port = next(name for name in self.ports if name.startswith("http"))
        self.daemon.wait_until(lambda: self.get(port, "/health"), f"{self.name} to listen")
        probe = "startupProbe" if "startupProbe" in self.container else "readinessProbe"
        self.daemon.wait_until(lambda: self.passes(probe), f"the {probe} of {self.name}")

    def delete(self):
        """Stop as the kubelet would, and return the outcome of the preStop hook."""
        outcome = self.execute(self.container["lifecycle"]["preStop"])
        self.daemon.process.terminate()
        self.daemon.process.wait(self.grace_seconds)
        return outcome
