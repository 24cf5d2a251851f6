"""The values that a platform team sets, and what GKE, MIG, OpenShift and Argo CD need."""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import yaml
from packaging.requirements import Requirement

from dask_devbuf._backends import discovery
from dask_devbuf._cli import doctor_machine
from dask_devbuf._options import Options, to_bytes
from tests.helm import programs
from tests.helm.chart import (
    CHART,
    container,
    pod_spec,
    recipes,
    released_chart,
    render,
    template,
    variables,
)
from tests.helm.programs import ROOT
from tests.helm.test_api_server import EVERYTHING, USUAL
from tests.helm.test_templates import PROJECT, admitted

pytestmark = pytest.mark.slow

DOCKERFILE = (ROOT / "helm" / "Dockerfile").read_text()


@pytest.fixture(scope="module")
def everything():
    return render(**EVERYTHING)


def worker_of(recipe):
    return render(**recipes()[recipe])["Deployment/worker"]


@pytest.mark.parametrize("name", ["scheduler", "worker", "worker-cpu"])
def test_the_usual_values_reach_the_pod(everything, name):
    item = everything[f"Deployment/{name}"]
    spec, own = pod_spec(item), container(item)
    assert item["spec"]["template"]["metadata"]["labels"]["team"] == "true"
    assert "team" not in item["spec"]["selector"]["matchLabels"]
    assert (variables(item)["A"], own["envFrom"]) == ("1", USUAL["envFrom"])
    assert spec["priorityClassName"] == USUAL["priorityClassName"]
    assert own["command"][-2:] == USUAL["extraArgs"]
    assert own["resources"]["limits"].keys() >= {"cpu", "memory", "ephemeral-storage"}
    assert (spec["volumes"][-1:], own["volumeMounts"][-1:]) == (
        USUAL["volumes"],
        USUAL["volumeMounts"],
    )
    assert spec["securityContext"]["runAsUser"] == 1000650000
    assert spec["securityContext"]["fsGroupChangePolicy"] == "OnRootMismatch"


def test_a_pods_own_variable_replaces_the_common_one():
    common, own = ([{"name": "A", "value": value}] for value in ("common", "own"))
    objects = render(env=common, worker={"env": own})
    assert [e for e in container(objects["Deployment/worker"])["env"] if e["name"] == "A"] == own
    assert variables(objects["Deployment/scheduler"])["A"] == "common"


def test_a_group_overrides_the_worker_even_with_zero_or_nothing():
    worker = {"nodeSelector": {"a": "1"}, "podLabels": {"a": "1"}, "plugin": {"poolLimit": "9 GiB"}}
    cpu = {"gpus": 0, "replicas": 0, "tolerations": [], "nodeSelector": {}, "podLabels": {"b": "2"}}
    objects = render(worker=worker, workerGroups={"cpu": cpu, "same": {}})
    item, same = objects["Deployment/worker-cpu"], objects["Deployment/worker-same"]
    assert item["spec"]["replicas"] == 0 and not {"tolerations", "nodeSelector"} & {*pod_spec(item)}
    assert item["spec"]["template"]["metadata"]["labels"].items() >= {("a", "1"), ("b", "2")}
    assert variables(item)["DASK_DEVBUF__BACKEND"] == "host"
    assert container(item)["resources"]["limits"] == {"memory": "16Gi"}
    assert pod_spec(same)["nodeSelector"] == {"a": "1"}
    assert "b" not in same["spec"]["template"]["metadata"]["labels"]
    assert variables(same)["DASK_DEVBUF__POOL_LIMIT"] == "auto"


def test_beside_gpu_groups_one_without_takes_nothing_that_only_they_need():
    ucx = {"enabled": True, "rdmaResource": "rdma/ib"}
    worker = {"gpus": 0, "gpuSharing": "mps", "podsPerGpu": 2}
    objects = render(ucx=ucx, worker=worker, workerGroups={"gpu": {"gpus": 1}})
    for name, has_gpu in {"worker": False, "worker-gpu": True}.items():
        item = objects[f"Deployment/{name}"]
        assert variables(item)["DASK_DEVBUF__BACKEND"] == ("cuda" if has_gpu else "host")
        assert ("rdma/ib" in container(item)["resources"]["limits"]) == has_gpu
        assert ("shm" in [volume["name"] for volume in pod_spec(item)["volumes"]]) != has_gpu


def test_null_removes_a_group_or_a_key_of_its_node_selector():
    groups = {"gone": None, "other": {"nodeSelector": {"a": None, "c": "3"}}}
    objects = render(worker={"nodeSelector": {"a": "1", "b": "2"}}, workerGroups=groups)
    assert "Deployment/worker-gone" not in objects
    assert pod_spec(objects["Deployment/worker-other"])["nodeSelector"] == {"b": "2", "c": "3"}
    assert pod_spec(objects["Deployment/worker"])["nodeSelector"] == {"a": "1", "b": "2"}


def test_without_tls_a_volume_may_have_its_name():
    volume = {"name": "tls", "emptyDir": {}}
    objects = render(tls={"enabled": False}, worker={"volumes": [volume]})
    assert volume in pod_spec(objects["Deployment/worker"])["volumes"]


def test_no_deployment_selects_another_ones_pods(everything):
    items = [item["spec"] for name, item in everything.items() if name.startswith("Deployment/")]
    for item in items:
        selector = item["selector"]["matchLabels"].items()
        assert [x for x in items if selector <= x["template"]["metadata"]["labels"].items()] == [
            item
        ]


def test_the_ports_of_the_largest_group_and_kedas_are_open(everything):
    _, (_, client_ports), (peers, ports) = admitted(everything)
    assert client_ports[-1] == "comm-7"
    assert ports == ["scaling"] and "k" in peers[0]["namespaceSelector"]["matchLabels"].values()


def test_only_autoscaled_groups_leave_their_count_to_keda(everything):
    scaled = {name for name in everything if name.startswith("ScaledObject/")}
    assert scaled == {f"ScaledObject/worker{end}" for end in ("", "-large", "-shared")}
    spec = everything["ScaledObject/worker-large"]["spec"]
    assert (spec["minReplicaCount"], spec["maxReplicaCount"]) == (1, 9)
    large = everything["Deployment/worker-large"]
    assert spec["scaleTargetRef"]["name"] == large["metadata"]["name"]
    assert "replicas" not in large["spec"]
    assert everything["Deployment/worker-cpu"]["spec"]["replicas"] == 2


def test_a_drain_takes_one_worker_of_a_group_and_never_the_scheduler(everything):
    for name, allowed in {"scheduler": 0, "worker": 1, "worker-cpu": 1}.items():
        budget = everything[f"PodDisruptionBudget/{name}"]["spec"]
        assert budget["selector"] == everything[f"Deployment/{name}"]["spec"]["selector"]
        assert budget["maxUnavailable"] == allowed
    unprotected = render(podDisruptionBudget={"enabled": True, "protectScheduler": False})
    assert "PodDisruptionBudget/scheduler" not in unprotected


def test_retirement_fits_the_notice(everything):
    worker = everything["Deployment/worker"]
    assert "--timeout=20" in container(worker)["lifecycle"]["preStop"]["exec"]["command"]
    assert pod_spec(worker)["terminationGracePeriodSeconds"] == 30


def test_a_spill_volume_takes_the_place_of_the_nodes_disk(everything):
    item = everything["Deployment/worker-cpu"]
    claim = {"name": "spill", "persistentVolumeClaim": {"claimName": "scratch"}}
    assert claim in pod_spec(item)["volumes"]
    assert "ephemeral-storage" not in container(item)["resources"]["requests"]


@pytest.mark.parametrize("gpus", [1, 2])
def test_users_text_in_arguments_and_variables_stays_text(gpus):
    text = 'a="b": {{ .Release.Name }} # c\n- d; $HOME'
    own = {"extraArgs": [f"--preload={text}"], "env": [{"name": "NOTE", "value": text}]}
    objects = render(scheduler=own, workerGroups={"true": own | {"gpus": gpus}})
    for name in ("scheduler", "worker-true"):
        assert variables(objects[f"Deployment/{name}"])["NOTE"] == text
    assert container(objects["Deployment/scheduler"])["command"][-1] == f"--preload={text}"
    last = container(objects["Deployment/worker-true"])["command"][-1]
    if gpus == 1:
        assert last == f"--preload={text}"
    else:
        assert json.loads(last)["1"]["opts"]["preload"] == ["dask_devbuf.preload", text]


def test_it_works_twice_as_a_subchart(tmp_path):
    programs.require("helm")
    shutil.copytree(CHART, tmp_path / "charts" / "dask-devbuf")
    needs = [
        {"name": "dask-devbuf", "version": "*", "alias": alias, "condition": f"{alias}.enabled"}
        for alias in ("one", "two")
    ]
    parent = {"apiVersion": "v2", "name": "parent", "version": "1.0.0", "dependencies": needs}
    values = {"global": {"a": 1}, "one": {"enabled": True}, "two": {"fullnameOverride": "second"}}
    values["two"] |= recipes()["OpenShift"]
    (tmp_path / "Chart.yaml").write_text(json.dumps(parent))
    (tmp_path / "values.yaml").write_text(json.dumps(values))
    items = list(filter(None, yaml.safe_load_all(template(chart=tmp_path).stdout)))
    by_name = {(item["kind"], item["metadata"]["name"]): item for item in items}
    assert len(by_name) == len(items)
    assert by_name["Secret", "trial-tls"]["data"] != by_name["Secret", "second-tls"]["data"]
    second = by_name["Deployment", "second-worker"]
    assert "second-scheduler" in variables(second)["DASK_SCHEDULER_ADDRESS"]
    assert "runAsUser" not in pod_spec(second)["securityContext"]


@pytest.mark.parametrize("file", ["values.yaml", "values-cpu.yaml", "values-opt-ins.yaml"])
def test_the_first_releases_values_mean_what_they_did(tmp_path, file):
    def without_additions(worker):
        own = container(worker)
        own["env"] = [entry for entry in own["env"] if entry["name"] != "DEVBUF_POD_FOLDER"]
        added = ("--preload-nanny=", "--resources=")
        own["command"] = [word for word in own["command"] if not word.startswith(added)]
        if own["command"][1] == "spec":
            own["command"][-1] = nannies = json.loads(own["command"][-1])
            for nanny in nannies.values():
                nanny["opts"].pop("preload_nanny", None), nanny["opts"].pop("resources", None)

    chart, fixed = released_chart(tmp_path), {"tls": {"existingSecret": "mine"}}
    before, now = render(file, chart=chart, **fixed), render(chart / file, **fixed)
    del pod_spec(now["Pod/doctor"])["initContainers"]
    for objects in (before, now):
        without_additions(objects["Deployment/worker"])
    # The first release turned on UCX's shared memory, which a killed peer can block.
    shared_memory = json.dumps({"name": "UCX_MM_ERROR_HANDLING", "value": "y"})
    assert now == json.loads(json.dumps(before).replace(f", {shared_memory}", ""))


def test_there_is_a_recipe_for_each_platform():
    assert recipes().keys() >= {"GKE", "EKS", "OpenShift", "MIG", "Time-slicing", "Argo CD"}


def test_the_image_looks_where_gke_mounts_the_driver_and_the_doctor_says_so(tmp_path, monkeypatch):
    assert f"LD_LIBRARY_PATH={discovery.MOUNTED_DRIVER}" in DOCKERFILE
    (tmp_path / "libcuda.so.1").touch()
    monkeypatch.setattr(discovery, "MOUNTED_DRIVER", tmp_path)
    monkeypatch.setattr(discovery, "find_driver", lambda: None)
    monkeypatch.setattr(doctor_machine, "inventory", lambda: None)
    (finding,) = doctor_machine._check_driver(None)
    assert finding.level == "warning"
    assert "LD_LIBRARY_PATH" in finding.fix and "LD_LIBRARY_PATH" in discovery.cuda_problem()


def test_the_image_pins_the_gpu_libraries_at_the_versions_that_are_tested():
    lines = (ROOT / "helm" / "constraints.txt").read_text().splitlines()
    pins = {pin.name: pin.specifier for pin in map(Requirement, filter(str.islower, lines))}
    extras = PROJECT["optional-dependencies"]
    names = {Requirement(each).name for each in (*extras["cu12"], *extras["cu13"])}
    assert names <= pins.keys() and "13.4" not in pins["cuda-toolkit"]
    assert "--constraint /source/helm/constraints.txt" in DOCKERFILE
    assert "!helm/constraints.txt" in (ROOT / ".dockerignore").read_text()
    for name in names:
        assert all(x.version in pins[name] for x in importlib.metadata.distributions(name=name))


#: NVML as a container with one slice of a card finds it.
SLICED_NVML = """
class NVMLError(Exception): pass
NVMLError_LibraryNotFound = NVMLError_DriverNotLoaded = NVMLError_Unknown = KeyError
NVMLError_NotSupported = KeyError
def nvmlInit(): pass
def nvmlDeviceGetCount(): return 1
def nvmlDeviceGetHandleByIndex(index): return index
def nvmlDeviceGetMemoryInfo(handle): raise NVMLError("Insufficient Permissions")
"""


def test_under_mig_dasks_monitor_leaves_nvml_alone(tmp_path):
    def monitor_fails(worker):
        own = {name: value for name, value in variables(worker).items() if "NVML" in name}
        script = "from distributed.system_monitor import SystemMonitor; SystemMonitor()"
        environment = os.environ | own | {"PYTHONPATH": str(tmp_path)}
        done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
        return b"Insufficient Permissions" in done.stderr if done.returncode else None

    (tmp_path / "pynvml.py").write_text(SLICED_NVML)
    assert monitor_fails(render()["Deployment/worker"])
    assert monitor_fails(worker_of("MIG")) is None
    for values in ({"gpuSharing": "mig"}, {"gpuResource": "nvidia.com/mig-1g.10gb"}):
        found = variables(render(worker=values)["Deployment/worker"])
        assert found["DASK_DISTRIBUTED__DIAGNOSTICS__NVML"] == "False"


def test_pods_that_share_a_card_divide_it_and_mps_keeps_its_own_shm(everything):
    limit = Options.load(
        {"pool_limit": variables(worker_of("Time-slicing"))["DASK_DEVBUF__POOL_LIMIT"]}
    )
    assert to_bytes("pool_limit", limit.pool_limit, 10**6, "the card") == 10**6 * 0.8 / 4
    mounts = container(everything["Deployment/worker-shared"])["volumeMounts"]
    assert "/dev/shm" not in [mount["mountPath"] for mount in mounts]


def test_on_openshift_no_pod_names_a_user_or_a_group():
    assert not re.search("runAsUser|runAsGroup|fsGroup", template(**recipes()["OpenShift"]).stdout)
    assert pod_spec(worker_of("OpenShift"))["securityContext"]["runAsNonRoot"]


def test_with_cert_manager_every_render_is_the_same_and_the_pods_mount_its_secret():
    values = recipes()["Argo CD"]
    assert template(**values).stdout == template(**values).stdout
    objects = render(**values)
    leaf, authority = (objects[f"Certificate/{x}"]["spec"] for x in ("certificate", "authority"))
    issuer = objects["Issuer/authority"]
    assert leaf["issuerRef"]["name"] == issuer["metadata"]["name"]
    assert issuer["spec"]["ca"]["secretName"] == authority["secretName"]
    for name in ("Deployment/scheduler", "Deployment/worker", "Pod/doctor"):
        mounted = [
            v["secret"]["secretName"] for v in pod_spec(objects[name])["volumes"] if "secret" in v
        ]
        assert mounted == [leaf["secretName"]]
