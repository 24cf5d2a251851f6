"""A real Kubernetes control plane on loopback. It has no nodes, so Pods exist but never run."""

import contextlib
import json
import secrets

from distributed.security import Security

from tests.helm.programs import Daemon, environment, free_ports, require, run, unavailable


class ControlPlane:
    def __init__(self, kubeconfig):
        self.environment = {**environment(kubeconfig), "HOME": str(kubeconfig.parent)}

    def kubectl(self, *arguments, **options):
        return run("kubectl", *arguments, env=self.environment, **options)

    def helm(self, *arguments, **options):
        return run("helm", *arguments, env=self.environment, **options)

    def create(self, item, namespace="default"):
        self.kubectl("create", "--namespace", namespace, "--filename=-", input=json.dumps(item))

    def get(self, kinds, namespace, *arguments):
        listing = self.kubectl("get", kinds, "--namespace", namespace, "--output=json", *arguments)
        return json.loads(listing.stdout)["items"]

    def dry_run(self, manifests, namespace):
        return self.kubectl(
            *("apply", "--dry-run=server", "--warnings-as-errors", "--filename=-"),
            *("--namespace", namespace),
            input=manifests,
            check=False,
        )


@contextlib.contextmanager
def start(directory):
    require("helm", "kubectl", "etcd", "kube-apiserver", "kube-controller-manager")
    try:
        pair = Security.temporary()
    except ImportError:
        unavailable("needs cryptography")

    cert, key, tokens, kubeconfig = (directory / name for name in ("crt", "key", "csv", "config"))
    cert.write_text(pair.tls_scheduler_cert)
    key.write_text(pair.tls_scheduler_key)
    token = secrets.token_hex()
    tokens.write_text(f"{token},admin,admin,system:masters\n")
    api_port, *etcd_ports = free_ports(3)
    etcd_url, peer_url = (f"http://127.0.0.1:{port}" for port in etcd_ports)
    server = {
        "server": f"https://127.0.0.1:{api_port}",
        "certificate-authority": str(cert),
        "tls-server-name": "dask-internal",
    }
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "local", "cluster": server}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "local", "context": {"cluster": "local", "user": "admin"}}],
        "current-context": "local",
    }
    kubeconfig.touch(mode=0o600)
    kubeconfig.write_text(json.dumps(config))
    plane = ControlPlane(kubeconfig)

    def answers(*arguments):
        return lambda: plane.kubectl("get", *arguments, check=False).returncode == 0

    with contextlib.ExitStack() as stack:

        def launch(program, *flags):
            log = directory / f"{program}.log"
            return stack.enter_context(Daemon([program, *flags], log, env=plane.environment))

        launch(
            "etcd",
            f"--data-dir={directory / 'etcd'}",
            f"--listen-client-urls={etcd_url}",
            f"--advertise-client-urls={etcd_url}",
            f"--listen-peer-urls={peer_url}",
            f"--initial-advertise-peer-urls={peer_url}",
            f"--initial-cluster=default={peer_url}",
        )
        launch(
            "kube-apiserver",
            f"--etcd-servers={etcd_url}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={api_port}",
            "--service-cluster-ip-range=10.96.0.0/24",
            f"--tls-cert-file={cert}",
            f"--tls-private-key-file={key}",
            f"--token-auth-file={tokens}",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://127.0.0.1",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
        ).wait_until(answers("--raw=/readyz"), "the API server")
        launch(
            "kube-controller-manager",
            f"--kubeconfig={kubeconfig}",
            "--secure-port=0",
            "--leader-elect=false",
            "--controllers=deployment,replicaset,serviceaccount,garbagecollector",
        ).wait_until(answers("serviceaccount/default"), "the controllers")
        yield plane
