import base64
import itertools
import json
import re

import pytest
import yaml

from tests.helm import control_plane, definitions
from tests.helm.chart import (
    CHART,
    DASK_CLUSTER,
    VALUES_FILES,
    container,
    recipes,
    released_chart,
    render,
    template,
)
from tests.helm.programs import run, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(240)]

NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with control_plane.start(tmp_path_factory.mktemp("control-plane")) as plane:
        for definition in definitions.all_of_them():
            plane.create(definition)
        plane.kubectl("wait", "--for=condition=Established", "customresourcedefinitions", "--all")
        yield plane


@pytest.fixture
def namespace(plane):
    """A new namespace under the `restricted` Pod Security Standard."""
    name = f"lab-{next(NUMBERS)}"
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    metadata = {"name": name, "labels": labels}
    plane.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
    wait_until(lambda: plane.get("serviceaccounts", name), "the default ServiceAccount")
    return name


@pytest.fixture
def deploy(plane, namespace):
    def deploy(verb, *arguments):
        return plane.helm(verb, "trial", CHART, "--namespace", namespace, *arguments).stdout

    return deploy


@pytest.fixture
def pods(plane, namespace):
    def pods(component, count):
        def created():
            found = plane.get("pods", namespace, f"-l=app.kubernetes.io/component={component}")
            return {pod["metadata"]["uid"] for pod in found} if len(found) == count else None

        return wait_until(created, f"{count} {component} Pods")

    return pods


@pytest.fixture
def certificates(plane, namespace):
    def certificates():
        [secret] = plane.get("secrets", namespace, "-l=app.kubernetes.io/component=tls")
        return secret["data"]

    return certificates


@pytest.mark.parametrize("file", VALUES_FILES)
def test_values_file_is_accepted_under_restricted(plane, namespace, file):
    result = plane.dry_run(template(file, namespace=namespace).stdout, namespace)
    assert result.returncode == 0, result.stderr
    assert "deployment.apps/trial-worker created" in result.stdout
    assert "pod/trial-demo created" in result.stdout


def test_values_that_no_file_sets_are_accepted_under_restricted(plane, namespace):
    plane.kubectl("create", "serviceaccount", "reader", "--namespace", namespace)
    term = {"matchExpressions": [{"key": "zone", "operator": "Exists"}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    placement = {
        "podAnnotations": {"team": "1"},
        "nodeSelector": {"pool": "true"},
        "tolerations": [{"key": "spot", "operator": "Exists"}],
        "affinity": {"nodeAffinity": required},
    }
    manifests = template(
        release="r" * 53,
        namespace=namespace,
        image={"repository": "example.com/devbuf", "tag": "1.10", "pullSecrets": ["pull"]},
        scheduler={"service": {"type": "LoadBalancer", "annotations": {"a": "b"}}, **placement},
        worker={
            "gpus": 16,
            "gpuResource": "nvidia.com/mig-1g.10gb",
            "cpu": 1.5,
            "runtimeClassName": "nvidia",
            "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
            "volumeMounts": [{"name": "data", "mountPath": "/data"}],
            **placement,
        },
        env=[{"name": "HOME", "valueFrom": {"secretKeyRef": {"name": "a", "key": "b"}}}],
        serviceAccountName="reader",
        tls={"existingSecret": "mine"},
        networkPolicy={
            "clients": [{"ipBlock": {"cidr": "192.0.2.0/24"}}],
            "monitors": [{"namespaceSelector": {}}],
        },
        podMonitor={"enabled": True, "labels": {"release": "prometheus"}},
    ).stdout
    result = plane.dry_run(manifests, namespace)
    assert result.returncode == 0, result.stderr


USUAL = {
    "podLabels": {"team": "true"},
    "env": [{"name": "A", "value": "1"}],
    "envFrom": [{"secretRef": {"name": "credentials"}}, {"configMapRef": {"name": "a"}}],
    "priorityClassName": "system-cluster-critical",
    "extraArgs": ["--preload", "mine"],
    "resources": {"limits": {"cpu": 4, "ephemeral-storage": "50Gi"}},
    "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
    "volumeMounts": [{"name": "data", "mountPath": "/data"}],
}
EVERYTHING = {
    "scheduler": USUAL,
    "worker": USUAL | {"noticeSeconds": 30, "daskResources": {"GPU": 1}},
    "workerGroups": {
        "large": {"gpus": 8, "memory": "512Gi", "autoscaling": {"minReplicas": 1}},
        "shared": {"gpuSharing": "mps", "podsPerGpu": 4, "plugin": {"spill": False}},
        "cpu": {
            "gpus": 0,
            "autoscaling": {"enabled": False},
            "spillVolume": {"persistentVolumeClaim": {"claimName": "scratch"}},
        },
    },
    "autoscaling": {"enabled": True, "maxReplicas": 9, "idleSeconds": 60, "kedaNamespace": "k"},
    "podDisruptionBudget": {"enabled": True},
    "podSecurityContext": {"runAsUser": 1000650000, "supplementalGroups": [5]},
    "tls": {"certManager": {"enabled": True, "duration": "24h"}},
    "fullnameOverride": "other",
}


@pytest.mark.parametrize("name", ["everything", *recipes()])
def test_newer_values_and_the_recipes_are_accepted_under_restricted(plane, namespace, name):
    values = recipes().get(name, EVERYTHING)
    manifests = template(namespace=namespace, **values).stdout
    if "runAsUser" in values.get("podSecurityContext", {}):
        assert "runAsUser: 10001" not in manifests
    result = plane.dry_run(manifests, namespace)
    assert result.returncode == 0, result.stderr


def test_dry_run_catches_a_field_that_keda_does_not_have(plane, namespace):
    scaled = render(namespace=namespace, autoscaling={"enabled": True})["ScaledObject/worker"]
    scaled["spec"]["maxReplicas"] = 1
    assert "maxReplicas" in plane.dry_run(json.dumps(scaled), namespace).stderr


@pytest.mark.parametrize("ucx", ["false", "true"], ids=["tls", "ucx"])
@pytest.mark.parametrize("reuse", [[], ["--reuse-values"]], ids=["given", "reused"])
def test_the_first_release_upgrades_in_place(
    plane, namespace, deploy, pods, certificates, tmp_path, reuse, ucx
):
    chart = released_chart(tmp_path)
    values = ["--values", chart / "values-opt-ins.yaml", f"--set=ucx.enabled={ucx}"]
    if ucx == "false":
        values.append("--set=ucx.rdmaResource=")
    plane.helm("install", "trial", chart, "--namespace", namespace, *values)
    issued, scheduler, workers = certificates(), pods("scheduler", 1), pods("worker", 2)
    deploy("upgrade", *(reuse or values))
    wait_until(lambda: pods("worker", 2) != workers, "a new worker Pod")
    assert len(pods("worker", 2) & workers) == 1
    assert certificates() == issued
    if ucx == "true":
        # One of UCX's variables differs from the first release's.
        wait_until(lambda: pods("scheduler", 1) != scheduler, "a new scheduler Pod")
    else:
        assert pods("scheduler", 1) == scheduler


def test_an_upgrade_keeps_the_autoscalers_count_and_new_groups_keep_the_scheduler(
    plane, namespace, deploy, pods
):
    deploy("install", "--set=autoscaling.enabled=true")
    scheduler = pods("scheduler", 1)
    plane.kubectl("scale", "deployment/trial-worker", "--replicas=3", "--namespace", namespace)
    workers = pods("worker", 3)
    deploy("upgrade", "--set=autoscaling.enabled=true", "--set=workerGroups.cpu.gpus=0")
    assert pods("worker-cpu", 1)
    assert (pods("worker", 3), pods("scheduler", 1)) == (workers, scheduler)


def test_dry_run_catches_a_pod_that_breaks_restricted(plane, namespace):
    worker = render(namespace=namespace)["Deployment/worker"]
    container(worker)["securityContext"]["capabilities"]["add"] = ["IPC_LOCK"]
    result = plane.dry_run(json.dumps(worker), namespace)
    assert result.returncode != 0
    assert "PodSecurity" in result.stderr


@pytest.mark.parametrize("file", VALUES_FILES)
def test_install_creates_the_pods_and_uninstall_leaves_nothing(
    plane, namespace, deploy, pods, file
):
    notes = deploy("install", "--values", CHART / file)
    assert pods("scheduler", 1)
    assert pods("worker", 2)
    assert ("does not cover UCX" in notes) == (file == "values-opt-ins.yaml")

    plane.helm("uninstall", "trial", "--namespace", namespace)
    kinds = "pods,deployments,replicasets,services,secrets,networkpolicies,podmonitors"
    wait_until(lambda: not plane.get(kinds, namespace), "the release to go")


def test_upgrade_keeps_the_certificates_and_the_running_pods(deploy, pods, certificates):
    deploy("install")
    issued, scheduler, workers = certificates(), pods("scheduler", 1), pods("worker", 2)
    deploy("upgrade", "--set=worker.replicas=3")
    assert pods("worker", 3) > workers
    assert pods("scheduler", 1) == scheduler
    assert certificates() == issued


def test_new_plugin_option_replaces_one_worker_at_a_time_and_not_the_scheduler(deploy, pods):
    deploy("install")
    scheduler, workers = pods("scheduler", 1), pods("worker", 2)
    deploy("upgrade", "--set=plugin.poolLimit=50%")
    # No Pod here ever becomes ready, so the rollout stops after its first step.
    wait_until(lambda: pods("worker", 2) != workers, "a new worker Pod")
    assert len(pods("worker", 2) & workers) == 1
    assert pods("scheduler", 1) == scheduler


def test_deleting_the_secret_and_upgrading_renews_the_certificates(
    plane, namespace, deploy, pods, certificates
):
    deploy("install")
    issued, scheduler, workers = certificates(), pods("scheduler", 1), pods("worker", 2)
    plane.kubectl("delete", "secret", "trial-tls", "--namespace", namespace)
    deploy("upgrade")
    assert certificates()["ca.crt"] != issued["ca.crt"]
    wait_until(lambda: pods("scheduler", 1) != scheduler, "a new scheduler Pod")
    wait_until(lambda: pods("worker", 2) != workers, "a new worker Pod")


def test_commands_in_the_notes_fetch_the_certificates(plane, deploy, certificates, tmp_path):
    script = re.search(r"mkdir .*export [^\n]*", deploy("install"), re.DOTALL)[0]
    for name in ("CA_FILE", "CLIENT__CERT", "CLIENT__KEY"):
        script += f'\ncat "$DASK_DISTRIBUTED__COMM__TLS__{name}"'
    fetched = run("bash", "-euc", script, env=plane.environment, cwd=tmp_path).stdout
    data = certificates()
    expected = (base64.b64decode(data[key]) for key in ("ca.crt", "tls.crt", "tls.key"))
    assert fetched.encode() == b"".join(expected)


def test_pods_and_service_of_the_operator_example_are_accepted_under_restricted(plane, namespace):
    cluster = yaml.safe_load(DASK_CLUSTER.read_text())["spec"]
    parts = [
        ("Pod", "scheduler", cluster["scheduler"]["spec"]),
        ("Pod", "worker", cluster["worker"]["spec"]),
        ("Service", "scheduler", cluster["scheduler"]["service"]),
    ]
    manifests = yaml.safe_dump_all(
        {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec}
        for kind, name, spec in parts
    )
    result = plane.dry_run(manifests, namespace)
    assert result.returncode == 0, result.stderr
