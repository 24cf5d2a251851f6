"""A release of the chart, as local processes. See pods.py for what is substituted."""

import contextlib
import itertools

from distributed import Client, Security

from tests.helm.chart import pod_spec, render
from tests.helm.pods import Pod


class Release(contextlib.ExitStack):
    """A running scheduler, and the means to add the chart's other Pods."""

    def __init__(self, directory, secret=None, **values):
        super().__init__()
        self.directory = directory
        self.objects = render("values-cpu.yaml", **values)
        self.secret = secret or self.objects.get("Secret/tls")
        self.numbers = itertools.count()
        self.names = {}
        self.scheduler = self.pod("Deployment/scheduler")

        service = self.objects["Service/scheduler"]
        [port] = service["spec"]["ports"]
        name = "{name}.{namespace}.svc".format(**service["metadata"])
        self.location = f"127.0.0.1:{self.scheduler.ports[port['targetPort']]}"
        self.names[f"{name}:{port['port']}"] = self.location

    def pod(self, name, objects=None):
        spec = pod_spec((objects or self.objects)[name])
        name = f"{name.partition('/')[2]}-{next(self.numbers):03}"
        return Pod(name, spec, self.directory, self.secret, self.names)

    def start(self, *pods):
        for pod in pods:
            self.enter_context(pod.start())
        for pod in pods:
            pod.wait_until_ready()

    def security(self):
        return credentials(self.scheduler, self.scheduler)

    def connect(self):
        return Client(f"tls://{self.location}", security=self.security(), set_as_default=False)


def credentials(authority, holder):
    return Security(
        tls_ca_file=authority.env["DASK_DISTRIBUTED__COMM__TLS__CA_FILE"],
        tls_client_cert=holder.env["DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT"],
        tls_client_key=holder.env["DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY"],
    )


def workers_of(client, pod):
    workers = client.scheduler_info(n_workers=-1)["workers"]
    return [address for address, info in workers.items() if info["name"].startswith(pod.name)]
